"""Which keys each token of a step may see."""

import numpy as np

from coremill.formats.manifest.roles import Mask
from coremill.formats.tensors import Array
from coremill.runtime.step import Step


def visible_keys(role: Mask, step: Step, keys: int) -> Array:
    """Boolean [T, keys]. Every token sees itself, so no row is empty."""
    slots = step.slot + np.arange(step.width)
    if role.span == "both_ways":
        apart = np.abs(slots[:, None] - slots)
        return np.asarray((apart == 0) | ((slots < step.valid) & (apart < (role.window or step.width))))
    if role.span == "cache":
        key_slots = np.arange(keys)
    elif role.span == "block":
        key_slots = slots
    else:  # each place holds the latest token that fell on it, and one that has none is put in the future
        places = keys - step.width
        history = step.slot - 1 - (step.slot - 1 - np.arange(places)) % max(places, 1)
        key_slots = np.concatenate([np.where(history >= 0, history, slots[-1] + 1), slots])
    distance = slots[:, None] - key_slots
    visible = distance >= 0
    if step.segments is not None:
        segments, positions = step.segments, step.tokens.positions[0]
        visible &= (segments >= 0) & ((segments == 0) | (segments == segments[:, None]))
        visible |= distance == 0
        distance = positions[:, None] - positions
    return np.asarray(visible & (distance < role.window) if role.window else visible)
