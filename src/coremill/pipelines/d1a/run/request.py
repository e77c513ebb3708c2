"""Check a request, and render it into texts in the form that the model was trained on."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from coremill.errors import ContextFullError, CoremillError, UnsupportedError
from coremill.utils.files import parse_json

MOST_OPTIONS = 255
MAX_CHARACTERS = 16_000_000
_MOST_LEVELS = 200  # `render` calls itself for each

_OneOrMore = msgspec.Meta(min_length=1, max_length=MOST_OPTIONS)


def render(value: Any, depth: int = 0) -> str:
    """Render any JSON value as indented text."""
    if depth > _MOST_LEVELS:
        raise CoremillError(f"The request nests JSON more than {_MOST_LEVELS} levels deep. Flatten it.")
    indent = "  " * depth
    if isinstance(value, list):
        return "\n".join(f"{indent}- {render(item, depth + 1).lstrip()}" for item in value)
    if isinstance(value, dict):
        return "\n".join(
            f"{indent}{key}:" + ("\n" if isinstance(item, dict | list) else " ") + render(item, depth + 1)
            for key, item in value.items()
        )
    return "" if value is None else str(value)


def _option(name: str, description: Any) -> str:
    return name if description in (None, "") else f"{name}: {render(description)}"


class ScoreRange(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Inclusive bounds on a score."""

    min: float | None = None
    max: float | None = None


Condition = bool | list[str] | ScoreRange  # on a noul, a choice or a score


class _Question(msgspec.Struct, tag_field="type", forbid_unknown_fields=True, kw_only=True):
    instructions: Any = None
    ask_if: dict[str, Condition] | None = None

    @property
    def conditions(self) -> dict[str, Condition]:
        """What the answers to other questions must be for this one to be asked, by their names."""
        return self.ask_if or {}


class YesNo(_Question, tag="noul"):
    """A question that is answered with the probability of yes."""

    criteria: dict[Literal["false", "true"], Any] | None = None

    @property
    def options(self) -> list[str]:
        """The texts of no and of yes."""
        criteria = self.criteria or {}
        return [_option("no", criteria.get("false")), _option("yes", criteria.get("true"))]


class Choice(_Question, tag="choice"):
    """A question that is answered with one of some named options."""

    criteria: Annotated[dict[str, Any], _OneOrMore]

    @property
    def options(self) -> list[str]:
        """The text of each option."""
        return [_option(key, description) for key, description in self.criteria.items()]


class Score(_Question, tag="score"):
    """A question that is answered with a level on an ordered scale."""

    criteria: Annotated[list[Any], _OneOrMore]

    @property
    def options(self) -> list[str]:
        """The text of each level."""
        return [render(level) for level in self.criteria]


Question = YesNo | Choice | Score


class _Envelope(msgspec.Struct, forbid_unknown_fields=True):
    state: Any
    questions: Annotated[dict[str, Any], msgspec.Meta(min_length=1)]
    model: str | msgspec.UnsetType = msgspec.UNSET
    use_case: str | None = None
    ja_dates: bool | None = None
    media: Any = None


@dataclass(frozen=True)
class Request:
    """A checked request, with its document rendered as text."""

    document: str
    questions: dict[str, Question]
    model: str | None
    use_case: str | None


def _checked(value: Any, schema: Any, subject: str, form: str) -> Any:
    try:
        return msgspec.convert(value, schema)
    except msgspec.ValidationError as error:
        raise CoremillError(f"{subject} is not valid: {error}. {form}") from None


def _as_json(value: Any) -> Any:
    """Round-trip a value through JSON, so that tuples and number keys become what they would be in a file."""
    try:
        text = json.dumps(value, ensure_ascii=False)
        if len(text) > MAX_CHARACTERS:
            raise ContextFullError(
                f"The request has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}."
            )
        text.encode()
    except UnicodeError:
        raise CoremillError("The request holds half of a surrogate pair. Save its text as UTF-8.") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise CoremillError(f"The request must hold only JSON values: {error}.") from None
    return parse_json(text, "The request")


def read_request(value: Any) -> Request:
    """Check a request's shape, and return it as a `Request`."""
    form = "A request is an object with state and questions, and may have model, use_case and ja_dates."
    envelope: _Envelope = _checked(_as_json(value), _Envelope, "The request", form)
    if envelope.ja_dates:
        raise UnsupportedError(
            "The request sets ja_dates, and coremill does not rewrite Japanese dates. Write them as "
            "August 8, 2026 in the state, and leave ja_dates out."
        )
    if envelope.media is not None:
        raise UnsupportedError(
            "The request has media, and photo, voice and video are not supported. Give text."
        )
    form = (
        "A question has a type, instructions and criteria: for noul, descriptions of true and false; "
        f"for choice, an object of 1 to {MOST_OPTIONS} options; for score, a list of as many levels. "
        "It may have ask_if: an object from another question's name to a condition."
    )
    questions = {
        name: _checked(question, Question, f"Question {name!r}", form)
        for name, question in envelope.questions.items()
    }
    use_case = envelope.use_case and envelope.use_case.strip()
    model = None if envelope.model is msgspec.UNSET else envelope.model
    return Request(render(envelope.state), questions, model, use_case)
