"""Read a D1A export, which adds a pointer head to Gemma 4, and lay it out as one pass with no KV cache."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.graph import Tensor
from coremill.builder.layers.context import KVSpec, Table
from coremill.builder.layers.linear import Linear, to_channels, to_rows
from coremill.builder.layers.network import Network
from coremill.builder.layouts.bundle import BundleBuilder, Layout
from coremill.builder.layouts.caches import NoCache
from coremill.builder.layouts.chunks import HiddenLink, build_pass, choose_chunks, core_package, wanted_after
from coremill.builder.layouts.contexts import IndexedContext
from coremill.builder.layouts.ports import Ports
from coremill.builder.options import ConvertOptions
from coremill.builder.readers import read_linear
from coremill.builder.reading import Variant
from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.manifest import Plan, roles
from coremill.formats.mil import DataType
from coremill.formats.mil.weights import Part
from coremill.formats.tensors import Shape
from coremill.formats.tensors.safetensors_file import open_safetensors
from coremill.formats.tokenizer import TOKENIZER_NAME, load_tokenizer, named_tokens
from coremill.pipelines.d1a.recipe import ADAPTER_FILES, ADAPTER_FOLDER, DEFAULT_MODEL, DecideRecipe
from coremill.utils.files import inside
from coremill.utils.hub import Location

_PADDING_PENALTY = 1e4


_FORMAT, _VERSION = "d1a-mlx", 1
_DELIMITERS = [f"<unused{number}>" for number in range(5)]  # state, question, open, close, decide

_CONTRACT = ["emb", "ple_tok", "pos", "mask_full", "mask_slide", "decide", "opts", "opt_valid"]


@dataclass(frozen=True)
class PointerHead:
    """Scores a question's options by pointing at their tokens."""

    query: Linear
    key: Linear
    recipe: DecideRecipe

    def __call__(self, x: Tensor, decide: Tensor, options: Tensor, valid: Tensor) -> Tensor:
        """Return logits as [Q, K]. `decide` [Q] and `options` [Q, K] are indices of tokens."""
        width, tokens = self.query.weight.shape[0], x.shape[3]
        # N13: a gather leaves the Neural Engine, so every token is projected first.
        queries = to_rows(self.query(x) * width**-0.5).reshape(tokens, width)
        keys = to_rows(self.key(x)).reshape(tokens, width)
        scores = queries.gather(decide).reshape(-1, 1, width).matmul(keys.gather(options), transpose_y=True)
        return scores.reshape(*options.shape) + (valid - 1) * _PADDING_PENALTY


def _read_export(location: Location) -> Config | None:
    """Read and check d1a_config.json. Returns None for a checkpoint that is not D1A's."""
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
    version = export.integer("format_version")
    if version != _VERSION:
        raise UnsupportedError(
            f"{export.describe('format_version')} is {version}, and coremill reads version {_VERSION}. "
            "Use an export of that version, or upgrade coremill."
        )
    if export.values.get("adapter"):
        export.choice("adapter", ["unmerged"])
    if (folder / "embeddings.safetensors").exists() and not any(folder.glob("model*.safetensors*")):
        raise CoremillError(
            f"{location.name} has embeddings.safetensors but no model.safetensors, so it holds the tables of "
            "a Core ML release and none of the layers. Convert the MLX export that it was made from."
        )
    return export


def _own_adapter(location: Location) -> Path | None:
    """Fetch the adapter of an unmerged export, and return its folder."""
    export = _read_export(location)
    if export is None or not export.values.get("adapter"):
        return None
    location.fetch(ADAPTER_FILES)
    if missing := [name for name in ADAPTER_FILES if not (location.folder / name).exists()]:
        raise CoremillError(
            f"{location.name} keeps its adapter apart from the weights, and lacks {missing[0]}. "
            "Download it again."
        )
    return (location.folder / ADAPTER_FOLDER).resolve()


def _read_ids(folder: Path, export: Config) -> dict[str, Any]:
    """Return the tokenizer's special ids, and check that the head was trained with the same."""
    tokenizer, named = load_tokenizer(folder / TOKENIZER_NAME), named_tokens(folder)
    start = tokenizer.token_to_id(named.get("bos_token", ""))
    ids = {
        "leading_ids": tokenizer.encode("").ids or ([] if start is None else [start]),
        "delimiter_ids": [tokenizer.token_to_id(text) for text in _DELIMITERS],
        "pad_id": tokenizer.token_to_id(named.get("pad_token", "")) or 0,
    }
    for key, found in ids.items():
        recorded = export.numbers(key) if isinstance(found, list) else export.integer(key)
        if recorded != found:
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
    export = _read_export(checkpoint.location)
    if export is None:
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
        default_model=DEFAULT_MODEL,
    )
    preferences = ConvertOptions(layout="pointer").over(network.preferences)
    return replace(
        network,
        heads=(PointerHead(query, key, recipe), *network.heads),
        preferences=preferences,
        companions=("config.json", "d1a_config.json"),
    )


