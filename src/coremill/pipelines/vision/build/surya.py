"""The `surya` layout: Surya OCR 2's stateless vision, prefill and decode packages, for macOS 14."""

from collections.abc import Iterator

import numpy as np

from coremill.builder.graph import Tensor
from coremill.builder.layers.context import KVSpec, RecurrentState
from coremill.builder.layers.linear import to_rows
from coremill.builder.layers.rotary import Rotary
from coremill.builder.layouts.bundle import BundleBuilder, Layout
from coremill.builder.layouts.caches import ExportOnlyCache, after_history, row_keys
from coremill.builder.layouts.contexts import PortContext
from coremill.builder.layouts.ports import Ports
from coremill.builder.options import ConvertOptions
from coremill.errors import CoremillError, UnsupportedError
from coremill.formats.manifest import Plan, roles
from coremill.formats.manifest.recipes import filled
from coremill.formats.mil import DataType, Opset
from coremill.formats.tensors import Array, LazyTensor, Shape
from coremill.formats.tokenizer import TOKENIZER_NAME, load_tokenizer
from coremill.pipelines.vision.build.towers import GridEncoder
from coremill.pipelines.vision.patch_grid import natural_size, position_inputs
from coremill.pipelines.vision.recipe import SAMPLE_INSTRUCTION, SAMPLE_SIZE

_INPUT_TYPE = DataType.FP32
_CONV = "conv_state"  # the contract keeps it as [1, channels, taps]
_SURYA_SAMPLE_TEXT_TOKENS = 44


def _constant(ports: Ports, name: str, values: Array, shape: Shape) -> Tensor:
    return ports.graph.weight(LazyTensor.of(f"(surya {name})", values.reshape(shape)), *shape)


def _recurrent_states(bundle: BundleBuilder) -> Iterator[tuple[str, RecurrentState]]:
    """Yield each recurrent state with its port's name, in the contract's order."""
    for kind in (_CONV, "recurrent_state"):
        specs = (spec for spec in bundle.decoder.needs(RecurrentState) if spec.kind == kind)
        yield from ((f"{kind}_{number}", spec) for number, spec in enumerate(specs))


def _cached_tensors(bundle: BundleBuilder) -> Iterator[tuple[str, KVSpec, int]]:
    """Yield each KV cache port's name, its layer, and 0 for keys or 1 for values, in the contract's order."""
    for side, stem in enumerate(("full_key", "full_value")):
        for number, spec in enumerate(bundle.decoder.needs(KVSpec)):
            yield f"{stem}_{number}", spec, side


def _role(spec: RecurrentState) -> roles.Memory:
    return roles.Memory(f"{spec.kind}_{spec.layer}")


class _Prefill(PortContext):
    """Builds prefill, from empty caches and with no padding. `run` outputs the caches in the contract's order."""

    def __init__(self, bundle: BundleBuilder, tokens: int) -> None:
        self.exported = ExportOnlyCache()
        self.left: dict[roles.Memory, Tensor] = {}
        super().__init__(bundle, bundle.function("main", tokens, Opset.IOS17), self.exported)
        decoder = bundle.decoder
        if not decoder.needs(Rotary):
            raise UnsupportedError('The surya layout needs a full attention layer. Use `layout="native"`.')
        rotary = decoder.needs(Rotary)[0]
        self.ports.input("inputs_embeds", roles.Embeddings(), (1, tokens, decoder.hidden_size), _INPUT_TYPE)
        for name, table in zip(("cos", "sin"), bundle.rotary_tables(rotary), strict=True):
            role = roles.RotaryRows(table, rotary.axes * 2)
            self.ports.input(name, role, (1, tokens, rotary.dim), _INPUT_TYPE)

    def valid(self) -> None:
        return None

    def mask(self, window: int | None) -> Tensor:
        tokens = self.ports.tokens
        later = np.triu(np.full((tokens, tokens), roles.MASK_VALUE, np.float32), 1)
        return _constant(self.ports, "mask", later, (1, 1, tokens, tokens))

    def read_recurrent(self, spec: RecurrentState) -> Tensor:
        return _constant(self.ports, "zeros", np.zeros(spec.shape, np.float32), spec.shape)

    def write_recurrent(self, spec: RecurrentState, value: Tensor) -> None:
        value = value * (1 / spec.scale)
        if spec.kind == _CONV:
            value = value.transpose(0, 1, 3, 2).reshape(*_port_shape(spec))
        self.left[_role(spec)] = value

    def output_rows(self, name: str, key: str, rows: Tensor) -> None:
        self.ports.output(name, roles.Memory(key), rows.pad(2, self.bundle.context))

    def run(self, prefix: str = "") -> Ports:
        ports, decoder = self.ports, self.bundle.decoder
        ports.seal("surya")
        x = decoder.run(self.embeddings(), self, decoder.layers)
        with ports.graph.scope("head"):
            last = decoder.norm(x.slice(3, ports.tokens - 1, ports.tokens))
            logits = self.bundle.head(last, 0, self.bundle.head.rows)
        ports.output("logits", roles.Logits(0), to_rows(logits))
        for name, spec, side in _cached_tensors(self.bundle):
            self.output_rows(prefix + name, row_keys(spec)[side], self.exported.rows[spec][side])
        for name, recurrent in _recurrent_states(self.bundle):
            ports.output(prefix + name, _role(recurrent), self.left[_role(recurrent)])
        return ports


