"""The layout of `weight.bin`: a header, then a record and the data of each blob, all 64-byte aligned."""

import struct

from coremill.formats.mil import DataType

WEIGHT_FILE = "Data/com.apple.CoreML/weights/weight.bin"  # in a package that coremill wrote
ALIGNMENT = 64
VERSION = 2
SENTINEL = 0xDEADBEEF
HEADER = struct.Struct("<II56x")  # blob count, version
RECORD = struct.Struct("<IIQQQ32x")  # sentinel, type code, byte count, data offset, unused bits at the end

TYPE_CODES = {
    DataType.FP16: 1,
    DataType.FP32: 2,
    DataType.UINT8: 3,
    DataType.INT8: 4,
    DataType.BF16: 5,
    DataType.INT16: 6,
    DataType.UINT16: 7,
    DataType.INT4: 8,
    DataType.UINT1: 9,
    DataType.UINT2: 10,
    DataType.UINT4: 11,
    DataType.UINT3: 12,
    DataType.UINT6: 13,
    DataType.INT32: 14,
    DataType.UINT32: 15,
}
