"""The `native` layout: chunks of layers and an LM head, each with a prefill and a decode function."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from coremill.builder.compress.scheme import SAFE_WIDTH
from coremill.builder.layers.context import EncoderKV, KVSpec, RecurrentState
from coremill.builder.layers.linear import to_rows
from coremill.builder.layers.network import Network
from coremill.builder.layouts.bundle import TOKEN_TABLES, BundleBuilder, Layout, checked_prefix
from coremill.builder.layouts.caches import (
    Cache,
    ReadOnlyCache,
    SlicedStateCache,
    one_padded_state,
    sliding_caches,
)
from coremill.builder.layouts.chunks import ScaledHiddenLink, choose_chunks, fill_packages, wanted_after
from coremill.builder.layouts.components import add_components
from coremill.builder.layouts.contexts import PortContext
from coremill.builder.layouts.ports import Ports
from coremill.builder.options import PLAIN, SOUND_OPTIONS, ConvertOptions
from coremill.errors import OptionError
from coremill.formats.manifest import Call, Plan, roles
from coremill.formats.mil.weights import Part

_LONGEST_AXIS = 16384  # G6, G7: that every Neural Engine takes
_SHARED_HEAD_ROWS = 8  # of logits, where a decode step is a whole block: more would be megabytes
_SLOT_ALIGNMENT = 16
_SHARED_PIECE_ROWS = 64  # at least, so that a piece's scales are in the weight file too

_LADDER = (512, 1024, 2048, 4096)
_LINK = ScaledHiddenLink()


def _state_slots(bundle: BundleBuilder, options: ConvertOptions) -> int:
    """Return the slots of a state: the context, and slack for the padding of a step or a block at its end."""
    if options.step == 1 and not bundle.decoder.needs(RecurrentState):
        return bundle.context
    slack = min(max(options.step, options.batch), options.ladder[0])
    slots = bundle.context + slack + -slack % _SLOT_ALIGNMENT
    return min(slots, _LONGEST_AXIS) if bundle.context <= _LONGEST_AXIS else slots


def _usable(length: int, options: ConvertOptions) -> int:
    """Return how many tokens a length of the ladder holds, if the slack of its state must not break G6."""
    if options.cache == "state" and options.step > 1 and length <= _LONGEST_AXIS:
        return min(length, _LONGEST_AXIS - options.step)
    return length


def _build_chunk(
    options: ConvertOptions, layers: range, state_name: str, bundle: BundleBuilder, ports: Ports
) -> Ports:
    cache: Cache
    slots: dict[int | None, int]
    if options.cache == "state":
        slots = {None: _state_slots(bundle, options)}
        specs = bundle.decoder.needs(KVSpec, layers)
        cache = SlicedStateCache(ports, one_padded_state(ports, state_name, specs, slots[None]))
    else:
        windows = sliding_caches(bundle.decoder) if options.ring else {}
        slack = options.step if options.step > 1 else 0  # so that a ring can take a step's tokens back
        slots = {window: min(window + slack, bundle.context) for window in windows.values()}
        cache = ReadOnlyCache(
            ports, bundle.context, {spec: slots[window] for spec, window in windows.items()}
        )
    ctx = PortContext(bundle, ports, cache, wanted_after(bundle, layers))
    ctx.slots = slots
    _LINK.send(ports, _LINK.run(ctx, layers))
    return ports


def _build_head(pieces: Sequence[range], rows: int, bundle: BundleBuilder, ports: Ports) -> Ports:
    """Build the logits of the first `rows` tokens, for these pieces of the vocabulary."""
    decoder = bundle.decoder
    with ports.graph.scope("head"):
        x = decoder.norm(_LINK.receive(ports, decoder.hidden_size, len(decoder.blocks)).slice(3, 0, rows))
        for piece in pieces:
            logits = to_rows(bundle.head(x, piece.start, piece.stop))
            ports.output(f"logits_{-(-piece.start // _LONGEST_AXIS)}", roles.Logits(piece.start), logits)
    return ports


def _head_packages(bundle: BundleBuilder, least_rows: int) -> list[list[range]]:
    bounds = [*range(0, bundle.head.rows, _LONGEST_AXIS), bundle.head.rows]
    if len(bounds) > 2 and bounds[-1] - bounds[-2] < least_rows:
        bounds[-2] -= least_rows
    pieces = [range(first, last) for first, last in pairwise(bounds)]
    alone = (_build_head([piece], 1, bundle, bundle.function("main", 1)).graph.finish() for piece in pieces)
    sizes = [sum(constant.type.byte_count for constant in set(function.constants())) for function in alone]
    return [pieces[run.start : run.stop] for run in fill_packages(sizes, len(pieces))]


def _share_embeddings(bundle: BundleBuilder, pieces: Sequence[tuple[str, range]]) -> None:
    table = bundle.tables[TOKEN_TABLES].pop(bundle.decoder.embedding.name)
    weight = bundle.head.project.weight
    if not bundle.tables[TOKEN_TABLES]:
        del bundle.tables[TOKEN_TABLES]
    kernels = weight.with_row_shape(weight.shape[1], 1, 1)
    bundle.shared_tables[table] = [
        (package, bundle.store.matrix(kernels.rows(rows.start, rows.stop), Part.HEAD))
        for package, rows in pieces
    ]


def _prefilled_layers(bundle: BundleBuilder, options: ConvertOptions) -> int:
    """Return how many layers prefill must run. Those after them only read the KV caches of earlier ones."""
    decoder = bundle.decoder
    if options.cache == "state":  # each chunk writes its own copy of a shared cache
        return len(decoder.blocks)
    kept: list[KVSpec | RecurrentState] = [*decoder.needs(KVSpec), *decoder.needs(RecurrentState)]
    return max(each.layer for each in kept) + 1


def _add_decoder(bundle: BundleBuilder, options: ConvertOptions) -> None:
    *shorter, longest = options.ladder
    if shorter and options.separate:
        raise OptionError(
            "`separate` would store the weights again for each length of `context`. Give one.", "separate"
        )
    # By the suffix of their plans and functions.
    lengths = {"": _usable(longest, options)} | {f"_{n}": _usable(n, options) for n in shorter}
    bundle.context = lengths[""]  # the longest comes first, as it sizes the RoPE tables
    if bundle.context < longest:
        bundle.remarks.append(
            f"The context is {bundle.context}, so that a padded step stays within {_LONGEST_AXIS} slots (G6)."
        )
    widths = {
        "decode": min(options.step, options.ladder[0]),
        "prefill": min(options.batch, options.ladder[0]),
    }
    is_shared = widths["decode"] == widths["prefill"]
    rows = widths | ({"decode": min(widths["decode"], _SHARED_HEAD_ROWS)} if is_shared else {})

    def add(
        stem: str, build: Callable[[str, BundleBuilder, Ports], Ports], names: Sequence[tuple[str, str]]
    ) -> dict[str, Call]:
        """Add a function for each phase and length in `names`, and return the calls by their names."""

        def function(phase: str, ending: str) -> Ports:
            ports = bundle.function("main" if options.separate else phase + ending, widths[phase])
            return build(phase, replace(bundle, context=lengths[ending]), ports)

        if options.separate:  # S12: Gemma 4 has failed on iPhones with several functions and a state
            return {
                phase: bundle.add_package(f"{stem}_{phase}.mlpackage", function(phase, ""))[0]
                for phase, _ in names
            }
        calls = bundle.add_package(f"{stem}.mlpackage", *(function(*name) for name in names))
        return {call.function: call for call in calls}

    # Only scoring needs the other prefill functions, which are not worth a second copy of their weights.
    scoring = ["decode"] if options.separate else list(widths)
    prefilled = _prefilled_layers(bundle, options)
    chunks = choose_chunks(bundle, options.chunks, prefilled)

    def add_chunk(number: int, layers: range) -> dict[str, Call]:
        phases = ["decode"] if is_shared else widths if layers.start < prefilled else scoring
        return add(
            f"chunk_{number}",
            lambda _, sized, ports: _build_chunk(options, layers, f"kv_cache_{number}", sized, ports),
            [(phase, ending) for ending in lengths for phase in phases],
        )

    def add_head(number: int, pieces: Sequence[range]) -> dict[str, Call]:
        return add(
            f"head_{number}",
            lambda phase, sized, ports: _build_head(pieces, rows[phase], sized, ports),
            [(phase, "") for phase in scoring],
        )

    body = [add_chunk(*each) for each in enumerate(chunks, 1)]
    writers = body[: sum(layers.start < prefilled for layers in chunks)]
    shares = bool(options.share_embeddings) and bundle.head.is_tied()
    head_packages = _head_packages(bundle, _SHARED_PIECE_ROWS * shares)
    head = [add_head(*each) for each in enumerate(head_packages, 1)]
    if shares:
        held = zip(head, head_packages, strict=True)
        _share_embeddings(
            bundle, [(calls["decode"].package, piece) for calls, pieces in held for piece in pieces]
        )

    # Each plan's functions, and whether the head follows.
    phases = {"prefill": ("prefill", False), "decode": ("decode", True), "score": ("prefill", True)}
    for ending, length in lengths.items():
        for phase, (kind, has_head) in phases.items():
            if kind in scoring or not has_head:
                function = ("decode" if is_shared else kind) + ending
                calls = [each[function] for each in (body if has_head else writers)]
                calls += [each[kind] for each in head if has_head]
                plan = Plan(widths[kind], tuple(calls), context=length, phase=phase)
                bundle.plans[phase + ending] = plan if ending else Plan(plan.tokens, plan.calls)


def lay_out(bundle: BundleBuilder, options: ConvertOptions) -> None:
    """Add the decoder's packages and plans, and those of any encoders."""
    if options.prefix is not None:  # Xcode puts every model of a target in one folder
        bundle.prefix = f"{checked_prefix(options.prefix)}_"
    if bundle.network.decoder:
        _add_decoder(bundle, options)
    add_components(bundle, options)


