"""A conversation that keeps its history and its KV cache between turns."""

import json
import weakref
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import takewhile
from typing import Any, Literal

import numpy as np

from coremill.errors import ContextFullError, CoremillError, warn
from coremill.pipelines.text.run.chat_file import ChatFile, SavedCache, read_chat, write_chat
from coremill.pipelines.text.run.generation import Generation, TextStream
from coremill.pipelines.text.run.prompts import EncodedPrompt
from coremill.pipelines.text.run.responder import Responder
from coremill.pipelines.text.run.settings import ReplySettings
from coremill.runtime.chat_template import Message
from coremill.runtime.messages import opening, read_messages
from coremill.runtime.prefix_cache import PrefixCache, ReusableSession
from coremill.runtime.saved_cache import content_hash, export_state, restore_state
from coremill.runtime.step import Tokens, common_prefix
from coremill.utils.files import PathLike
from coremill.utils.keywords import option_error

Said = str | Message | Sequence[Mapping[str, Any]]
Resumption = Literal["whole", "no_cache", "other_bundle", "damaged"]

_LOSSES = {"other_bundle": "was saved with another bundle", "damaged": "is damaged"}


def _as_messages(said: Said) -> list[Any]:
    """Return a turn as messages. Text or a list of parts is the user's; messages, such as tool results, are kept."""
    items = said if isinstance(said, list | tuple) else [said]
    if items and all(isinstance(item, Mapping) and "role" in item for item in items):
        return list(items)
    return [{"role": "user", "content": said}]


def _is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def _turn_starts(messages: list[Message]) -> list[int]:
    """Return the index at which each turn starts. A turn runs from a user's message up to the next."""
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    return [0, *users[1:]]


def _from(start: int, messages: list[Message]) -> list[Message]:
    """Return the messages from `start` on, after all earlier system messages."""
    return [*filter(_is_system, messages[:start]), *messages[start:]]


