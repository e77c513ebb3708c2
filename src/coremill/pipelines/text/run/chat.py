"""A conversation that keeps its history and its KV cache between turns."""

import weakref
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from coremill.errors import ContextFullError, warn
from coremill.pipelines.text.run.generation import Generation, TextStream
from coremill.pipelines.text.run.prompts import EncodedPrompt
from coremill.pipelines.text.run.responder import Responder
from coremill.pipelines.text.run.settings import ReplySettings
from coremill.runtime.chat_template import Message
from coremill.runtime.messages import opening
from coremill.runtime.prefix_cache import PrefixCache
from coremill.utils.keywords import option_error

Said = str | Message | Sequence[Mapping[str, Any]]


def _as_messages(said: Said) -> list[Any]:
    """Return a turn as messages. Text or a list of parts is the user's; messages, such as tool results, are kept."""
    items = said if isinstance(said, list | tuple) else [said]
    if items and all(isinstance(item, Mapping) and "role" in item for item in items):
        return list(items)
    return [{"role": "user", "content": said}]


class Chat:
    """A conversation that keeps its history and its KV cache. Create it with `TextModel.chat`. Not thread-safe.

    Attributes:
        messages: The history, in OpenAI's shape.
        last: The latest finished reply, or None.
    """

    def __init__(
        self, responder: Responder, system: str | None, when_full: str, options: Mapping[str, Any]
    ) -> None:
        if when_full not in ("drop", "refuse"):
            raise option_error("when_full", '"drop" or "refuse"', when_full)
        self._responder = responder
        self._system = system
        self._drops = when_full == "drop"
        self._options = options
        self._settings = ReplySettings.of(options, responder.runner.manifest.text)
        self._random = np.random.default_rng(self._settings.sampling.seed)
        self._cache = PrefixCache(responder.runner, 1)
        self._reply: TextStream | None = None
        self._kept_turns = 1
        self._dropped_turns = 0
        self.messages = opening(system)
        self.last: Generation | None = None
        responder.prompter.read("Hello")  # refuses a model with no template

    def _cancel(self) -> None:
        if self._reply:
            self._reply.cancel()

    def reset(self) -> None:
        """Cancel any running reply, and forget everything but the system message."""
        self._cancel()
        self.messages = opening(self._system)

    def _fit(self, messages: list[Message], settings: ReplySettings) -> EncodedPrompt:
        """Return the prompt of the most recent turns that leave room for a reply. System messages always stay.

        A turn runs from a user's message up to the next. The search starts at the number of turns that fitted last
        time, so its cost does not grow with the history.
        """
        context = self._responder.context
        longest = context - min(settings.max_tokens or context, context // 4)
        users = [index for index, message in enumerate(messages) if message["role"] == "user"]
        starts = [0, *users[1:]] if self._drops else [0]

        @cache
        def prompt_of(count: int) -> EncodedPrompt:
            start = starts[-count]
            systems = [message for message in messages[:start] if message["role"] in ("system", "developer")]
            return self._responder.prompter.read([*systems, *messages[start:]], variables=settings.variables)

        def is_too_long(count: int) -> bool:
            try:
                return len(prompt_of(count).ids) > longest
            except ContextFullError:
                return True

        fitting = 1
        trial = min(self._kept_turns + 1, len(starts))
        while fitting < trial and not is_too_long(trial):
            fitting = trial
            trial = min(2 * trial, len(starts))
        count = fitting + bisect_left(range(fitting + 1, trial), True, key=is_too_long)
        prompt = prompt_of(count)
        if len(prompt.ids) > context:
            raise ContextFullError(
                f"The context is full: with this message the conversation has {len(prompt.ids)} tokens, "
                f"and the bundle holds {context}."
            )
        dropped = len(starts) - count
        if dropped > self._dropped_turns:
            turns = "turn is" if dropped == 1 else f"{dropped} turns are"
            warn(f"The context of {context} tokens is full, so the oldest {turns} dropped from the prompt.")
        self._kept_turns = count
        self._dropped_turns = dropped
        return prompt

    def stream(self, text: Said, **options: Any) -> TextStream:
        """Send a message, and return a stream of the reply. A cancelled turn leaves no history.

        Args:
            text: The user's text, a list of its parts, or whole messages such as tool results.
            options: Those of `TextModel.stream`. They override the chat's own for this turn.

        Raises:
            ContextFullError: The conversation does not fit, even without the turns that may be dropped.
        """
        self._cancel()
        defaults = self._responder.runner.manifest.text
        settings = ReplySettings.of({**self._options, **options}, defaults) if options else self._settings
        messages = [*self.messages, *_as_messages(text)]
        prompt = self._fit(messages, settings)
        this = weakref.ref(self)  # a cycle would keep the cache alive after the chat

        def record(reply: Generation) -> None:
            if (chat := this()) and reply.stop_reason != "cancelled":
                chat.messages = [*messages, reply.message]
                chat.last = reply

        random = None if "seed" in options else self._random
        self._reply = self._responder.start(prompt, settings, self._cache, random=random, on_end=record)
        return self._reply

    def send(self, text: Said, **options: Any) -> Generation:
        """Send a message, and return the whole reply. The arguments are those of `stream`."""
        return self.stream(text, **options).result()
