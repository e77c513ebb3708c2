"""Compute the value of an input port from its role and the current step."""

import math

import numpy as np

from coremill.errors import CoremillError, WrongTaskError
from coremill.formats.manifest import Port, roles
from coremill.formats.manifest.recipes import SPEAKER
from coremill.formats.manifest.roles import Mask
from coremill.formats.manifest.schema import EMBEDDINGS
from coremill.formats.tensors import Array
from coremill.runtime.step import Step
from coremill.runtime.tables import Tables


def visible_keys(role: Mask, step: Step, keys: int) -> Array:
    """Return the attention mask as boolean [T, keys]. Every token sees itself, so no row is empty."""
    slots = step.slot + np.arange(step.width)
    if role.span == "both_ways":
        apart = np.abs(slots[:, None] - slots)
        return np.asarray((apart == 0) | ((slots < step.valid) & (apart < (role.window or step.width))))
    if role.span == "cache":
        key_slots = np.arange(keys)
    elif role.span == "block":
        key_slots = slots
    else:  # a ring buffer: each slot holds the latest token written to it, and an empty one counts as future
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


def _with_own_vectors(rows: Array, step: Step, index: int = 0) -> Array:
    """Put in row `index` of each token's own vectors. A token has one, its input embedding, or a stack of them."""
    for token, vectors in step.tokens.vectors.items():
        if vectors.shape[-1] != rows.shape[1]:
            raise CoremillError(
                f"The vectors are {vectors.shape[-1]} wide, but this model's are {rows.shape[1]} wide."
            )
        if index < len(stack := np.atleast_2d(vectors)):
            rows[token] = stack[index]
    return rows


def _rotary_rows(role: roles.RotaryRows, step: Step, tables: Tables) -> Array:
    """Return the RoPE table's rows for the step. With M-RoPE, each column follows its own position axis."""
    last = tables[role.table].shape[0] - 1
    positions = np.minimum(step.tokens.positions, last)  # only padding runs past the table
    if not role.axes:
        return tables.rows(role.table, positions[0])
    by_axis = tables.rows(role.table, positions.reshape(-1)).reshape(*positions.shape, -1)
    return np.asarray(by_axis[np.array(role.axes), :, np.arange(len(role.axes))].T)


def feed(port: Port, step: Step, tables: Tables) -> Array:
    """Return the port's values, in order but in any shape. A mask is as long as its own KV cache."""
    role = port.role
    tokens = step.tokens
    per_token = math.prod(port.shape) // max(step.width, 1)
    match role:
        case roles.TokenIds():
            return tokens.ids
        case roles.Embeddings():
            return _with_own_vectors(tables.rows(EMBEDDINGS, tokens.ids), step)
        case roles.ExtraEmbeddings(index):
            return _with_own_vectors(np.zeros((step.width, per_token), np.float32), step, index)
        case roles.TableRows(table):
            return tables.rows(table, tokens.ids)
        case roles.RotaryRows():
            return _rotary_rows(role, step, tables)
        case roles.Positions():
            return np.asarray(tokens.positions[0])
        case roles.WriteIndex():
            return np.array([step.slot])
        case roles.WriteMask():
            return np.eye(per_token, step.width, -step.slot, dtype=bool)
        case roles.Valid():
            return np.arange(step.width) < step.valid
        case roles.Mask():
            return np.where(visible_keys(role, step, per_token), np.float16(0), np.float16(roles.MASK_VALUE))
        case roles.Speaker(width):
            return tokens.given.get(SPEAKER, np.zeros(width))
        case roles.SpeakerStep():
            return np.asarray((step.slot + np.arange(step.width) == 0) & (SPEAKER in tokens.given))
        case roles.Given(key) if key in tokens.given:
            return tokens.given[key]
    raise WrongTaskError(f"This bundle needs the input {roles.describe(role)}, and nothing here supplies it.")
