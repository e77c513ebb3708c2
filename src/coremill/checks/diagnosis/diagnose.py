"""Find the first call in which another host departs from ours, and name the cause."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from coremill.checks.diagnosis.choice import TokenChoice
from coremill.checks.diagnosis.encoders import OurCall, check_encoders
from coremill.checks.diagnosis.fault import Cause, Fault
from coremill.checks.diagnosis.prompts import prompt_tokens
from coremill.checks.diagnosis.recording import Recording
from coremill.checks.diagnosis.replay import Replay
from coremill.checks.diagnosis.sequence import HostSequence
from coremill.checks.diagnosis.steps import StepReader
from coremill.errors import CoremillError
from coremill.runtime.runner import Hooks, Runner
from coremill.runtime.session import Session
from coremill.runtime.step import Tokens
from coremill.runtime.tokenizer import Tokenizer
from coremill.utils import progress


@dataclass(frozen=True)
class Diagnosis:
    """The result of `diagnose`. `call` is an index into the recording's calls."""

    passed: bool
    engine: str
    message: str
    cause: Cause | None = None
    call: int | None = None
    package: str | None = None
    function: str | None = None
    port: str | None = None


def _prompt(recording: Recording, runner: Runner, tokenizer: Tokenizer | None) -> Tokens:
    """Return the recording's prompt. Its text wins over its ids, as only that can show a fault in the tokenizer."""
    prompt = recording.index.prompt
    ids = recording.index.prompt_ids
    manifest = runner.manifest
    tokens = None
    if prompt and tokenizer:
        tokens = prompt_tokens(runner, prompt, recording.array)
        ids = tokens.ids.tolist()
    if not ids:
        raise CoremillError(
            f"{recording.path} does not say what the prompt was. Add the key 'prompt' or 'prompt_ids'."
        )
    if len(ids) > manifest.context or not all(0 <= id < manifest.vocabulary for id in ids):
        raise CoremillError(
            f"The prompt in {recording.path} does not fit this bundle, which takes {manifest.context} tokens "
            f"with ids below {manifest.vocabulary}. Check that the two belong together."
        )
    return tokens or Tokens.of(ids)


def _follow(recording: Recording, runner: Runner) -> str:
    """Replay a recording. Raise the first `Fault`, or return a sentence on what was checked."""
    manifest, index = runner.manifest, recording.index
    tokenizer = runner.tokenizer if manifest.text.tokenizer else None
    allowed = tokenizer.has_token if tokenizer else np.ones(manifest.vocabulary, bool)
    reader = StepReader(recording, manifest)
    ours = list[OurCall]()
    watched = runner.with_hooks(Hooks(on_call=lambda call, inputs, _: ours.append((call, inputs))))
    sequence = HostSequence(runner, _prompt(recording, watched, tokenizer))
    replay = Replay(runner)
    encoding = reader.encoder_calls()
    check_encoders(runner, encoding, ours)
    choice, outputs = None, 0
    for host in reader.steps(len(encoding)):
        progress.report("Replaying", host.calls[0].number, len(index.calls))
        ids = sequence.ids_of(host)
        if choice and ids[0] != sequence.ids[-1] and ids[0] not in sequence.ids[sequence.filled - 1 :][:1]:
            if fault := choice.misread(ids[0]):
                raise fault
            if choice.accepts(ids[0]):  # a near tie, which the host settled the other way
                sequence.ids[-1] = ids[0]
        step = sequence.place(host, ids)
        logits, choice = replay.follow(host, step), None
        outputs += sum(len(call.outputs) for call in (*host.calls, *host.head))
        sequence.early_choice = None if logits is None else int(np.where(allowed, logits, -np.inf).argmax())
        if logits is not None and sequence.filled == len(sequence.ids):
            choice = TokenChoice(host, step.valid, logits, allowed, replay)
            number = sequence.filled - sequence.prompt_length
            for name in index.logits[number : number + 1]:
                choice.check_joined(recording.array(name))
            for token in index.tokens[number : number + 1]:
                choice.check_token(token)
            sequence.ids.append(index.tokens[number] if number < len(index.tokens) else choice.best)
    sequence.finish(len(index.calls) - 1)
    caveat = "" if outputs else " No outputs were recorded, so a fault in the state may be hidden."
    tokens = sequence.prompt_length
    return f"All {len(index.calls)} calls agree with ours, over a prompt of {tokens} tokens.{caveat}"


def diagnose(runner: Runner, folder: Path) -> Diagnosis:
    """Replay the recording in `folder`, and report the first call in which its host departs from ours."""
    Session(runner)  # refuses a bundle that generates nothing
    runner.manifest.require_logits("`diagnose()`")
    recording, engine = Recording(folder), runner.engine.name
    try:
        return Diagnosis(True, engine, _follow(recording, runner))
    except Fault as fault:
        call = recording.index.calls[fault.call]
        return Diagnosis(
            False, engine, fault.message, fault.cause, fault.call, call.package, call.function, fault.port
        )
    finally:
        progress.report("Replaying", 1, 1)
