"""What a D1A export adds to Gemma 4: `d1a_config.json`, a pointer head, and the ids that go with it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.layers.heads import PointerHead
from coremill.builder.layers.network import Network
from coremill.builder.options import ConvertOptions
from coremill.builder.readers import read_linear
from coremill.builder.reading import Variant
from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.manifest.recipes import DecideRecipe
from coremill.formats.mil.weights import Part
from coremill.formats.tensors.safetensors_file import open_safetensors
from coremill.formats.tokenizer import TOKENIZER_NAME, load_tokenizer, named_tokens
from coremill.utils.files import inside
from coremill.utils.hub import Location

_FORMAT, _VERSION = "d1a-mlx", 1
_DELIMITERS = [f"<unused{number}>" for number in range(5)]  # state, question, open, close, decide


def _read_export(location: Location) -> Config | None:
    """None for a checkpoint that is not D1A's."""
    folder = location.folder
    if not (folder / "d1a_config.json").exists():
        return None
    export = Config.read(folder / "d1a_config.json")
    if export.text("format") == "d1a-torch":
        raise UnsupportedError(
            f"{export.describe('format')} is 'd1a-torch': a training run, not an export. "
            f"Use the model's {_FORMAT} export."
        )
    export.choice("format", [_FORMAT])
    if (version := export.integer("format_version")) != _VERSION:
        raise UnsupportedError(
            f"{export.describe('format_version')} is {version}, and coremill reads version {_VERSION}. "
            "Use an export of that version, or upgrade coremill."
        )
    if export.values.get("adapter"):
        raise UnsupportedError(
            f"{location.name} keeps its adapter apart from the weights. Use an export that has it merged."
        )
    if (folder / "embeddings.safetensors").exists() and not any(folder.glob("model*.safetensors*")):
        raise CoremillError(
            f"{location.name} has embeddings.safetensors but no model.safetensors, so it holds the tables of "
            "a Core ML release and none of the layers. Convert the MLX export that it was made from."
        )
    return export


def _read_ids(folder: Path, export: Config) -> dict[str, Any]:
    """The tokenizer's ids, which must be those that the head was trained with."""
    tokenizer, named = load_tokenizer(folder / TOKENIZER_NAME), named_tokens(folder)
    start = tokenizer.token_to_id(named.get("bos_token", ""))
    ids = {
        "leading_ids": tokenizer.encode("").ids or ([] if start is None else [start]),
        "delimiter_ids": [tokenizer.token_to_id(text) for text in _DELIMITERS],
        "pad_id": tokenizer.token_to_id(named.get("pad_token", "")) or 0,
    }
    for key, found in ids.items():
        if (recorded := export.numbers(key) if isinstance(found, list) else export.integer(key)) != found:
            raise CoremillError(
                f"{export.describe(key)} is {recorded}, but the tokenizer gives {found}. "
                "Restore the export's own tokenizer files."
            )
    special = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
    # Gemma 4's tokenizer never makes a delimiter out of text, and D1A was trained on such text as it is.
    typable = {text for text in _DELIMITERS if tokenizer.token_to_id(text) in tokenizer.encode(text).ids}
    return {**ids, "escaped_tokens": sorted({*special, *named.values(), *typable} - {""})}


def _open_head(location: Location, export: Config) -> Weights:
    name = export.text("head", "head.safetensors")
    path = inside(location.folder, name, export.file)
    location.fetch([name])
    return Weights(open_safetensors(path), str(path))


def _with_pointer_head(network: Network, checkpoint: Checkpoint) -> Network:
    if (export := _read_export(checkpoint.location)) is None:
        return network
    assert network.decoder
    weights, hidden = _open_head(checkpoint.location, export), network.decoder.hidden_size
    width = weights.peek("q.weight").shape[0]
    query, key = (replace(read_linear(weights / n, width, hidden, bias=True), part=Part.EXACT) for n in "qk")
    weights.check_no_unused()
    by_use_case = export.section("use_case_temperatures", {})
    recipe = DecideRecipe(
        **_read_ids(checkpoint.folder, export),
        temperature=export.number("temperature"),
        use_case_temperatures={name.strip(): by_use_case.number(name) for name in by_use_case.values},
        default_model="d1a-latest",
    )
    preferences = ConvertOptions(layout="pointer").over(network.preferences)
    return replace(
        network,
        heads=(PointerHead(query, key, recipe), *network.heads),
        preferences=preferences,
        companions=("config.json", "d1a_config.json"),
    )


VARIANT = Variant(("gemma4", "gemma4_text"), _with_pointer_head, side_config=_read_export)
