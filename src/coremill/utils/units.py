"""Numbers as people read them."""

from collections.abc import Sequence


def format_bytes(count: float) -> str:
    """Return a size in decimal units, such as "1.5 MB"."""
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.2f} GB"


def format_layers(layers: Sequence[int]) -> str:
    """Return a run of layers as text, such as "layers 0-7"."""
    if not layers:
        return ""
    return f"layer {layers[0]}" if len(layers) == 1 else f"layers {layers[0]}-{layers[-1]}"
