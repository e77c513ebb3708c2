"""Compare a prompt's token ids with transformers'. The stages cannot, as they give both sides our ids."""

from typing import Any

import transformers

from coremill.checks.report.results import PromptCheck
from coremill.checks.verification.reference.model import Reference, quiet
from coremill.errors import CoremillError
from coremill.runtime.runner import Runner
from coremill.runtime.step import common_prefix
from coremill.utils.files import PathLike, read_text
from coremill.utils.hub import locate

_TEXT = "In 1874, the keeper's café (灯台) had  112 steps.\nWhy?"
_MESSAGES = [{"role": "user", "content": _TEXT}]
_SHOWN_TOKENS = 4


def load_source_tokenizer(kind: Any, reference: Reference, tuned: PathLike | None) -> Any:
    """Load the source's tokenizer with the class `kind`. An adapter's own tokenizer and template win."""
    adapter = locate(tuned, None, ["*token*.json", "chat_template.*"]).folder if tuned else None
    tokenizer = kind.from_pretrained(reference.folder, trust_remote_code=False)
    if adapter and (adapter / "tokenizer.json").exists():
        template, tokenizer = tokenizer.chat_template, kind.from_pretrained(adapter, trust_remote_code=False)
        tokenizer.chat_template = tokenizer.chat_template or template
    elif adapter and (adapter / "chat_template.jinja").exists():
        tokenizer.chat_template = read_text(adapter / "chat_template.jinja")
    return tokenizer


def _our_ids(runner: Runner) -> tuple[list[int], bool]:
    """Return our ids for the test prompt, and whether it is a chat. Some templates take only their own task."""
    try:
        return runner.tokenizer.encode_chat(_MESSAGES), True
    except CoremillError:
        return runner.tokenizer.encode(_TEXT), False


def _compare(runner: Runner, tokenizer: Any) -> PromptCheck:
    ours, is_chat = _our_ids(runner)
    if is_chat and tokenizer.chat_template:
        text = tokenizer.apply_chat_template(_MESSAGES, add_generation_prompt=True, tokenize=False)
    else:
        ours = runner.tokenizer.encode(_TEXT)
        is_chat = False
        text = _TEXT
    theirs = tokenizer.encode(text, add_special_tokens=False)
    if is_chat and ours[:1] == [runner.manifest.text.start_id] != theirs[:1]:
        ours = ours[1:]  # where the tokenizer wants a start token, we add the one that a template leaves out
    kind = "a chat prompt" if is_chat else "a plain text"
    if ours == theirs:
        return PromptCheck(True, f"The {len(ours)} ids of {kind} are those that transformers makes.")
    first = common_prefix(ours, theirs)
    ours, theirs = (ids[first : first + _SHOWN_TOKENS] for ids in (ours, theirs))
    return PromptCheck(
        False,
        f"The ids of {kind} depart at position {first}: the bundle has {ours} "
        f"({runner.tokenizer.decode(ours, keep_special=True)!r}), and transformers {theirs} "
        f"({tokenizer.decode(theirs)!r}). The tokenizer or the chat template is not the source's.",
    )


def check_prompt(runner: Runner, reference: Reference, adapter: PathLike | None) -> PromptCheck | None:
    """Compare a prompt's token ids. Returns None if a side has no tokenizer, or the bundle borrows the source's."""
    if runner.manifest.text.tokenizer is None or runner.folder == reference.folder.resolve():
        return None
    if not any((reference.folder / name).exists() for name in ("tokenizer.json", "vocab.json")):
        return None
    try:
        with quiet():
            check = _compare(runner, load_source_tokenizer(transformers.AutoTokenizer, reference, adapter))
            if check.passed or not (reference.folder / "tokenizer.json").exists():
                return check
            # Some of its classes rebuild a tokenizer in their own way, and this one takes the file as it is.
            as_stored = load_source_tokenizer(transformers.PreTrainedTokenizerFast, reference, adapter)
            plain = _compare(runner, as_stored)
    except CoremillError:
        raise
    except Exception as error:  # transformers raises many kinds
        return PromptCheck(None, f"A prompt's ids were not compared, as transformers made none: {error}")
    if plain.passed:
        message = f"{plain.message[:-1]} from tokenizer.json. AutoTokenizer's class makes others."
        return PromptCheck(True, message)
    return check