VARIANT = Variant(
    ("gemma4", "gemma4_text"), _with_pointer_head, side_config=_read_export, adapter=_own_adapter
)


class _PackedContext(IndexedContext):
    """A layer context that feeds the blocks from the ports of D1A's published packages."""

    def __init__(self, bundle: BundleBuilder, ports: Ports, wanted_later: list[KVSpec]) -> None:
        super().__init__(bundle, ports, NoCache(), wanted_later)
        self._looked_up: dict[str, Tensor] = {}

    def _host_rows(self, name: str, table: Table, row_shape: Shape) -> Tensor:
        if name not in self._looked_up:
            key, tokens = table.rows.name, self.ports.tokens  # the tables keep the export's own keys
            self.bundle.add_table(replace(table, name=key))
            rows = self.ports.input(name, roles.TableRows(key), (1, tokens, *row_shape))
            self._looked_up[name] = to_channels(rows.reshape(1, tokens, -1))
        return self._looked_up[name]

    def embeddings(self) -> Tensor:
        decoder = self.bundle.decoder
        return self._host_rows("emb", decoder.embedding, (decoder.hidden_size,))

    def rows(self, table: Table) -> Tensor:
        layers = len(self.bundle.decoder.blocks)
        return self._host_rows("ple_tok", table, (layers, table.rows.shape[1] // layers))

    def positions(self) -> Tensor:
        return self.ports.input("pos", roles.Positions(), (1, self.ports.tokens), DataType.INT32)

    def mask(self, window: int | None) -> Tensor:
        name, tokens = "mask_full" if window is None else "mask_slide", self.ports.tokens
        return self.ports.input(name, roles.Mask("block", window), (1, 1, tokens, tokens))


def _build_chunk(bundle: BundleBuilder, layers: range, head: PointerHead, ports: Ports) -> Ports:
    grid = head.recipe.max_questions, head.recipe.max_options

    def score(x: Tensor) -> Tensor:
        return head(
            x,
            ports.input("decide", roles.Given("decide"), grid[:1], DataType.INT32),
            ports.input("opts", roles.Given("opts"), grid, DataType.INT32),
            ports.input("opt_valid", roles.Given("opt_valid"), grid),
        )

    ctx = _PackedContext(bundle, ports, wanted_after(bundle, layers))
    return build_pass(ctx, layers, HiddenLink(), "logits", score)


def _in_contract_order(bundle: BundleBuilder, build: Callable[[Ports], Ports]) -> Ports:
    """Build a chunk with its ports in the published order, after a trial build that shows which it uses."""
    used = build(bundle.function("main", bundle.context)).inputs.values()
    ports = bundle.function("main", bundle.context)
    ports.declare(sorted(used, key=lambda port: [*_CONTRACT, port.name].index(port.name)))
    return build(ports)


def lay_out(bundle: BundleBuilder, options: ConvertOptions) -> None:
    """Add the model's chunks, the last with the pointer head, and the `decide` plan."""
    head = bundle.network.find(PointerHead)
    if head is None:
        raise UnsupportedError(
            f"The pointer layout is for a model with a pointer head, "
            f'and {bundle.source.model} is not one. Use `layout="native"`.'
        )
    limits = {"max_questions": options.max_questions, "max_options": options.max_options}
    head = replace(head, recipe=msgspec.structs.replace(head.recipe, **limits))
    runs, calls = choose_chunks(bundle, options.chunks), []
    for number, layers in enumerate(runs, 1):
        ports = _in_contract_order(bundle, partial(_build_chunk, bundle, layers, head))
        calls += bundle.add_package(core_package(number, len(runs)), ports)
    bundle.plans["decide"] = Plan(bundle.context, tuple(calls))
    bundle.recipe = head.recipe


LAYOUT = Layout(
    lay_out,
    takes=("chunks", "max_questions", "max_options"),
    defaults=ConvertOptions(context=512),
    forces=("N13",),
)
