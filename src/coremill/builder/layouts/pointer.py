"""Closed questions in one pass: no cache and no vocabulary head, but a score for each option."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import msgspec

from coremill.builder.graph import Tensor
from coremill.builder.layers.context import KVSpec, Table
from coremill.builder.layers.heads import PointerHead
from coremill.builder.layers.linear import to_channels
from coremill.builder.layouts.bundle import BundleBuilder, Layout
from coremill.builder.layouts.caches import NoCache
from coremill.builder.layouts.chunks import HiddenLink, build_pass, choose_chunks, core_package, wanted_after
from coremill.builder.layouts.contexts import IndexedContext
from coremill.builder.layouts.ports import Ports
from coremill.builder.options import ConvertOptions
from coremill.errors import UnsupportedError
from coremill.formats.manifest import Plan, roles
from coremill.formats.mil import DataType
from coremill.formats.tensors import Shape

_CONTRACT = ["emb", "ple_tok", "pos", "mask_full", "mask_slide", "decide", "opts", "opt_valid"]


class _PackedContext(IndexedContext):
    """Gives the blocks the contract's ports."""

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
    """A first build shows which of the ports these layers use. Those between chunks come last."""
    used = build(bundle.function("main", bundle.context)).inputs.values()
    ports = bundle.function("main", bundle.context)
    ports.declare(sorted(used, key=lambda port: [*_CONTRACT, port.name].index(port.name)))
    return build(ports)


def lay_out(bundle: BundleBuilder, options: ConvertOptions) -> None:
    if (head := bundle.network.find(PointerHead)) is None:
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
    bundle.add_settings(decide=head.recipe)


LAYOUT = Layout(
    lay_out,
    takes=("chunks", "max_questions", "max_options"),
    defaults=ConvertOptions(context=512),
    forces=("N13",),
)
