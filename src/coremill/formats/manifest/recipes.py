"""The parts from which pipelines make their recipes: what a host needs to know beyond the ports' roles.

In a template, `<...>` is a token and `{name}` a place for a value. A user's text in such a place stays text.
"""

import re
from typing import Annotated, Any, ClassVar, Literal

import msgspec

AUDIO = "audio"  # an audio encoder's plan and package
DETECTOR = "detector"  # the voice detector's plan and package
SPEAKER = "speaker"  # the `given` input that the speaker roles read
ENCODED = "encoded"  # an encoder's output, for a decoder that projects it
ALIGNMENT = "alignment"  # starts the key of each result that holds alignment heads' attention

Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 18)]
Side = Annotated[int, msgspec.Meta(ge=1, le=1 << 14)]
Margin = Annotated[int, msgspec.Meta(ge=0, le=1 << 14)]
Id = Annotated[int, msgspec.Meta(ge=0, le=1 << 31)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Folder = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_-]+$")]

VISION = "vision"  # the tower's plan and package


class Recipe(msgspec.Struct, frozen=True, tag_field="kind"):
    """The constants of one task. A recipe that a manifest holds directly names its `pipeline`."""

    pipeline: ClassVar[str]


class LogMel(msgspec.Struct, frozen=True, omit_defaults=True):
    """Log-mel features: Slaney bands of a centred STFT's power, with a periodic Hann window and no `last_frame`.

    A value is (log10(max(power, floor)) + offset) / scale. The logarithm is first raised to within
    `decades`, if given, of the clip's largest. A clip is padded with silence to `min_samples`.
    """

    sample_rate: Literal[16000]
    window: Side
    hop: Side
    min_samples: Count
    floor: Positive
    decades: Positive | None
    offset: float
    scale: Positive
    last_frame: bool = False  # true keeps it

    def frame_count(self, samples: int) -> int:
        """Return the number of frames for a clip of this many samples."""
        return max(samples, self.min_samples) // self.hop + self.last_frame


class SpeechRules(msgspec.Struct, frozen=True):
    """How the voice detector's probabilities become stretches of speech. Lengths are in samples.

    Speech starts at a probability of `onset`, and pauses below `offset`. A stretch ends after `pause`, or after
    `live_pause` when it is heard live, and is dropped if it is under `shortest`. It keeps up to `lead` of the
    sound before it, and `trail` of that after it. Speech that starts within the recording's `opening` keeps all
    before it, so that a short clip reaches the model as it is.
    """

    onset: float = 0.5
    offset: float = 0.35
    pause: Count = 5120
    live_pause: Count = 9216
    shortest: Id = 2560
    lead: Id = 14400
    trail: Id = 3200
    opening: Id = 32000


class WindowedRecipe(Recipe, frozen=True):
    """A recipe whose component has a plan for each of `windows`, and an input `valid` that is 0 in padding."""

    windows: Annotated[tuple[Count, ...], msgspec.Meta(min_length=1)]

    def window_for(self, length: int) -> int:
        """Return the smallest window that holds `length`, or else the largest."""
        return min((size for size in self.windows if size >= length), default=max(self.windows))


def window_plan(component: str, size: int) -> str:
    """Return the name of a component's plan for one window size."""
    return f"{component}_{size}"


def filled(template: str, **values: object) -> str:
    """Fill a template's `{name}` places. Braces in the values, and unknown names, are left as they are."""
    return re.sub(r"\{(\w+)\}", lambda place: str(values.get(place[1], place[0])), template)


def old_recipe(values: dict[str, Any], name: str) -> dict[str, Any] | None:
    """Return a recipe from the JSON of a manifest in format 1 or 2, which kept them in `settings`."""
    return msgspec.convert(values.get("settings", {}).get(name), dict[str, Any] | None)