def _default_lengths(options: ConvertOptions, own: Sequence[int], limit: int) -> list[int]:
    if options.separate:  # each length would store the weights again
        return [min(max(options.context, options.batch, *own), limit)]
    ladder = own or _LADDER
    longest = min(ladder[-1], limit)
    return [*(length for length in ladder if options.batch <= length < longest), longest]


def choose_defaults(options: ConvertOptions, network: Network, limit: int) -> ConvertOptions:
    """Return the defaults of a bundle that is ready to ship. Each gives way to the options that it would undo."""
    defaults: dict[str, Any] = {}
    has_width = options.lut or options.bits or options.max_size is not None
    if not has_width and options.precision == "fp16":
        defaults["int8"] = True
    is_compressed = (
        options.lut or options.bits not in (None, PLAIN) or options.given.get("int8", defaults.get("int8"))
    )
    if is_compressed and options.precision == "fp16":
        defaults["embedding_bits"] = 8
    if network.decoder:
        # A recurrent state cannot take tokens back, and nothing proposes a transcript's.
        if any(network.decoder.needs(kind) for kind in (RecurrentState, EncoderKV)):
            defaults["step"] = 1
        if "context" not in options.given:
            defaults["context"] = _default_lengths(options, network.ladder, limit)
        context = options.over(ConvertOptions(**defaults)).context
        has_windows = any(window < context for window in sliding_caches(network.decoder).values())
        if has_windows and options.given.get("cache") != "state":
            defaults["ring"] = True
        is_head_coarse = options.max_size is None and (options.head_lut or PLAIN) < SAFE_WIDTH
        if options.embedding_bits is None and not is_head_coarse:
            defaults["share_embeddings"] = True
        defaults["self_test"] = True
    return ConvertOptions(**defaults)


LAYOUT = Layout(
    lay_out,
    takes=(
        "batch",
        "step",
        "chunks",
        "cache",
        "ring",
        "separate",
        "patches",
        "prefix",
        "share_embeddings",
        *SOUND_OPTIONS,
    ),
    choose_defaults=choose_defaults,
    is_foreign=False,
)
