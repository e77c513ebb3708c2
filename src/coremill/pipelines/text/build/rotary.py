"""Read RoPE settings and their scaling, from both old and new configs."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from coremill.builder.checkpoint import Checkpoint, Config
from coremill.builder.layers.rotary import Rotary
from coremill.builder.reading import Variant
from coremill.errors import CoremillError, UnsupportedError, warn
from coremill.formats.tensors import Array

_ALSO_AT_TOP_LEVEL = ("rope_theta", "partial_rotary_factor", "max_position_embeddings")
_TRAINED_LENGTH = "original_max_position_embeddings"


def _rotary(frequencies: Array, gain: float = 1.0) -> Rotary:
    return Rotary(tuple(frequencies.tolist()), gain)


def _plain(rope: Config, head_dim: int) -> Array:
    width = int(head_dim * rope.number("partial_rotary_factor", 1.0))
    if width % 2 or not 0 < width <= head_dim:
        raise CoremillError(
            f"{rope.file} would rotate {width} of a head's {head_dim} values, which cannot be."
        )
    return np.asarray(rope.number("rope_theta", 10000.0) ** -(np.arange(0, width, 2) / width))


def _trained_length(rope: Config) -> int:
    return rope.size(_TRAINED_LENGTH if rope.has(_TRAINED_LENGTH) else "max_position_embeddings")


def _stretch(rope: Config) -> float:
    if rope.has("factor"):
        return rope.number("factor")
    return rope.size("max_position_embeddings") / _trained_length(rope)


def _default(rope: Config, head_dim: int) -> Rotary:
    return _rotary(_plain(rope, head_dim))


def _linear(rope: Config, head_dim: int) -> Rotary:
    return _rotary(_plain(rope, head_dim) / rope.number("factor"))


def _proportional(rope: Config, head_dim: int) -> Rotary:
    """Read proportional RoPE: the whole head's frequencies, of which only the first ones rotate."""
    whole = _plain(replace(rope, values={**rope.values, "partial_rotary_factor": 1.0}), head_dim)
    turning = int(rope.number("partial_rotary_factor", 1.0) * head_dim // 2)
    return _rotary(whole * (np.arange(len(whole)) < turning) / rope.number("factor", 1.0))


def _llama3(rope: Config, head_dim: int) -> Rotary:
    """Read Llama 3's scaling: low frequencies are divided by `factor`, and high ones are kept."""
    plain = _plain(rope, head_dim)
    turns = plain * _trained_length(rope) / math.tau
    kept = np.interp(turns, [rope.number("low_freq_factor"), rope.number("high_freq_factor")], [0, 1])
    return _rotary(plain * (kept + (1 - kept) / rope.number("factor")))


def _yarn(rope: Config, head_dim: int) -> Rotary:
    """Read YaRN: like Llama 3's scaling, but blended by dimension, and with a gain on attention."""
    plain, factor = _plain(rope, head_dim), _stretch(rope)

    def dim_that_turns(times: float) -> float:
        base = rope.number("rope_theta", 10000.0)
        return len(plain) * math.log(_trained_length(rope) / (times * math.tau), base)

    first, last = dim_that_turns(rope.number("beta_fast", 32)), dim_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    slowed = np.clip((np.arange(len(plain)) - first) / (last - first or 0.001), 0, 1)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    gain = magnitude(1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        gain = magnitude(rope.number("mscale")) / magnitude(rope.number("mscale_all_dim"))
    return _rotary(plain * (1 - slowed + slowed / factor), rope.number("attention_factor", gain))


def _longrope(rope: Config, head_dim: int) -> Rotary:
    """Read LongRoPE's short factors alone, which hold up to the trained length."""
    plain = _plain(rope, head_dim)
    trained = _trained_length(rope)
    factors = rope.numbers("short_factor")
    if len(factors) != len(plain) or min(factors) <= 0:
        raise CoremillError(f"{rope.describe('short_factor')} must hold {len(plain)} positive numbers.")
    gain = rope.number("attention_factor", math.sqrt(1 + math.log(max(_stretch(rope), 1), max(trained, 2))))
    return replace(_rotary(plain / factors, gain), longest_context=trained)


_KINDS: dict[str, Callable[[Config, int], Rotary]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}


def rope_section(config: Config, layer_type: str | None = None) -> Config:
    """Return `rope_scaling` or `rope_parameters`, with the settings that old configs keep at the top level."""
    rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters", {})
    if any(isinstance(value, dict) for value in rope.values.values()):
        rope = rope.section(layer_type or "full_attention")
    outer = {key: config.values[key] for key in _ALSO_AT_TOP_LEVEL if config.has(key)}
    trained = {_TRAINED_LENGTH: config.values[_TRAINED_LENGTH]} if config.has(_TRAINED_LENGTH) else {}
    return replace(rope, values={**outer, **rope.values, **trained})


def _warn_of_two_bases(checkpoint: Checkpoint) -> Checkpoint:
    """Warn of conflicting RoPE bases. Libraries differ in which they read, so training may have used either."""
    config = checkpoint.config.text_section()
    places = [config, *(config.section(key, {}) for key in ("rope_parameters", "rope_scaling"))]
    places.append(places[1].section("full_attention", {}))  # the layers that a top-level base is for
    stated = {
        f"{place.prefix}rope_theta": place.number("rope_theta") for place in places if place.has("rope_theta")
    }
    if len(set(stated.values())) > 1:
        listed = " and ".join(f"{key} {value:.10g}" for key, value in stated.items())
        is_old = str(checkpoint.config.values.get("transformers_version")).startswith("4.")
        warn(
            f"{config.file} states more than one rotary base: {listed}. "
            f"{rope_section(config).number('rope_theta', 10000.0):.10g} is taken, as transformers 5 takes it. "
            + "transformers 4 saved this config, and reads only the top-level one. " * is_old
            + "If the model was trained with another, correct the config."
        )
    return checkpoint


def read_rotary(rope: Config, head_dim: int) -> Rotary:
    """Return the RoPE frequencies that a config section describes."""
    kind = rope.choice("rope_type" if rope.has("rope_type") else "type", _KINDS, "default")
    return _KINDS[kind](rope, head_dim)


def read_three_axis_rotary(rope: Config, head_dim: int, usual_sections: list[int]) -> Rotary:
    """Read interleaved M-RoPE: frequencies cycle through time, row and column, until a section is used up."""
    rotary, sections = read_rotary(rope, head_dim), rope.numbers("mrope_section", usual_sections)
    if len(sections) != 3 or not rope.flag("mrope_interleaved", True):
        raise UnsupportedError(f"{rope.describe('mrope_section')} must be three interleaved sections.")
    dims = range(len(rotary.frequencies))
    return replace(rotary, axes=tuple(dim % 3 if dim // 3 < sections[dim % 3] else 0 for dim in dims))


VARIANT = Variant(None, prepare=_warn_of_two_bases)
