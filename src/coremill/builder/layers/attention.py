"""Attention."""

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
    """A projection into heads, with an optional norm on each and an optional rotation."""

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
    spec: KVSpec
    k: HeadProjection
    v: HeadProjection

    def with_queries(
        self, x: Tensor, queries: HeadProjection, ctx: LayerContext
    ) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = _heads(x, (queries, self.k, self.v), self.spec.head_dim, ctx)
        return q, *ctx.update_cache(self.spec, k.unscaled(), v.unscaled())  # every cache holds true values


@dataclass(frozen=True)
class SharedKV:
    """The keys and values of an earlier layer."""

    spec: KVSpec

    def with_queries(
        self, x: Tensor, queries: HeadProjection, ctx: LayerContext
    ) -> tuple[Tensor, Tensor, Tensor]:
        (q,) = _heads(x, (queries,), self.spec.head_dim, ctx)
        return q, *ctx.shared_kv(self.spec)


@dataclass(frozen=True)
class Attention:
    q: HeadProjection
    kv_source: OwnKV | SharedKV
    output: Linear
    scale: float
    window: int | None = None

    @property
    def kv(self) -> KVSpec:
        return self.kv_source.spec

    @property
    def needs(self) -> tuple[Need, ...]:
        return self.kv, KVWindow(self.kv, self.window), *filter(None, [self.q.rotary])

    def without_rotation(self) -> Self:
        assert isinstance(self.kv_source, OwnKV)
        source = replace(self.kv_source, k=replace(self.kv_source.k, rotary=None))
        return replace(self, q=replace(self.q, rotary=None), kv_source=source)

    def with_ends(self, reading: Change, writing: Change) -> Self:
        def changed(heads: HeadProjection) -> HeadProjection:
            return replace(heads, project=reading(heads.project))

        source = self.kv_source
        if isinstance(source, OwnKV):
            source = replace(source, k=changed(source.k), v=changed(source.v))
        return replace(self, q=changed(self.q), kv_source=source, output=writing(self.output))

    def mix(self, x: Tensor, ctx: LayerContext) -> Tensor:
        """Everything before the output projection."""
        q, k, v = self.kv_source.with_queries(x, self.q, ctx)
        return x.graph.forms.attend(q, k, v, ctx.mask(self.window), self.scale)

    def project(self, mixed: Tensor) -> Tensor:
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
        return self.attention.needs

    def with_ends(self, reading: Change, writing: Change) -> Self:
        return replace(self, attention=self.attention.with_ends(reading, writing), gate=reading(self.gate))

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        forms, mixed = x.graph.forms, self.attention.mix(x, ctx)
        return self.attention.project(
            mixed * forms.after_conv(self.gate(forms.before_conv(x))).apply("sigmoid")
        )
