"""Start a reply: set up its sampler, constraint, parser and KV cache."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from coremill.bundle import Bundle
from coremill.errors import OptionError
from coremill.pipelines.text.run.dialects import BARE_CALL, Dialect
from coremill.pipelines.text.run.generation import Generation, TextStream
from coremill.pipelines.text.run.prompts import EncodedPrompt, ImageReader, Prompter
from coremill.pipelines.text.run.proposals import DraftModel
from coremill.pipelines.text.run.reading import ReplyReader
from coremill.pipelines.text.run.settings import ReplySettings, Speculation
from coremill.runtime.prefix_cache import PrefixCache
from coremill.runtime.runner import Runner
from coremill.runtime.sampling import Constraint, Sampler
from coremill.runtime.session import Session, check_fit
from coremill.runtime.step import Embeds

if TYPE_CHECKING:
    from coremill.pipelines.text.run.constraints import Grammars


class Responder:
    """Starts the replies of one bundle. Thread-safe."""

    def __init__(self, runner: Runner, images: ImageReader | None) -> None:
        self.runner = runner
        self._blank = Session(runner)  # refuses a bundle with no decoder
        self.prompter = Prompter(runner, images)
        self.context = self._blank.context
        self.speculation = Speculation(True)  # for the replies that do not say

    def draft_model(self, draft: Bundle | None) -> DraftModel | None:
        """Check that a bundle can propose tokens for this one."""
        if draft is None:
            return None
        if not hasattr(type(draft), "stream"):
            raise OptionError(f"The `draft` {draft.folder.name} generates no text.", "draft")
        return DraftModel(draft._runner, draft._cache, self.runner)

    @cached_property
    def _grammars(self) -> "Grammars":
        from coremill.pipelines.text.run.constraints import Grammars

        return Grammars(self.runner.tokenizer, self.runner.manifest.text.end_ids)

    def _dialect(self, prompt: EncodedPrompt, settings: ReplySettings) -> Dialect:
        """Return the thinking and tool-call formats to look for in this reply."""
        dialect = Dialect() if prompt.rendered is None else self.prompter.dialect
        if not settings.tools:
            return replace(dialect, calls=None)
        is_shown = prompt.rendered is not None and self.prompter.shows_tools(settings.variables)
        if not (settings.must_call or (is_shown and dialect.calls)):
            cause = "has no form of tool call that coremill knows" if is_shown else "leaves tools out"
            raise OptionError(
                f"This model's chat template {cause}. Use a model that was trained for tools, "
                'or force a call with `tool_choice="required"`.',
                "tools",
            )
        return replace(dialect, calls=dialect.calls or BARE_CALL)

    def _constraint(self, settings: ReplySettings, dialect: Dialect, is_thinking: bool) -> Constraint | None:
        if settings.json_schema is None and not settings.must_call:
            return None
        from coremill.pipelines.text.run.constraints import GrammarConstraint

        if not settings.end_ids:
            raise OptionError("A reply that follows a schema needs an end token. Give `end_ids`.", "end_ids")
        branches = [] if settings.must_call else [self._grammars.of_schema(settings.json_schema or {})]
        branches += [self._grammars.of_calls(dialect.calls, settings.tools)] if dialect.calls else []
        after = self.runner.tokenizer.encode(dialect.thinking.closing) if dialect.thinking else []
        has_token = self.runner.tokenizer.has_token
        return GrammarConstraint(branches, has_token, settings.end_ids, after if is_thinking else [])

    def _require_logits(self, settings: ReplySettings) -> None:
        others = {
            "logprobs": settings.logprobs is not None,
            "json_schema": settings.json_schema is not None,
            "tool_choice": settings.must_call,
        }
        for name in (*settings.sampling.needing_logits, *filter(others.get, others)):
            self.runner.manifest.require_logits(f"`{name}`")

    def start(
        self,
        prompt: EncodedPrompt,
        settings: ReplySettings,
        cache: PrefixCache,
        *,
        embeds: Embeds | None = None,
        random: np.random.Generator | None = None,
        on_end: Callable[[Generation], None] | None = None,
    ) -> TextStream:
        """Prefill the prompt, and return the reply's stream. Bad input is refused before a KV cache is taken."""
        self._require_logits(settings)
        asked = settings.speculation
        speculates = bool(asked.draft or (self.speculation if asked.speculate is None else asked).speculate)
        draft = self.draft_model(asked.draft or self.speculation.draft)
        dialect, rendered = self._dialect(prompt, settings), prompt.rendered or ""
        check_fit(len(prompt.ids), self.context)
        is_thinking = bool(dialect.thinking and dialect.thinking.is_open_after(rendered))
        constraint = self._constraint(settings, dialect, is_thinking)
        sampler = Sampler(self.runner.tokenizer.has_token, settings.sampling, prompt.ids, constraint, random)
        tokens = self.prompter.tokens(prompt).with_embeds(embeds)
        self._blank.check_ids(tokens)
        return TextStream(
            # A caller's input embeddings may overflow, and no mask hides a stale NaN.
            Session(self.runner) if embeds else cache.take(tokens),
            tokens,
            sampler,
            settings.max_tokens,
            settings.end_ids,
            continues=prompt.rendered is None,
            reader=ReplyReader(dialect, settings.tools, settings.stop, is_thinking, rendered),
            logprobs=settings.logprobs,
            on_end=on_end,
            speculate=speculates,
            draft=draft,
        )
