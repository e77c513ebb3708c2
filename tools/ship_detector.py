"""Write the voice detector that the Python and Swift libraries ship, for bundles that have none."""

import shutil
from pathlib import Path

from coremill.builder.graph import WeightStore
from coremill.builder.layers.network import Network
from coremill.builder.layouts.bundle import BundleBuilder
from coremill.formats.coreml.writer import write_package
from coremill.formats.manifest import Manifest, Source, TextSettings
from coremill.formats.manifest.schema import FORMAT_VERSION
from coremill.formats.manifest.storage import write_manifest
from coremill.formats.mil import DataType
from coremill.registry import BASE_PIPELINE
from coremill.transcription.detector.build import add_detector

ROOT = Path(__file__).parents[1]
COPIES = (
    ROOT / "src/coremill/transcription/detector/shipped",
    ROOT / "swift/Sources/CoreMill/Transcription/ShippedDetector",
)


def write_detector(folder: Path) -> None:
    """Write a bundle that holds only the detector."""
    source = Source("silero-vad", "silero_vad", license="mit")
    bundle = BundleBuilder(Network(None), source, 1, WeightStore(DataType.FP16))
    add_detector(bundle)
    for name, program in bundle.programs.items():
        write_package(program, folder / name)
    for name, data in bundle.files.items():
        (folder / name).write_bytes(data)
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        created_by="coremill",
        pipeline=BASE_PIPELINE,
        layout="native",
        source=source,
        precision="fp16",
        context=1,
        vocabulary=0,
        text=TextSettings(),
        plans=bundle.plans,
        tables={},
        packages=tuple(bundle.packages),
    )
    write_manifest(manifest, folder)


if __name__ == "__main__":
    for copy in COPIES:
        shutil.rmtree(copy, ignore_errors=True)
        write_detector(copy)