def _port_shape(spec: RecurrentState) -> Shape:
    return (1, spec.shape[3], spec.shape[2]) if spec.kind == _CONV else spec.shape


class _Decode(_Prefill):
    """Builds decode, which takes the caches that prefill outputs. The new key comes after the cache's slots."""

    def __init__(self, bundle: BundleBuilder) -> None:
        super().__init__(bundle, 1)
        ports, context = self.ports, bundle.context
        mask = ports.input("attention_mask", roles.Mask("cache+block"), (1, 1, 1, context + 1), _INPUT_TYPE)
        self._mask = mask.combine("maximum", roles.MASK_VALUE)  # N10: hosts send the lowest float32
        for name, spec, side in _cached_tensors(bundle):
            shape = (1, spec.num_kv_heads, context, spec.head_dim)
            ports.input(name, roles.Memory(row_keys(spec)[side]), shape, _INPUT_TYPE)
        self._recurrent = {
            _role(spec): ports.input(name, _role(spec), _port_shape(spec), _INPUT_TYPE)
            for name, spec in _recurrent_states(bundle)
        }

    def mask(self, window: int | None) -> Tensor:
        return self._mask

    def update_cache(self, spec: KVSpec, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = super().update_cache(spec, keys, values)
        return after_history(self.ports, spec, self.bundle.context, keys, values)

    def read_recurrent(self, spec: RecurrentState) -> Tensor:
        value = self._recurrent[_role(spec)] * spec.scale
        return value.reshape(1, *value.shape).transpose(0, 1, 3, 2) if spec.kind == _CONV else value

    def output_rows(self, name: str, key: str, rows: Tensor) -> None:
        self.ports.output(name, roles.NewRows(key), rows)


def _sample_encoder(bundle: BundleBuilder) -> GridEncoder:
    """Return the vision encoder, fixed to the sample's size."""
    for encoder in bundle.network.components:
        if isinstance(encoder, GridEncoder):
            height, width = size = natural_size(SAMPLE_SIZE, encoder.recipe)
            return encoder.with_recipe(fixed_size=size, patches=height * width // encoder.recipe.patch**2)
    raise UnsupportedError(
        f"The surya layout is for Qwen3.5 with its vision tower, which {bundle.source.model} is not. "
        'Use `layout="native"`.'
    )


def _build_vision(bundle: BundleBuilder, encoder: GridEncoder) -> Ports:
    ports, recipe = bundle.function("main", 1, Opset.IOS17), encoder.recipe
    assert recipe.fixed_size
    fixed = position_inputs(recipe.fixed_size, encoder.positions.floats(), recipe)

    def given(name: str, shape: Shape) -> Tensor:
        if name in fixed:
            return _constant(ports, f"patch {name}", fixed[name].astype(np.float32), shape)
        return ports.input("pixel_values", roles.Given(name), shape[1:], _INPUT_TYPE)

    with ports.graph.scope(encoder.name):
        vectors = to_rows(encoder(given)["vectors"])
    ports.output("image_embeds", roles.Result("vectors"), vectors.reshape(*vectors.shape[1:]))
    return ports


def _sample_length(bundle: BundleBuilder, encoder: GridEncoder) -> int:
    text_tokens = _SURYA_SAMPLE_TEXT_TOKENS
    if bundle.folder and (bundle.folder / TOKENIZER_NAME).exists():
        text = filled(encoder.recipe.turn, content=f"<|vision_start|><|vision_end|>{SAMPLE_INSTRUCTION}")
        tokenizer = load_tokenizer(bundle.folder / TOKENIZER_NAME)
        text_tokens = len(tokenizer.encode(text, add_special_tokens=False))
    return text_tokens + encoder.recipe.patches // encoder.tower.merged


def lay_out(bundle: BundleBuilder, options: ConvertOptions) -> None:
    """Add the three packages, sized for the sample picture and its prompt."""
    encoder = _sample_encoder(bundle)
    context = bundle.context
    precision = bundle.store.dtype.text
    length = options.prompt_length or _sample_length(bundle, encoder)
    if length > context:
        raise CoremillError(
            f"The prompt has {length} tokens and the cache only {context} slots. Raise `context`."
        )
    for plan, stem, ports in (
        (encoder.name, f"vision_{precision}", _build_vision(bundle, encoder)),
        ("prefill", f"prefill_{precision}_seq{length}_cache{context}", _Prefill(bundle, length).run()),
        ("decode", f"decode_step_{precision}_cache{context}", _Decode(bundle).run("new_")),
    ):
        calls = tuple(bundle.add_package(f"surya_{stem}.mlpackage", ports))
        bundle.plans[plan] = Plan(ports.tokens, calls, whole_prompt=plan == "prefill")
    bundle.recipe = encoder.recipe


LAYOUT = Layout(lay_out, takes=("prompt_length",), defaults=ConvertOptions(context=512), forces=("G6", "G9"))
