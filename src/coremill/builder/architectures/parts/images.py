"""What vision towers read alike: the preprocessor's settings and the patch projection."""

import math

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.layers.linear import Linear
from coremill.builder.readers import read_conv
from coremill.errors import CoremillError, warn
from coremill.formats.manifest.recipes import Colour, Pixels

CHANNELS = 3


def read_preprocessor(checkpoint: Checkpoint, usual: dict[str, object]) -> Config:
    """From either file that transformers saves it in. `usual` is for a checkpoint that has neither."""
    combined, own = (
        checkpoint.folder / name for name in ("processor_config.json", "preprocessor_config.json")
    )
    if combined.exists() and (processor := Config.read(combined)).has("image_processor"):
        return processor.section("image_processor")
    if own.exists():
        return Config.read(own)
    warn(
        f"{checkpoint.location.name} has no {own.name}, so images will be prepared as for this family's "
        "published models. Add the model's own file if it differs."
    )
    return Config(usual, own)


def _colour(config: Config, key: str, default: Colour) -> Colour:
    single = isinstance(config.values.get(key), int | float)
    values = [config.values[key]] * CHANNELS if single else config.numbers(key, list(default))
    if len(values) != CHANNELS or (key == "image_std" and min(values) <= 0):
        raise CoremillError(f"{config.describe(key)} is {values}. Restore the model's own three values.")
    return float(values[0]), float(values[1]), float(values[2])


def read_pixels(config: Config, mean: Colour, std: Colour, resample: int) -> Pixels:
    """The arguments are the defaults of the family's preprocessor."""
    normalize, resample = config.flag("do_normalize", True), config.integer("resample", resample)
    if resample > 5:
        raise CoremillError(f"{config.describe('resample')} is {resample}, and Pillow's filters are 0 to 5.")
    return Pixels(
        config.number("rescale_factor", 1 / 255) if config.flag("do_rescale", True) else 1.0,
        _colour(config, "image_mean", mean) if normalize else (0.0, 0.0, 0.0),
        _colour(config, "image_std", std) if normalize else (1.0, 1.0, 1.0),
        resample,
    )


def read_patch_projection(weights: Weights, width: int, *kernel: int) -> Linear:
    """A convolution whose stride is its kernel, as a product with patches in channel-first order."""
    weight = read_conv(weights, width, CHANNELS, *kernel)
    return Linear(weight.with_row_shape(CHANNELS * math.prod(kernel)), weights.take("bias", width))


def head_count(config: Config, key: str, multiple: int = 1) -> int:
    """The number of heads, whose width must be a whole `multiple`."""
    heads, width = config.size(key), config.size("hidden_size")
    if width % (heads * multiple):
        raise CoremillError(f"{config.describe(key)} is {heads}, which does not suit a width of {width}.")
    return heads
