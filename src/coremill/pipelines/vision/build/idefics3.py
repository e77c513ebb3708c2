"""Read Idefics3 and SmolVLM: a SigLIP tower that takes square tiles, and a Llama decoder."""

from dataclasses import replace

from coremill.builder.checkpoint import Checkpoint, Config
from coremill.builder.layers.network import Network
from coremill.builder.options import ConvertOptions
from coremill.builder.readers import (
    BlockNames,
    read_activation,
    read_encoder_blocks,
    read_layer_norm,
    read_linear,
)
from coremill.errors import CoremillError
from coremill.pipelines.text.build import llama
from coremill.pipelines.vision.build.towers import (
    TileEncoder,
    Tower,
    head_count,
    read_patch_projection,
    read_pixels,
    read_preprocessor,
)
from coremill.pipelines.vision.patch_grid import patch_order
from coremill.pipelines.vision.recipe import IDEFICS3_MARKUP, IDEFICS3_OCR, TileRecipe

_TOWER_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}
_NAMES = BlockNames(("layer_norm1", "layer_norm2"), ("mlp.fc1", "mlp.fc2"))
_HALF, _LANCZOS = (0.5, 0.5, 0.5), 1


def _read_recipe(checkpoint: Checkpoint, tower: Config) -> TileRecipe:
    tile, patch = tower.size("image_size"), tower.size("patch_size")
    merge = checkpoint.config.size("scale_factor", 2)
    preprocessor = read_preprocessor(checkpoint, {"size": {"longest_edge": 4 * tile}})
    if preprocessor.section("max_image_size", {}).size("longest_edge", tile) != tile:
        raise CoremillError(f"{preprocessor.describe('max_image_size')} must be {tile}, as in config.json.")
    if tile % (patch * merge):
        raise CoremillError(f"{tower.describe('image_size')} must be a multiple of {patch * merge}.")
    longest_edge = preprocessor.section("size", {}).size("longest_edge", 1456)
    return TileRecipe(
        image_id=checkpoint.config.integer("image_token_id", 128257),
        pixels=read_pixels(preprocessor, _HALF, _HALF, _LANCZOS),
        patch=patch,
        merge=merge,
        ocr=IDEFICS3_OCR,
        markup=IDEFICS3_MARKUP,
        tile=tile,
        longest_edge=longest_edge if preprocessor.flag("do_resize", True) else None,
        split=preprocessor.flag("do_image_splitting", True),
    )


def _read_encoder(checkpoint: Checkpoint, text_width: int) -> TileEncoder:
    config = checkpoint.config.section("vision_config").with_defaults(**_TOWER_DEFAULTS)
    recipe, weights = _read_recipe(checkpoint, config), checkpoint.weights / "vision_model"
    width, inner = config.size("hidden_size"), config.size("intermediate_size")
    epsilon, merged = config.number("layer_norm_eps", 1e-6), recipe.merge**2

    blocks = read_encoder_blocks(
        weights / "encoder.layers",
        _NAMES,
        count=config.layer_count(),
        hidden_size=width,
        intermediate_size=inner,
        num_heads=head_count(config, "num_attention_heads"),
        activation=read_activation(config, default="gelu_pytorch_tanh"),
        epsilon=epsilon,
    )
    tower = Tower(
        read_patch_projection(weights / "embeddings.patch_embedding", width, recipe.patch, recipe.patch),
        blocks,
        read_layer_norm(weights / "post_layernorm", width, epsilon),
        merged,
        read_linear(checkpoint.weights / "connector.modality_projection.proj", text_width, merged * width),
    )
    side = recipe.tile // recipe.patch
    table = weights.take("embeddings.position_embedding.weight", side * side, width)
    return TileEncoder(tower, table.pick_rows("by square", patch_order(side, side, recipe.merge)), recipe)


def read(checkpoint: Checkpoint) -> Network:
    """Read an Idefics3 checkpoint."""
    text = checkpoint.config.text_section()
    text.choice("model_type", ["llama"], "llama")
    network = llama.read_text_model(text, checkpoint.weights)
    encoder = _read_encoder(checkpoint, text.size("hidden_size"))
    return replace(network, components=(encoder,), preferences=ConvertOptions(context=4096))
