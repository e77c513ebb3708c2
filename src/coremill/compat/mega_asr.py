"""Write the `embeds` layout's decoder alone, as Mega-ASR's conversion script does."""

from pathlib import Path

from coremill.builder.checkpoint.adapter import locate_adapter
from coremill.builder.compress.scheme import warn_if_narrow
from coremill.builder.options import PLAIN, ConvertOptions
from coremill.builder.reading import locate_checkpoint
from coremill.conversion.job import Job
from coremill.errors import CoremillError
from coremill.pipelines.text.build.embeds import DECODER_PACKAGE


def export_decoder(
    model: str, output: Path, lut: int, per_channel: int, context_length: int, adapter: str | None
) -> None:
    """Write the decoder package. An earlier one at `output` is replaced, as the script does."""
    if output.suffix != ".mlpackage":
        raise CoremillError(f"--output is {output}. Core ML needs a name that ends in .mlpackage.")
    palettes = {"lut": lut, "head_lut": lut, "group": per_channel} if 0 < lut < PLAIN else {}
    options = ConvertOptions(layout="embeds", context=context_length, calibrate=False, **palettes)
    job = Job(*locate_checkpoint(model, None), options, None if adapter is None else locate_adapter(adapter))
    warn_if_narrow(lut, f"Use --lut 8, or `coremill convert --layout embeds --lut {lut}`, which calibrates.")
    job.write_package(DECODER_PACKAGE, output)
