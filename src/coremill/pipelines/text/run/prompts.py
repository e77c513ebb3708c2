"""Turn a text, messages or token ids into the decoder's input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Protocol

from coremill.errors import CoremillError
from coremill.pipelines.text.run.conversation import Turn, describe_tools, fit_to_template
from coremill.pipelines.text.run.dialects import BARE_CALL, Dialect
from coremill.runtime.chat_template import Message
from coremill.runtime.marks import Verbatim
from coremill.runtime.messages import Tool, opening, read_messages, text_part, tool_schemas
from coremill.runtime.runner import Runner
from coremill.runtime.step import Tokens
from coremill.utils.keywords import check_bool, json_value, option_error

PromptSource = str | Sequence[int] | Sequence[Message]
_PROBE = "What does the template do with this?"
_PROBE_TOOL = "probe_tool"


class ImageReader(Protocol):
    """What a pipeline that reads images adds to a prompt."""

    placeholder: str  # the token that stands for each of an image's vectors
    inline: str  # what stands for an image where the template writes nothing for one

    def read(self, parts: Sequence[Mapping[str, Any]]) -> Sequence[Any]:
        """Return the picture of each of the messages' image parts."""

    def expand(self, rendered: str, pictures: Sequence[Any]) -> str:
        """Give each image in a rendered prompt as many placeholders as it has vectors."""

    def place(self, tokens: Tokens, pictures: Sequence[Any]) -> Tokens:
        """Put the pictures' vectors in the places of their placeholders."""


@dataclass(frozen=True)
class EncodedPrompt:
    """A tokenized prompt, with its rendered text and its pictures."""

    ids: list[int]
    rendered: str | None = None  # None where the reply continues a text, and answers no message
    pictures: Sequence[Any] = field(default_factory=list)


def template_variables(
    tools: Sequence[Tool] | None, template_vars: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Check `tools` and `template_vars`, and merge them into the chat template's variables."""
    variables = {} if template_vars is None else template_vars
    if not isinstance(variables, Mapping) or {"messages", "tools"} & variables.keys():
        raise option_error("template_vars", "a dict without messages or tools", variables)
    given = {"tools": tools} if tools is not None and tool_schemas(tools) else {}
    return {**json_value("template_vars", variables), **given}


class Prompter:
    """Turns messages into token ids, through the chat template."""

    def __init__(self, runner: Runner, images: ImageReader | None) -> None:
        self._runner = runner
        self._images = images
        self._template = runner.manifest.text.chat_template or ""
        self.dialect = Dialect.of(runner.manifest.text)

    @property
    def _pictures(self) -> ImageReader:
        if self._images is None:
            raise self._runner.manifest.cannot("read images")
        return self._images

    def _shows(self, content: Any, expected: str) -> bool:
        try:
            text = self._runner.tokenizer.render([{"role": "user", "content": content}])
        except CoremillError:
            return False
        return expected in text and str(content) not in text.replace(expected, "")

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether the template reads content only as a list of parts."""
        return not self._shows(_PROBE, _PROBE) and self._shows([{"type": "text", "text": _PROBE}], _PROBE)

    @cached_property
    def _places_images(self) -> bool:
        return self._shows([{"type": "image"}], self._pictures.placeholder)

    def _content(self, parts: list[dict[str, Any]]) -> Any:
        if all(part["type"] == "text" for part in parts):
            if self._needs_parts:
                return parts or [text_part("")]
            return "".join(part["text"] for part in parts)
        if self._places_images:
            return [part if part["type"] == "text" else {"type": "image"} for part in parts]
        guard, image = self._runner.tokenizer.guard, self._pictures.inline
        return Verbatim("".join(guard(part["text"]) if part["type"] == "text" else image for part in parts))

    def _render(self, turns: list[Turn], variables: Mapping[str, Any]) -> str:
        messages = [turn | {"content": self._content(turn["content"])} for turn in turns]
        return self._runner.tokenizer.render(messages, variables, self.dialect.marks)

    def shows_tools(self, variables: Mapping[str, Any]) -> bool:
        """Whether the chat template tells the model about its tools."""
        function = {
            "name": _PROBE_TOOL,
            "description": "",
            "parameters": {"type": "object", "properties": {}},
        }
        tools = [{"type": "function", "function": function}]
        turn = {"role": "user", "content": [text_part(_PROBE)]}
        return _PROBE_TOOL in self._render([turn], {**variables, "tools": tools})

    def _of_messages(self, given: Sequence[Message], variables: Mapping[str, Any]) -> EncodedPrompt:
        tokenizer, turns = self._runner.tokenizer, read_messages(given)
        for turn in turns:
            if turn["role"] == "developer" and "developer" not in self._template:
                turn["role"] = "system"
        if "tools" in variables and not self.shows_tools(variables):
            turns = describe_tools(turns, variables["tools"])
        turns = fit_to_template(
            turns, self.dialect.calls or BARE_CALL, partial(self._render, variables=variables)
        )
        images = [part for turn in turns for part in turn["content"] if part["type"] == "image"]
        text = self._render(turns, variables)
        pictures = self._pictures.read(images) if images else []
        expanded = self._pictures.expand(text, pictures) if images else text
        return EncodedPrompt(tokenizer.encode_rendered(expanded), text, pictures)

    def read(
        self,
        source: PromptSource,
        raw: bool = False,
        system: str | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> EncodedPrompt:
        """Tokenize a user's message, a list of messages, or a text to continue (`raw`). Token ids pass through."""
        tokenizer, raw = self._runner.tokenizer, check_bool("raw", raw)
        if isinstance(source, Mapping) or not hasattr(source, "__iter__"):
            raise option_error("prompt", "text, a list of messages or a list of ids", source)
        items: list[Any] = [{"role": "user", "content": source}] if isinstance(source, str) else list(source)
        if not raw and any(isinstance(item, Mapping) for item in items):
            return self._of_messages([*opening(system), *items], variables or {})
        if system is not None or variables:
            part = "A system message is" if system is not None else "Tools and template variables are"
            raise CoremillError(f"{part} part of the chat template, which a raw prompt does not use.")
        if not isinstance(source, str):
            return EncodedPrompt(Tokens.of(items).ids.tolist())
        tokenizer.refuse_huge(source)
        return EncodedPrompt(tokenizer.encode_raw(source))

    def tokens(self, prompt: EncodedPrompt) -> Tokens:
        """Return the decoder's input for a prompt, with its pictures' embeddings in place."""
        tokens = Tokens.of(prompt.ids)
        return self._pictures.place(tokens, prompt.pictures) if prompt.pictures else tokens
