"""`coremill record`"""

from pathlib import Path
from typing import Any

import click

from coremill.cli.console import say, say_json
from coremill.cli.options import (
    COUNT,
    PATH,
    conversation,
    engine_options,
    json_option,
    prompt_options,
    required_prompt,
)
from coremill.utils.files import user_path


@click.command()
@click.argument("bundle")
@prompt_options
@click.option("--image", "images", type=PATH, multiple=True, help="Show it with the prompt. Repeatable.")
@click.option("--audio", metavar="FILE", help="A short clip to transcribe, in place of a prompt.")
@click.option("--language", help="That of --audio.")
@click.option("-o", "--output", type=PATH, required=True, help="The recording's folder.")
@click.option("--max-tokens", type=COUNT, default=4, show_default=True, help="Greedy tokens to record.")
@click.option("--force", is_flag=True, help="Replace an existing recording.")
@engine_options
@json_option
def command(
    bundle: str,
    prompt: str | None,
    prompt_file: Path | None,
    raw: bool,
    system: str | None,
    messages: Any,
    images: tuple[Path, ...],
    audio: str | None,
    language: str | None,
    output: Path,
    max_tokens: int,
    force: bool,
    engine: str,
    compute_units: str | None,
    as_json: bool,
) -> None:
    """Save the inputs and outputs of every call for one prompt.

    \b
    Example:
      coremill record smollm2 --prompt "Hello" -o golden
      coremill record whisper --audio clip.wav -o golden
    """
    from coremill.bundle import open_runner
    from coremill.checks.diagnosis.recorder import record
    from coremill.checks.diagnosis.recording import Prompt

    if audio is not None:
        if raw or images or any(each is not None for each in (prompt, prompt_file, system, messages)):
            raise click.UsageError(
                "--audio has a prompt of its own, so it takes no text, messages or images."
            )
        asked = Prompt(audio=audio, language=language)
    elif language is not None:
        raise click.UsageError("--language is that of --audio. Give both.")
    elif images or messages is not None:
        asked = Prompt(system=system, messages=conversation(prompt, prompt_file, messages, images, raw))
    else:
        asked = Prompt(required_prompt(prompt, prompt_file), raw, system)
    index = record(open_runner(bundle, engine, compute_units), asked, user_path(output), max_tokens, force)
    if as_json:
        say_json(
            {"path": str(output), "calls": len(index.calls), "tokens": index.tokens, "engine": index.engine}
        )
    else:
        say(
            f"Wrote {output}: {len(index.calls)} calls on engine {index.engine}, giving the tokens {index.tokens}."
        )
