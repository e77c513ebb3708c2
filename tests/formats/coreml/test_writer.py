"""The package writer against Apple's own code."""

import numpy as np
import pytest
from coremltools.libmilstoragepython import _BlobStorageWriter

from coremill.builder.graph import Graph, WeightStore
from coremill.builder.graph.state import StateVariable
from coremill.errors import UnsupportedError
from coremill.formats.coreml.blobs import write_blobs
from coremill.formats.coreml.reader import read_program
from coremill.formats.coreml.schema import messages
from coremill.formats.mil import DataType, Immediate, Mapped, Opset
from tests.support.apple import assert_apple_agrees, weights_folder
from tests.support.converting import convert_plain


def write_as_apple_does(path, constants):
    writer = _BlobStorageWriter(str(path))
    for constant in constants:
        values, name = np.array(constant.array()).reshape(-1), constant.type.dtype.text
        method = getattr(writer, f"write_{'float' if name == 'fp32' else name}_data")
        method(values.view(np.uint16) if name == "fp16" else values)


def test_every_blob_type_is_written_as_apple_writes_it(tmp_path):
    random = np.random.default_rng(0)
    constants = [Immediate(random.normal(size=37).astype(dtype)) for dtype in (np.float16, np.float32)]
    for name in ("uint1", "uint2", "uint3", "uint4", "uint6", "uint8", "int4", "int8"):
        dtype = DataType(name)
        low = -(2 ** (dtype.bits - 1)) if name.startswith("int") else 0
        for count in (37, 64):  # with and without unused bits at the end
            constants.append(
                Immediate(random.integers(low, low + 2**dtype.bits, count).astype(dtype.numpy), dtype)
            )
    write_blobs(tmp_path / "ours.bin", constants, "")
    write_as_apple_does(tmp_path / "apples.bin", constants)
    assert (tmp_path / "ours.bin").read_bytes() == (tmp_path / "apples.bin").read_bytes()


def test_a_bundles_weight_file_is_what_apple_makes_of_its_tensors(tiny_bundle, tmp_path):
    for package in tiny_bundle.glob("*.mlpackage"):
        blobs = [constant for constant in read_program(package).constants() if isinstance(constant, Mapped)]
        write_as_apple_does(tmp_path / package.stem, sorted(blobs, key=lambda blob: blob.offset))
        assert (weights_folder(package) / "weight.bin").read_bytes() == (tmp_path / package.stem).read_bytes()


def test_the_check_against_coremltools_notices_a_missing_input(bundle_folder, tmp_path):
    package = bundle_folder / "head_1.mlpackage"
    path = weights_folder(package).with_name("model.mlmodel")
    model = messages("Model").Model.FromString(path.read_bytes())
    operations = model.mlProgram.functions["decode"].block_specializations["CoreML8"].operations
    del next(op for op in operations if op.type == "conv").inputs["strides"]
    path.write_bytes(model.SerializeToString())
    with pytest.raises(AssertionError, match="conv"):
        assert_apple_agrees(package, tmp_path / "scratch")


def test_prefill_and_decode_share_their_weights(tiny_llama, tiny_bundle, tmp_path):
    convert_plain(tiny_llama[0], tmp_path / "apart", context=96, batch=8, chunks=2, separate=True)
    both = weights_folder(tiny_bundle / "chunk_1.mlpackage") / "weight.bin"
    decode_alone = weights_folder(tmp_path / "apart" / "chunk_1_decode.mlpackage") / "weight.bin"
    assert list(read_program(tiny_bundle / "chunk_1.mlpackage").functions) != ["main"]
    assert both.read_bytes() == decode_alone.read_bytes()


def test_an_op_too_new_for_the_target_is_refused_where_it_is_built():
    graph = Graph("main", WeightStore(DataType.FP16), Opset.IOS17)
    with pytest.raises(UnsupportedError, match="read_state needs iOS 18"):
        _ = StateVariable(graph.state("cache", (1, 32))).value
