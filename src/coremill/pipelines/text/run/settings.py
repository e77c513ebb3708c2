"""The keywords that shape a reply, checked before any work is done."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypedDict

import msgspec

from coremill.bundle import Bundle
from coremill.errors import OptionError
from coremill.formats.manifest import TextSettings
from coremill.pipelines.text.run.dialects import Schemas
from coremill.pipelines.text.run.logprobs import MOST_ALTERNATIVES
from coremill.pipelines.text.run.prompts import template_variables
from coremill.runtime.messages import Tool, tool_schemas
from coremill.runtime.sampling import Sampling
from coremill.utils.keywords import check_bool, check_int, id_set, json_value, option_error

MOST_STOPS = 64


class ReplyOptions(TypedDict, total=False):
    """The keywords that shape a reply. None leaves one at its default, which for sampling is greedy."""

    max_tokens: int | None
    end_ids: Collection[int] | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    model_defaults: bool
    stop: str | Sequence[str] | None
    logprobs: int | None
    json_schema: Mapping[str, Any] | None
    tools: Sequence[Tool] | None
    tool_choice: str | Mapping[str, Any] | None
    template_vars: Mapping[str, Any] | None
    speculate: bool | None
    draft: Bundle | None


def _sampling(options: Mapping[str, Any], text: TextSettings) -> Sampling:
    values = {field.name: options.get(field.name) for field in fields(Sampling)}
    given = {name: value for name, value in values.items() if value is not None}
    if not check_bool("model_defaults", options.get("model_defaults")):
        return Sampling(**given).warn_of_idle()
    # In a model's own config, 0 turns a step off.
    defaults = {name: v for name, v in msgspec.structs.asdict(text.sampling).items() if v and v > 0}
    return Sampling(**defaults | given)


def _stops(stop: Any) -> tuple[str, ...]:
    stops = [stop] if isinstance(stop, str) else [] if stop is None else stop
    if not (isinstance(stops, Collection) and all(isinstance(each, str) and each for each in stops)):
        raise option_error("stop", "a text or a list of texts, none of them empty", stop)
    if len(stops) > MOST_STOPS:
        raise OptionError(f"`stop` has {len(stops)} texts, and the limit is {MOST_STOPS}.", "stop")
    return tuple(stops)


def _callable_tools(tools: Any, choice: Any) -> tuple[Schemas, bool]:
    """Return the tools that may be called, and whether one must be."""
    schemas = {} if tools is None else tool_schemas(tools)
    if choice in (None, "auto", "none"):
        return {} if choice == "none" else schemas, False
    if choice == "required" and schemas:
        return schemas, True
    function = choice.get("function") if isinstance(choice, Mapping) else None
    if isinstance(function, Mapping) and isinstance(name := function.get("name"), str) and name in schemas:
        return {name: schemas[name]}, True
    raise option_error("tool_choice", '"auto" or "none", or with tools "required" or one of them', choice)


@dataclass(frozen=True)
class Speculation:
    """Whether a reply's steps check proposed tokens, and the model that drafts them. None is the bundle's choice."""

    speculate: bool | None = None
    draft: Bundle | None = None

    def __post_init__(self) -> None:
        if self.speculate is not None:
            object.__setattr__(self, "speculate", check_bool("speculate", self.speculate))
        if not isinstance(self.draft, Bundle | None):
            raise option_error("draft", "a bundle that `load()` returned", self.draft)
        if self.draft and self.speculate is False:
            raise OptionError(
                "`draft` proposes tokens, which `speculate=False` turns off. Give one.", "draft"
            )


@dataclass(frozen=True)
class ReplySettings:
    """A reply's options, checked and with defaults filled in."""

    sampling: Sampling
    max_tokens: int | None
    end_ids: frozenset[int]
    stop: tuple[str, ...]
    logprobs: int | None
    json_schema: Mapping[str, Any] | None
    tools: Schemas
    must_call: bool
    variables: Mapping[str, Any]
    speculation: Speculation

    @staticmethod
    def of(options: Mapping[str, Any], text: TextSettings) -> "ReplySettings":
        """Check the keywords of `ReplyOptions`. `text` has the model's defaults."""
        for name in options.keys() - ReplyOptions.__annotations__.keys():
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        schema, end_ids = options.get("json_schema"), options.get("end_ids")
        if not isinstance(schema, Mapping | None):
            raise option_error("json_schema", "a JSON schema, as a dict", schema)
        tools, must_call = _callable_tools(options.get("tools"), options.get("tool_choice"))
        return ReplySettings(
            _sampling(options, text),
            check_int("max_tokens", options.get("max_tokens"), 1),
            id_set("end_ids", text.end_ids if end_ids is None else end_ids),
            _stops(options.get("stop")),
            check_int("logprobs", options.get("logprobs"), 0, MOST_ALTERNATIVES),
            json_value("json_schema", schema),
            tools,
            must_call,
            template_variables(options["tools"] if tools else None, options.get("template_vars")),
            Speculation(options.get("speculate"), options.get("draft")),
        )
