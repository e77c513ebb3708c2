"""What `verify` needs to know of a family of models. A pipeline's families say how they differ from plain text."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from coremill.checks.report.results import PromptCheck, Report
from coremill.checks.verification.cases import REPLY_TOKENS, Case, SequenceCase, WindowedCase
from coremill.checks.verification.prompt import check_prompt
from coremill.checks.verification.reference.model import Reference
from coremill.checks.verification.reference.quirks import Quirks
from coremill.errors import CoremillError
from coremill.formats.contracts import DeclaredFunction
from coremill.formats.manifest import Manifest, Port
from coremill.formats.manifest.recipes import Recipe
from coremill.formats.tensors import Array
from coremill.media.audio import RATE, AudioSource, open_recording, split_at_pauses
from coremill.media.images import ImageSource
from coremill.registry import all_hooks, find_pipeline
from coremill.runtime.runner import Runner
from coremill.runtime.step import Tokens
from coremill.utils.files import PathLike, read_json_object

_MOST_TOKENS = 8192  # the reference's logits for all of them are held at once
_MOST_SECONDS = 180  # the reference's logits for all of it are held at once
SAMPLE = """\
The lighthouse on the northern cape was built in 1874, after three ships were lost there in a single winter. \
Its keeper climbed 112 steps every evening to light the lamp, and wrote the wind and the weather in a log. \
Those logs are now the longest record of storms on that coast. A student who read them all found that the \
worst gales came from the west, and nearly always in the week after a calm. She wrote a short program to \
check: `sum(day.gale for day in log if day.follows_calm) / len(log)`. "It was not what I had expected," she \
said. The museum has since put the books on show, and the first thing that most visitors ask is
"""


def _windows(runner: Runner, text: str | None) -> list[Tokens]:
    """Return the caller's text in even runs that fit the context, or else a sample prompt."""
    manifest = runner.manifest
    if text is None:
        return [sample_prompt(runner)]
    ids = runner.tokenizer.encode_raw(text)
    if not 0 < len(ids) <= _MOST_TOKENS:
        raise CoremillError(f"The text has {len(ids)} tokens, and verify takes 1 to {_MOST_TOKENS}.")
    start = [] if manifest.text.start_id is None or manifest.context < 2 else ids[:1]
    rest = ids[len(start) :]
    runs = np.array_split(rest, max(1, -(-len(rest) // (manifest.context - len(start)))))
    return [Tokens.of([*start, *run.tolist()]) for run in runs]


def sample_prompt(runner: Runner) -> Tokens:
    """Return a prompt of over two prefill blocks that ends in a partial one, and passes a ladder's first length."""
    manifest = runner.manifest
    prefill = manifest.plans.get("prefill")
    block = prefill.tokens if prefill else 1
    past_move = [manifest.context_of(name) + 5 for name in manifest.plans_of("decode")[:-1][:1]]
    room = manifest.context - min(REPLY_TOKENS, manifest.context // 2)
    length = max(1, min(max(2 * block + 5, 133, *past_move), room))
    if manifest.text.tokenizer is None:
        return Tokens.of(np.random.default_rng(0).integers(manifest.vocabulary, size=length))
    return Tokens.of(runner.tokenizer.encode_raw(SAMPLE * (1 + length // 100))[:length])


def sample_sound(length: int) -> Array:
    """Return `length` samples of a gliding buzz that comes and goes, in a little noise."""
    time = np.arange(length) / RATE
    buzz = ((120 * time + 4 * np.sin(5 * time)) % 1 - 0.5) * np.sin(9 * time).clip(0)
    return np.asarray(0.3 * buzz + 0.003 * np.random.default_rng(0).standard_normal(length), np.float32)


def read_clips(audio: AudioSource, longest: int) -> list[Array]:
    """Read a recording as clips of at most `longest` samples, cut at pauses."""
    clips = []
    with open_recording(audio) as recording:
        for clip in split_at_pauses(recording.blocks, longest):
            clips.append(clip)
            if sum(map(len, clips)) > _MOST_SECONDS * RATE:
                raise CoremillError(
                    f"{recording.name} is over {_MOST_SECONDS} s long. Verify on a shorter clip."
                )
    return clips


def random_frame(manifest: Manifest, placeholder: int) -> tuple[list[int], list[int]]:
    """Return random ids to stand before and after an encoder's placeholders, for a bundle with no tokenizer."""
    others = np.setdiff1d(np.arange(manifest.vocabulary), placeholder)
    before, after = np.random.default_rng(0).choice(others, (2, 8)).tolist()
    return before, after


@dataclass(frozen=True)
class Inputs:
    """What the caller gave `verify` to check on."""

    text: str | None = None
    image: ImageSource | None = None
    audio: AudioSource | None = None


@dataclass(frozen=True)
class LoneContract:
    """How to run a package that has no bundle around it. `tables` gives each one's port and rows, by name."""

    layout: str
    inputs: tuple[Port, ...]
    tables: Callable[[Reference], dict[str, tuple[str, Array]]]
    recipe: Recipe | None = None


MakeCase = Callable[[Reference], Case]


class Family(Quirks):
    """How `verify` checks one family of models. This base class is for plain text."""

    medium: str | None = None  # the field of `Inputs` that it takes beside the text
    has_logits = True  # for tokens

    def is_bundle(self, manifest: Manifest) -> bool:
        """Return whether a bundle of its pipeline belongs to this family. The first that says so is taken."""
        return True

    def model_class(self, manifest: Manifest) -> Any:
        """Return transformers' automatic class for a bundle's source, or None for the one that generates."""
        return None

    def case(self, runner: Runner, inputs: Inputs) -> MakeCase:
        """Check the inputs before the reference is loaded, and return a function that makes the case from it."""
        windows, context = _windows(runner, inputs.text), runner.manifest.context
        return lambda reference: WindowedCase([SequenceCase.of(reference, each, context) for each in windows])

    def check_prompt(
        self, runner: Runner, reference: Reference, adapter: PathLike | None
    ) -> PromptCheck | None:
        """Compare a prompt's token ids with transformers', or return None if that does not apply."""
        return check_prompt(runner, reference, adapter)

    def notes(self, manifest: Manifest, inputs: Inputs) -> Iterator[str]:
        """Yield sentences on what the report's figures leave out."""
        yield from ()

    def verify_routes(
        self,
        runner: Runner,
        audio: AudioSource | None,
        against: PathLike | None,
        verify: Callable[..., Report],
    ) -> Report:
        """Verify a bundle that holds several models. `verify` checks one of them."""
        raise CoremillError(
            f"There is no reference for the router of a {runner.manifest.source.architecture} model."
        )

    def lone_contract(self, declared: DeclaredFunction) -> LoneContract | None:
        """Return the contract of this family's published package, if the function has its ports."""
        return None

    def lone_recipe(self, reference: Reference) -> Recipe | None:
        """Return the recipe that this source lends to a lone decoder."""
        return None


def all_families() -> list[Family]:
    """Return every pipeline's families."""
    return [family for families in all_hooks("families") for family in families]


def family_of_bundle(manifest: Manifest) -> Family:
    """Return the family that makes a bundle's cases."""
    pipeline = find_pipeline(manifest.pipeline)
    families = pipeline.load(pipeline.families) or ()
    return next((family for family in families if family.is_bundle(manifest)), Family())


def family_of_source(folder: Path) -> Family:
    """Return the family that knows how transformers loads the checkpoint in `folder`."""
    config = folder / "config.json"
    model_type = str(read_json_object(config).get("model_type")) if config.exists() else ""
    return next((family for family in all_families() if family.is_source(folder, model_type)), Family())
