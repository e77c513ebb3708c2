"""Generate text: `TextModel`, and the parts of a reply."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Unpack

from coremill import Chat, Logprob
from coremill.bundle import Bundle, DecoderBundle
from coremill.pipelines.text.run.generation import Generation, TextStream
from coremill.pipelines.text.run.logprobs import MOST_ALTERNATIVES, score_ids
from coremill.pipelines.text.run.prompts import ImageReader, PromptSource, template_variables
from coremill.pipelines.text.run.responder import Responder
from coremill.pipelines.text.run.settings import ReplyOptions, ReplySettings, Speculation
from coremill.runtime.messages import Tool
from coremill.runtime.session import Session
from coremill.runtime.step import Embeds, Tokens
from coremill.utils.files import PathLike
from coremill.utils.keywords import check_int


class TextModel(DecoderBundle):
    """A bundle that generates text."""

    @cached_property
    def _responder(self) -> Responder:
        return Responder(self._runner, self._image_reader())

    def _image_reader(self) -> ImageReader | None:
        return None

    def stream(
        self,
        prompt: PromptSource,
        *,
        raw: bool = False,
        system: str | None = None,
        embeds: Embeds | None = None,
        **options: Unpack[ReplyOptions],
    ) -> TextStream:
        """Start a reply, and return a stream of its text.

        Args:
            prompt: A user's message, a list of messages, a text to continue (with `raw`), or token ids.
            raw: Whether to skip the chat template.
            system: A system message to put first.
            embeds: Input embeddings to use in place of tokens, by the index at which they start.
            options: Sampling, limits, tools and a schema. docs/reference/text.md explains each.

        Raises:
            OptionError: An option has the wrong type or value.
            ContextFullError: The prompt does not fit the context.
        """
        settings = ReplySettings.of(options, self._runner.manifest.text)
        encoded = self._responder.prompter.read(prompt, raw, system, settings.variables)
        return self._responder.start(encoded, settings, self._cache, embeds=embeds)

    def generate(
        self,
        prompt: PromptSource,
        *,
        raw: bool = False,
        system: str | None = None,
        embeds: Embeds | None = None,
        **options: Unpack[ReplyOptions],
    ) -> Generation:
        """Return the whole reply. The arguments are those of `stream`."""
        return self.stream(prompt, raw=raw, system=system, embeds=embeds, **options).result()

    def chat(
        self, *, system: str | None = None, when_full: str = "drop", **options: Unpack[ReplyOptions]
    ) -> Chat:
        """Start a conversation that keeps its history and its KV cache.

        Args:
            system: A system message.
            when_full: "drop" leaves the oldest turns out of a prompt that is too long, and "refuse" raises.
            options: Those of `stream`, for every turn.
        """
        return Chat(self._responder, system, when_full, options)

    def resume_chat(
        self, path: PathLike, *, when_full: str = "drop", **options: Unpack[ReplyOptions]
    ) -> Chat:
        """Resume a chat that `Chat.save` or Swift saved. `Chat.resumption` says whether its cache came back.

        Args:
            path: The saved chat, which is only read.
            when_full: As for `chat`.
            options: As for `chat`. Tools and template variables are part of the prompt, so give the same again.

        Raises:
            CoremillError: The file is missing, is of a newer version, or has no whole copy of its history.
        """
        chat = Chat(self._responder, None, when_full, options)
        chat._resume(path)
        return chat

    def set_speculation(self, draft: Bundle | None = None, speculate: bool = True) -> None:
        """Set `draft` and `speculate` for the replies that do not give their own.

        Raises:
            OptionError: This bundle can use no draft, or not that one.
        """
        speculation = Speculation(speculate is None or speculate, draft)
        self._responder.draft_model(draft)
        self._responder.speculation = speculation

    def encode(
        self,
        prompt: PromptSource,
        *,
        raw: bool = False,
        system: str | None = None,
        tools: Sequence[Tool] | None = None,
        template_vars: Mapping[str, Any] | None = None,
        prompt_name: str | None = None,
    ) -> list[int]:
        """Return the token ids that `generate` would feed. `prompt_name` is for an `Embedder`."""
        if prompt_name is not None:
            raise self._runner.manifest.cannot("embed texts")
        return self._responder.prompter.read(
            prompt, raw, system, template_variables(tools, template_vars)
        ).ids

    def logprobs(self, ids: Sequence[int], top: int = 0) -> list[Logprob]:
        """Return the log-probability of each id after the first, with the `top` best tokens at its place."""
        count = check_int("top", top, 0, MOST_ALTERNATIVES) or 0
        return list(score_ids(Session(self._runner), Tokens.of(ids).ids.tolist(), count))

    def text_prompt(self, source: Any, raw: bool, system: str | None) -> Tokens:
        """Return the decoder's input for a text or messages."""
        prompter = self._responder.prompter
        return prompter.tokens(prompter.read(source, raw, system))