class Chat:
    """A conversation that keeps its history and its KV cache. Create it with `TextModel.chat`. Not thread-safe.

    Attributes:
        messages: The history, in OpenAI's shape.
        last: The latest finished reply, or None.
        resumption: For a chat from `TextModel.resume_chat`, "whole" if its cache came back. Otherwise it is
            "no_cache", "other_bundle" or "damaged", and the next turn reads the history again.
    """

    def __init__(
        self, responder: Responder, system: str | None, when_full: str, options: Mapping[str, Any]
    ) -> None:
        if when_full not in ("drop", "refuse"):
            raise option_error("when_full", '"drop" or "refuse"', when_full)
        self._responder = responder
        self._opening = opening(system)
        self._drops = when_full == "drop"
        self._options = options
        self._settings = ReplySettings.of(options, responder.runner.manifest.text)
        self._latest = self._settings  # those of the prompt in the cache, whose tools are part of it
        self._random = np.random.default_rng(self._settings.sampling.seed)
        self._cache = PrefixCache(responder.runner, 1)
        self._reply: TextStream | None = None
        self._kept_turns = 1
        self._dropped_turns = 0
        self.messages = opening(system)
        self.resumption: Resumption | None = None
        self.last: Generation | None = None
        responder.prompter.read("Hello")  # refuses a model with no template

    def _cancel(self) -> None:
        if self._reply:
            self._reply.cancel()

    def reset(self) -> None:
        """Cancel any running reply, and forget everything but the system message."""
        self._cancel()
        self.messages = [dict(message) for message in self._opening]
        self._latest = self._settings

    def _fit(self, messages: list[Message], settings: ReplySettings) -> tuple[EncodedPrompt, int]:
        """Return the prompt of the most recent turns that leave room for a reply, and their number.

        The search starts at the number of turns that fitted last time, so its cost does not grow with the history.
        """
        context = self._responder.context
        longest = context - min(settings.max_tokens or context, context // 4)
        starts = _turn_starts(messages) if self._drops else [0]

        @cache
        def prompt_of(count: int) -> EncodedPrompt:
            return self._responder.prompter.read(
                _from(starts[-count], messages), variables=settings.variables
            )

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
        return prompt, count if self._drops else len(_turn_starts(messages))

    def _note_kept(self, count: int, messages: list[Message]) -> None:
        """Note how many turns a prompt holds, and warn if more are left out than before."""
        context, dropped = self._responder.context, len(_turn_starts(messages)) - count
        if dropped > self._dropped_turns:
            turns = "turn is" if dropped == 1 else f"{dropped} turns are"
            warn(f"The context of {context} tokens is full, so the oldest {turns} dropped from the prompt.")
        self._kept_turns = count
        self._dropped_turns = dropped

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
        prompt, count = self._fit(messages, settings)
        self._note_kept(count, messages)
        this = weakref.ref(self)  # a cycle would keep the cache alive after the chat

        def record(reply: Generation) -> None:
            if (chat := this()) and reply.stop_reason != "cancelled":
                chat.messages = [*messages, reply.message]
                chat.last = reply
                chat._latest = settings

        random = None if "seed" in options else self._random
        self._reply = self._responder.start(prompt, settings, self._cache, random=random, on_end=record)
        return self._reply

    def send(self, text: Said, **options: Any) -> Generation:
        """Send a message, and return the whole reply. The arguments are those of `stream`."""
        return self.stream(text, **options).result()

    def _with_sequel(self, text: str) -> list[Message]:
        """Return the history and a stand-in for what comes next: the results that it waits for, or a user's text."""
        calls = (self.messages[-1].get("tool_calls") if self.messages else None) or []
        results = [{"role": "tool", "tool_call_id": call.get("id"), "content": text} for call in calls]
        return [*self.messages, *(results or [{"role": "user", "content": text}])]

    def _recent(self, turns: int, sequel: str) -> EncodedPrompt:
        messages = self._with_sequel(sequel)
        start = _turn_starts(messages)[-turns:][0]
        return self._responder.prompter.read(_from(start, messages), variables=self._latest.variables)

    def prewarm(self) -> None:
        """Read the history now, so that the next turn feeds only its own message."""
        prompt, turns = self._fit(self._with_sequel("a"), self._latest)
        # The last shared token may yet merge with the start of another text.
        length = common_prefix(prompt.ids, self._recent(turns, "1").ids) - 1
        tokens = self._responder.prompter.tokens(prompt)
        session = self._session_for(tokens)
        if len(session.ids) < length:
            session.start(tokens.cut(0, length))
        session.release()

    def _session_for(self, tokens: Tokens) -> ReusableSession:
        """Take the chat's session, with only as much as `tokens` can use."""
        session = self._cache.take(tokens)
        assert isinstance(session, ReusableSession)
        session.keep_prefix(tokens)
        return session

    @cached_property
    def _bundle(self) -> str:
        return content_hash(self._responder.runner)

    def _export(self, saved: ChatFile) -> None:
        """Add the part of the cache that the next turn can use. So no snapshot is needed, and nothing stale is kept."""
        prompt, turns = self._fit(self._with_sequel("a"), self._latest)
        session = self._session_for(self._responder.prompter.tokens(prompt))
        if session.ids:
            arrays = export_state(self._responder.runner.manifest, session.state, len(session.ids))
            saved.turns, saved.cache = turns, SavedCache(self._bundle, session.ids, session.fork, arrays)
        session.release()

    def save(self, path: PathLike) -> None:
        """Save the history and the KV cache in one file, which `TextModel.resume_chat` and Swift read.

        An earlier file stays until the new one is whole. The options are not saved. A chat that has only system
        messages reads them first, so that many chats can resume from one file.
        """
        saved = ChatFile(self.messages)
        if self.messages and all(map(_is_system, read_messages(self.messages))):
            self.prewarm()
        with suppress(CoremillError):  # a history that can go no further is still saved
            self._export(saved)
        if (seed := self._settings.sampling.seed) is not None:
            saved.sampler = json.dumps([seed, self._random.bit_generator.state])
        write_chat(path, saved)

    def _restore(self, cache: SavedCache) -> bool:
        """Put a cache of this bundle in place, and return whether it fits."""
        runner, length = self._responder.runner, len(cache.ids)
        if not (0 < length <= self._responder.context and max(cache.ids) < runner.manifest.vocabulary):
            return False
        state = restore_state(runner, cache.arrays, length)
        if state is None:
            return False
        # Pictures share their placeholders' ids, so the session must be told which ones its cache holds.
        prompt = Tokens.of(cache.ids)
        if any(isinstance(message.get("content"), list) for message in self.messages):
            prompt = self._responder.prompter.tokens(self._recent(self._kept_turns, "a"))
        session = ReusableSession(runner, self._cache)
        session.resume(cache.ids, cache.fork, state, prompt)
        session.release()
        return True

    def _resume(self, path: PathLike) -> None:
        saved = read_chat(path, self._bundle)
        if saved.messages:
            read_messages(saved.messages)
        self.messages, self._kept_turns = saved.messages, saved.turns
        self._opening = [dict(message) for message in takewhile(_is_system, saved.messages)]
        with suppress(ValueError, TypeError, KeyError):
            seed, state = json.loads(saved.sampler or "")
            if seed == self._settings.sampling.seed:
                self._random.bit_generator.state = state
        if saved.is_damaged:
            self.resumption = "damaged"
        elif saved.cache is None:
            self.resumption = "no_cache"
        elif saved.cache.bundle != self._bundle:
            self.resumption = "other_bundle"
        else:
            self.resumption = "whole" if self._restore(saved.cache) else "damaged"
        if cause := _LOSSES.get(self.resumption):
            warn(f"{path} {cause}. Its history is kept, and is read again.")
