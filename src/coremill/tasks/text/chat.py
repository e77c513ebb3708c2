"""A conversation that keeps its history and its cache between turns."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from coremill.errors import ContextFullError, warn
from coremill.runtime.chat_template import Message
from coremill.runtime.prefix_cache import PrefixCache
from coremill.tasks.text.generation import Generation, TextStream
from coremill.tasks.text.keywords import wrong
from coremill.tasks.text.messages import opening
from coremill.tasks.text.prompts import EncodedPrompt
from coremill.tasks.text.responder import Responder
from coremill.tasks.text.settings import ReplySettings

Said = str | Message | Sequence[Mapping[str, Any]]


def _as_messages(said: Said) -> list[Any]:
    """Text or a list of parts is the user's. Messages, such as tools' results, stay as they are."""
    items = said if isinstance(said, list | tuple) else [said]
    if items and all(isinstance(item, Mapping) and "role" in item for item in items):
        return list(items)
    return [{"role": "user", "content": said}]


def _without_oldest_turn(messages: list[Message]) -> list[Message] | None:
    """A turn runs from a user's message up to the next. None if only one is left."""
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if len(users) < 2:
        return None
    kept = [message for message in messages[: users[1]] if message["role"] in ("system", "developer")]
    return kept + messages[users[1] :]


class Chat:
    """Made by `Bundle.chat`, for one thread at a time. `messages` is the history, and `last` the latest reply."""

    def __init__(
        self, responder: Responder, system: str | None, when_full: str, options: Mapping[str, Any]
    ) -> None:
        if when_full not in ("drop", "refuse"):
            raise wrong("when_full", '"drop" or "refuse"', when_full)
        self._responder, self._system, self._drops, self._options = (
            responder,
            system,
            when_full == "drop",
            options,
        )
        self._settings = ReplySettings.of(options, responder.runner.manifest.text)
        self._random = np.random.default_rng(self._settings.sampling.seed)
        self._cache = PrefixCache(responder.runner, 1)
        self._reply: TextStream | None = None
        self.messages = opening(system)
        self.last: Generation | None = None
        responder.prompter.read("Hello")  # refuses a model with no template

    def _cancel(self) -> None:
        if self._reply:
            self._reply.cancel()

    def reset(self) -> None:
        self._cancel()
        self.messages = opening(self._system)

    def _fitted(
        self, messages: list[Message], settings: ReplySettings
    ) -> tuple[list[Message], EncodedPrompt]:
        context, dropped = self._responder.context, 0
        reserve = min(settings.max_tokens or context, context // 4)  # for the reply
        while True:
            try:
                prompt = self._responder.prompter.read(messages, variables=settings.variables)
            except ContextFullError:
                if not (self._drops and (fewer := _without_oldest_turn(messages))):
                    raise
            else:
                is_tight = len(prompt.ids) + reserve > context
                if not (self._drops and is_tight and (fewer := _without_oldest_turn(messages))):
                    break
            messages, dropped = fewer, dropped + 1
        if len(prompt.ids) > context:
            raise ContextFullError(
                f"The context is full: with this message the conversation has {len(prompt.ids)} tokens, "
                f"and the bundle holds {context}."
            )
        if dropped:
            turns = "turn is" if dropped == 1 else f"{dropped} turns are"
            warn(f"The context of {context} tokens is full, so the oldest {turns} dropped.")
        return messages, prompt

    def stream(self, text: Said, **options: Any) -> TextStream:
        """Yields the answer. `options` replace the chat's for this turn. A cancelled turn leaves no history."""
        self._cancel()
        defaults = self._responder.runner.manifest.text
        settings = ReplySettings.of({**self._options, **options}, defaults) if options else self._settings
        messages, prompt = self._fitted([*self.messages, *_as_messages(text)], settings)
        this = weakref.ref(self)  # a cycle would keep the cache alive after the chat

        def record(reply: Generation) -> None:
            if (chat := this()) and reply.stop_reason != "cancelled":
                chat.messages, chat.last = [*messages, reply.message], reply

        random = None if "seed" in options else self._random
        self._reply = self._responder.start(prompt, settings, self._cache, random=random, on_end=record)
        return self._reply

    def send(self, text: Said, **options: Any) -> Generation:
        """The whole answer."""
        return self.stream(text, **options).result()
