"""`coremill generate`"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from coremill.cli.console import note, say, say_json, table
from coremill.cli.options import (
    COUNT,
    PATH,
    conversation,
    engine_options,
    json_file,
    json_option,
    prompt_options,
    reply_options,
    speculation_options,
)
from coremill.cli.replies import note_speed, say_reply


@click.command()
@click.argument("bundle_path", metavar="BUNDLE")
@prompt_options
@click.option("--tools", type=PATH, callback=json_file, help="A JSON file of tools that the model may call.")
@click.option("--tool-choice", type=click.Choice(["auto", "none", "required"]), help="[default: auto]")
@reply_options
@click.option("--logprobs", type=int, metavar="N", help="With --json: each token's, and its N best rivals'.")
@click.option(
    "--end-id", "end_ids", type=int, multiple=True, help="Stop on this id, not the model's own. Repeatable."
)
@click.option(
    "--top",
    type=COUNT,
    help="Show this many of the best first tokens. The reply is then one token by default.",
)
@click.option("--expect", metavar="TOKEN", help="Exit 1 unless the first token has this text or this id.")
@speculation_options
@engine_options
@json_option
def command(
    bundle_path: str,
    prompt: str | None,
    prompt_file: Path | None,
    messages: Any,
    images: tuple[Path, ...],
    end_ids: tuple[int, ...],
    max_tokens: int | None,
    top: int | None,
    expect: str | None,
    draft: str | None,
    engine: str,
    compute_units: str | None,
    as_json: bool,
    **options: Any,
) -> int:
    """Stream a reply to one prompt.

    \b
    Example:
      coremill generate smollm2 --prompt "What is the capital of France?"
      coremill generate smollm2 --raw --prompt "Roses are" --top 5 --expect " red"
      coremill generate smollm2 --prompt "Name a city." --json-schema city.json
    """
    from coremill import load

    asked = conversation(prompt, prompt_file, messages, images, options["raw"])
    if top or expect is not None:
        max_tokens = max_tokens or 1
    bundle = load(bundle_path, engine, compute_units)
    options["draft"] = None if draft is None else load(draft, engine, compute_units)
    reply = bundle.stream(asked, max_tokens=max_tokens, end_ids=end_ids or None, **options)
    best = reply.best_candidates(top) if top else []
    if not as_json:
        say_reply(reply)
    result = reply.result()
    report, chosen = asdict(result), reply.candidate(result.tokens[0])
    if top:
        shape = [1, 1, len(reply.first_logits)]
        report |= {"logits_shape": shape, "chosen": asdict(chosen), "top": [asdict(each) for each in best]}
        if not as_json:
            say(f"\nLogits: {shape}\nChosen: {chosen.id} {chosen.text!r}")
            say(table((f"{rank}.", c.id, repr(c.text), f"{c.score:.2f}") for rank, c in enumerate(best, 1)))
    passed = expect in (None, chosen.text, str(chosen.id))
    if as_json:
        say_json(report if expect is None else {**report, "passed": passed})
    note_speed(result)
    if not passed:
        note(f"Expected {expect!r}, but the first token is {chosen.text!r}, id {chosen.id}.")
    return 0 if passed else 1
