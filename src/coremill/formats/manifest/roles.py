"""What a port means. A host that knows these roles can run any bundle without knowing its model.

T is the plan's token count and C the context. A port may add axes of size 1 to the shapes given here.
"""

from typing import Annotated, Literal

import msgspec

MaskSpan = Literal["cache", "cache+block", "block", "both_ways"]
MASK_VALUE = -30000.0  # finite in fp16 even with a score added (N10)


class _Role(msgspec.Struct, frozen=True, tag_field="kind", forbid_unknown_fields=True):
    """The base of all roles, which JSON tags by `kind`."""


class TokenIds(_Role, frozen=True, tag="token_ids"):
    """[T]: the token ids."""


class Embeddings(_Role, frozen=True, tag="embeddings"):
    """[T, width]: input embeddings. They are rows of the `embeddings` table, or the task's own vectors."""


class ExtraEmbeddings(_Role, frozen=True, tag="extra_embeddings"):
    """[T, width]: row `index` of the task's own vectors for each token, whose row 0 is its embedding. Else zeros."""

    index: Annotated[int, msgspec.Meta(ge=1)]


class TableRows(_Role, frozen=True, tag="table_rows"):
    """[T, width]: each token's row of a table."""

    table: str


class RotaryRows(_Role, frozen=True, tag="rotary_rows"):
    """[T, width]: each position's row of a RoPE table. `axes` gives the position axis of each column."""

    table: str
    axes: tuple[int, ...] = ()


class Positions(_Role, frozen=True, tag="positions"):
    """[T]: the position ids, for RoPE."""


class WriteIndex(_Role, frozen=True, tag="write_index"):
    """[1]: the cache slot of the first token."""


class WriteMask(_Role, frozen=True, tag="write_mask"):
    """[C, T]: 1 at each token's cache slot, else 0."""


class Valid(_Role, frozen=True, tag="valid"):
    """[T]: 1 for a real token, 0 for padding."""


class Mask(_Role, frozen=True, tag="mask"):
    """[T, keys]: the additive attention mask. 0 where a token may attend, and very negative elsewhere."""

    span: MaskSpan
    window: int | None = None


class Link(_Role, frozen=True, tag="link"):
    """A value passed between calls. An input takes the latest output with the same key in this step."""

    key: str


class Memory(_Role, frozen=True, tag="memory"):
    """An array that the host keeps between steps, at first zero. An output replaces it."""

    key: str


class NewRows(_Role, frozen=True, tag="new_rows"):
    """[heads, T, width]: this step's keys or values, for later calls and for the memory with the same key."""

    key: str


class NewColumns(_Role, frozen=True, tag="new_columns"):
    """[channels, T]: as `new_rows`, for a memory that has its slots on the last axis."""

    key: str


class Logits(_Role, frozen=True, tag="logits"):
    """[T, count], or the last token's row alone: the scores of the ids from `first` on."""

    first: int


class ArgmaxIndex(_Role, frozen=True, tag="argmax_index"):
    """[pieces]: in place of logits, the best id of each piece of the head, counted from its entry in `firsts`."""

    firsts: tuple[int, ...]


class ArgmaxValue(_Role, frozen=True, tag="argmax_value"):
    """[pieces]: the logit of each of those ids."""


class Given(_Role, frozen=True, tag="given"):
    """An input that the task supplies."""

    key: str


class Speaker(_Role, frozen=True, tag="speaker"):
    """[width]: the raw vector of the voice, in every step. Zeros when the task has no voice."""

    width: int


class SpeakerStep(_Role, frozen=True, tag="speaker_step"):
    """[T]: 1 for the token in cache slot 0 when the task has a voice, which takes its place. Else 0."""


class Result(_Role, frozen=True, tag="result"):
    """An output that the task reads."""

    key: str


class Unused(_Role, frozen=True, tag="unused"):
    """An output that exists only because a function must have one."""


HIDDEN_STATE = Link("hidden")  # the residual stream, from one package to the next

Role = (
    TokenIds
    | Embeddings
    | ExtraEmbeddings
    | TableRows
    | RotaryRows
    | Positions
    | WriteIndex
    | WriteMask
    | Valid
    | Mask
    | Link
    | Memory
    | NewRows
    | NewColumns
    | Logits
    | ArgmaxIndex
    | ArgmaxValue
    | Given
    | Speaker
    | SpeakerStep
    | Result
    | Unused
)


def describe(role: Role) -> str:
    """Return a role as short text, such as `link(key=hidden)`."""
    fields = {name: value for name, value in msgspec.structs.asdict(role).items() if value not in (None, ())}
    details = ", ".join(f"{name}={'...' if isinstance(v, tuple) else v}" for name, v in fields.items())
    return f"{role.__struct_config__.tag}({details})" if details else str(role.__struct_config__.tag)
