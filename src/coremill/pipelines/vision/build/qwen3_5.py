"""Read Qwen3.5 with its vision tower, such as Surya OCR 2."""

import math
from dataclasses import replace

from tokenizers import models

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.layers.mlp import Mlp, gelu
from coremill.builder.layers.network import Network
from coremill.builder.options import ConvertOptions
from coremill.builder.readers import (
    BlockNames,
    read_activation,
    read_encoder_blocks,
    read_layer_norm,
    read_linear,
)
from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.tokenizer import TOKENIZER_NAME, load_tokenizer
from coremill.pipelines.text.build.qwen3_5 import read_text_model
from coremill.pipelines.vision.build.towers import (
    USUAL_PATCHES,
    GridEncoder,
    Tap,
    Tower,
    head_count,
    read_patch_projection,
    read_pixels,
    read_preprocessor,
)
from coremill.pipelines.vision.recipe import (
    QWEN_TURN,
    SURYA_OCR,
    SURYA_TASKS,
    GridRecipe,
    OcrPrompt,
    OcrPrompts,
)

_READ_TEXT = OcrPrompt("Transcribe all the text in this image, in reading order. Reply with the text alone.")

_EPSILON = 1e-6
# With a prefill block, the longest fills the axis that every Neural Engine takes (G6).
_SURYA_LADDER = (512, 2048, 8192, 16320)
_SURYA_PATCHES = 15552  # A4 at 200 dpi. They leave that context the 12,288 tokens that a page may take
_TOWER_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
}
_USUAL_PREPROCESSOR: dict[str, object] = {
    "size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24},
    "image_mean": 0.5,
    "image_std": 0.5,
}
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_BICUBIC = 3
_NAMES = BlockNames(("norm1", "norm2"), ("mlp.linear_fc1", "mlp.linear_fc2"), ("attn.qkv",), "attn.proj")


def _is_surya(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint is Surya. Its config is that of any Qwen3.5, but its tokens are single characters."""
    path = checkpoint.folder / TOKENIZER_NAME
    return path.exists() and isinstance(load_tokenizer(path).model, models.WordLevel)


def _read_recipe(checkpoint: Checkpoint, tower: Config) -> GridRecipe:
    config, preprocessor = checkpoint.config, read_preprocessor(checkpoint, _USUAL_PREPROCESSOR)
    sizes = [tower.size(key) for key in ("patch_size", "spatial_merge_size", "temporal_patch_size")]
    for key, size in zip(("patch_size", "merge_size", "temporal_patch_size"), sizes, strict=True):
        if preprocessor.size(key, size) != size:
            raise CoremillError(
                f"{preprocessor.describe(key)} must be {size}, as in config.json. Correct it."
            )
    if not preprocessor.flag("do_resize", True):
        raise UnsupportedError(f"{preprocessor.describe('do_resize')} is false. coremill needs it true.")
    limits, is_surya = preprocessor.section("size", {}), _is_surya(checkpoint)
    return GridRecipe(
        image_id=config.integer("image_token_id", 248056),
        start_id=config.integer("vision_start_token_id", 248053),
        end_id=config.integer("vision_end_token_id", 248054),
        pixels=read_pixels(preprocessor, _CLIP_MEAN, _CLIP_STD, _BICUBIC),
        patch=sizes[0],
        merge=sizes[1],
        frames=sizes[2],
        min_pixels=preprocessor.integer("min_pixels", limits.integer("shortest_edge", 56 * 56)),
        max_pixels=preprocessor.size("max_pixels", limits.size("longest_edge", 28 * 28 * 1280)),
        head_dim=tower.size("hidden_size") // head_count(tower, "num_heads", multiple=4),
        rope_theta=tower.section("rope_parameters", {}).number("rope_theta", 10000.0),
        patches=_SURYA_PATCHES if is_surya else USUAL_PATCHES,
        ocr=SURYA_OCR if is_surya else OcrPrompts(_READ_TEXT, SURYA_TASKS),
        turn=QWEN_TURN,
    )


def read_encoder(checkpoint: Checkpoint, deepstack: list[int] | None = None) -> GridEncoder | None:
    """Read the vision tower, if there is one. `deepstack` has the usual blocks of a model that takes such features."""
    stored = {name.partition(".")[0] for name in checkpoint.weights.tensors}
    prefix = next(
        (name for name in ("visual", "vision_tower") if name in stored), None
    )  # transformers', and MLX's
    if prefix is None:
        return None  # mlx-lm keeps the config and drops the tower
    weights, text_width = checkpoint.weights / prefix, checkpoint.config.text_section().size("hidden_size")
    config = checkpoint.config.section("vision_config").with_defaults(**_TOWER_DEFAULTS)
    if deepstack is None:
        config.refuse("deepstack_visual_indexes", "image features in later layers")
    tapped = config.numbers("deepstack_visual_indexes", deepstack or [])
    if tapped != sorted({*tapped} & {*range(config.layer_count("depth"))}):
        raise CoremillError(
            f"{config.describe('deepstack_visual_indexes')} must name blocks of the tower, in order."
        )
    recipe, width = _read_recipe(checkpoint, config), config.size("hidden_size")
    inner, merged = config.size("intermediate_size"), recipe.merge**2

    def merger(weights: Weights) -> Mlp:
        return Mlp(
            read_linear(weights / "linear_fc1", merged * width, merged * width, True),
            read_linear(weights / "linear_fc2", text_width, merged * width, True),
            gelu,
        )

    def tap(block: int, weights: Weights) -> Tap:
        return Tap(block, read_layer_norm(weights / "norm", merged * width, _EPSILON), merger(weights))

    blocks = read_encoder_blocks(
        weights / "blocks",
        _NAMES,
        count=config.layer_count("depth"),
        hidden_size=width,
        intermediate_size=inner,
        num_heads=config.size("num_heads"),
        activation=read_activation(config, default="gelu_pytorch_tanh"),
        epsilon=_EPSILON,
    )
    tower = Tower(
        read_patch_projection(weights / "patch_embed.proj", width, recipe.frames, *[recipe.patch] * 2),
        blocks,
        read_layer_norm(weights / "merger.norm", width, _EPSILON),
        merged,
        merger(weights / "merger"),
        tuple(
            tap(int(block), weights / "deepstack_merger_list" / index) for index, block in enumerate(tapped)
        ),
    )
    rows = config.size("num_position_embeddings")
    table = weights.take("pos_embed.weight", rows, width)
    return GridEncoder(tower, table.rows(0, math.isqrt(rows) ** 2), recipe).with_recipe(deepstack=len(tapped))


def read(checkpoint: Checkpoint) -> Network:
    """Read a Qwen3.5 checkpoint, with its vision tower if it has one."""
    network = read_text_model(checkpoint.config.text_section(), checkpoint.weights)
    encoder = read_encoder(checkpoint)
    if encoder is None:
        return network
    if encoder.recipe.ocr == SURYA_OCR:
        return replace(network, components=(encoder,), ladder=_SURYA_LADDER)
    preferences = ConvertOptions(context=4096).over(network.preferences)
    return replace(network, components=(encoder,), preferences=preferences)
