"""Self-attention for decoders: GQA, with optional per-head norms, RoPE, a sliding window and shared KV."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from coremill.builder.graph import Tensor
from coremill.builder.layers.context import KVSpec, KVWindow, LayerContext, Need
from coremill.builder.layers.linear import Change, Linear
from coremill.builder.layers.norms import RmsNorm
from coremill.builder.layers.rotary import Rotary, rotate


@dataclass(frozen=True)
class HeadProjection:
    """A projection into heads, with an optional RMSNorm on each head and optional RoPE."""

    project: Linear
    norm: RmsNorm | None = None
    rotary: Rotary | None = None


def _heads(x: Tensor, kinds: Sequence[HeadProjection], head_dim: int, ctx: LayerContext) -> list[Tensor]:
    projected = x.graph.forms.heads(x, [kind.project for kind in kinds], head_dim)
    normed = [kind.norm(h, axis=3) if kind.norm else h for kind, h in zip(kinds, projected, strict=True)]
    return [
        rotate(h, *ctx.rotary(kind.rotary)) if kind.rotary else h
        for kind, h in zip(kinds, normed, strict=True)
    ]


@dataclass(frozen=True)
class OwnKV:
    """The key and value projections of a layer that has its own KV cache."""

    spec: KVSpec
    k: HeadProjection
    v: HeadProjection

    def with_queries(
        self, x: Tensor, queries: HeadProjection, ctx: LayerContext
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, and the keys and values to attend over once the cache is updated."""
        q, k, v = _heads(x, (queries, self.k, self.v), self.spec.head_dim, ctx)
        return q, *ctx.update_cache(self.spec, k.unscaled(), v.unscaled())  # every cache holds true values


@dataclass(frozen=True)
class SharedKV:
    """The keys and values of an earlier layer."""

    spec: KVSpec

    def with_queries(
        self, x: Tensor, queries: HeadProjection, ctx: LayerContext
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, and the earlier layer's keys and values."""
        (q,) = _heads(x, (queries,), self.spec.head_dim, ctx)
        return q, *ctx.shared_kv(self.spec)


@dataclass(frozen=True)
class Attention:
    """Causal self-attention, over the last `window` keys if that is set."""

    q: HeadProjection
    kv_source: OwnKV | SharedKV
    output: Linear
    scale: float
    window: int | None = None

    @property
    def kv(self) -> KVSpec:
        """The KV cache that it attends over."""
        return self.kv_source.spec

    @property
    def needs(self) -> tuple[Need, ...]:
        """The KV cache, window and RoPE tables that it asks its context for."""
        return self.kv, KVWindow(self.kv, self.window), *filter(None, [self.q.rotary])

    def without_rotation(self) -> Self:
        """Return the same attention without RoPE (NoPE)."""
        assert isinstance(self.kv_source, OwnKV)
        source = replace(self.kv_source, k=replace(self.kv_source.k, rotary=None))
        return replace(self, q=replace(self.q, rotary=None), kv_source=source)

    def with_ends(self, reading: Change, writing: Change) -> Self:
        """Return it with `reading` applied to its input projections, and `writing` to its output projection."""

        def changed(heads: HeadProjection) -> HeadProjection:
            return replace(heads, project=reading(heads.project))

        source = self.kv_source
        if isinstance(source, OwnKV):
            source = replace(source, k=changed(source.k), v=changed(source.v))
        return replace(self, q=changed(self.q), kv_source=source, output=writing(self.output))

    def mix(self, x: Tensor, ctx: LayerContext) -> Tensor:
        """Compute everything before the output projection."""
        q, k, v = self.kv_source.with_queries(x, self.q, ctx)
        return x.graph.forms.attend(q, k, v, ctx.mask(self.window), self.scale)

    def project(self, mixed: Tensor) -> Tensor:
        """Apply the output projection."""
        return mixed.graph.forms.project(mixed, self.output.weight, self.output.bias, self.output.part)

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        return self.project(self.mix(x, ctx))


@dataclass(frozen=True)
class GatedAttention:
    """Attention whose result passes a sigmoid gate before the output projection."""

    attention: Attention
    gate: Linear

    @property
    def needs(self) -> tuple[Need, ...]:
        """What the attention asks its context for."""
        return self.attention.needs

    def with_ends(self, reading: Change, writing: Change) -> Self:
        """Return it with `reading` applied to its input projections, and `writing` to its output projection."""
        return replace(self, attention=self.attention.with_ends(reading, writing), gate=reading(self.gate))

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        forms = x.graph.forms
        mixed = self.attention.mix(x, ctx)
        gate = forms.after_conv(self.gate(forms.before_conv(x))).apply("sigmoid")
        return self.attention.project(mixed * gate)
