"""`coremill speak`"""

import io
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from coremill import CoremillError
from coremill.cli.console import say, say_json
from coremill.cli.options import COUNT, PATH, engine_options, json_option
from coremill.utils.files import user_path
from coremill.utils.outputs import check_output, write_output

if TYPE_CHECKING:
    from coremill import Speech

_CODES, _SOUND = (".json", ".npy"), (".wav", ".flac", ".mp3", ".opus")


def _is_for_sound(path: Path) -> bool:
    if path.suffix.lower() not in (*_CODES, *_SOUND) or path.is_dir():
        raise CoremillError(
            f"Cannot write {path}. Name a .json or .npy file for codes, or for sound one of: {', '.join(_SOUND)}."
        )
    return path.suffix.lower() in _SOUND


def _encoded(speech: "Speech", suffix: str) -> bytes:
    import numpy as np

    from coremill import encode_sound

    if suffix == ".json":
        return f"{json.dumps(speech.codes)}\n".encode()
    if suffix == ".npy":
        file = io.BytesIO()
        np.save(file, np.array(speech.codes, np.int32))
        return file.getvalue()
    assert speech.audio is not None
    return encode_sound(speech.audio, speech.sample_rate, suffix[1:])


def _pipe(clips: Iterable[Any], rate: int) -> None:
    from coremill import stream_sound

    for piece in stream_sound(clips, rate):
        sys.stdout.buffer.write(piece)
        sys.stdout.buffer.flush()


@click.command()
@click.argument("bundle")
@click.argument("text")
@click.option(
    "-o",
    "--output",
    type=PATH,
    required=True,
    help=".wav, .flac, .mp3 or .opus; .json or .npy for codes; - streams a WAV, a sentence at a time.",
)
@click.option("--voice", metavar="NAME", help="One of the bundle's voices.  [default: the first]")
@click.option(
    "--speaker", type=PATH, metavar="FILE", help="A recording of a voice, or its vector as .json or .npy."
)
@click.option(
    "--split-sentences/--no-split-sentences", default=True, help="Say each sentence alone.  [default: on]"
)
@click.option("--max-tokens", type=COUNT, help="For each utterance; 25 make a second.  [default: 500]")
@click.option("--temperature", type=float, help="0 takes the best token.  [default: 0.8]")
@click.option("--top-k", type=COUNT, help="Sample among this many tokens.  [default: 50]")
@click.option(
    "--top-p", type=float, help="Sample among the best tokens that hold this much.  [default: 0.95]"
)
@click.option("--seed", type=int, help="Makes sampling repeatable.")
@engine_options
@json_option
def command(
    bundle: str,
    text: str,
    output: Path,
    engine: str,
    compute_units: str | None,
    split_sentences: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Say a Danish text with a Plapre model.

    \b
    Example:
      coremill convert syvai/plapre-pico --sound -o plapre
      coremill speak plapre "Hej, hvordan har du det?" -o hej.wav --voice ida
    """
    from coremill import load

    is_piped, output = str(output) == "-", user_path(output)
    given = {name: value for name, value in options.items() if value is not None}
    if is_piped and (as_json or sys.stdout.isatty()):
        raise CoremillError("With -o -, standard output holds a WAV. Pipe it to a player, without --json.")
    has_sound = is_piped or _is_for_sound(output)
    if not is_piped:
        check_output(output, [options["speaker"]])
    opened = load(bundle, engine, compute_units)
    rate = opened.sample_rate
    if has_sound and not opened.makes_sound:
        raise CoremillError(
            "This bundle writes codec indices, and has no codec to turn them into sound. Convert it again with "
            "--sound, or write the indices to a .json or .npy file."
        )
    if is_piped:
        return _pipe((said.audio for said in opened.stream_speech(text, **given)), rate)
    speech = opened.speak(text, split_sentences=split_sentences, sound=has_sound, **given)
    write_output(output, _encoded(speech, output.suffix.lower()))
    if as_json:
        summary = {"codes": speech.codes, "stop_reason": speech.stop_reason, "engine": speech.engine}
        utterances = [
            {key: value for key, value in vars(said).items() if key != "audio"} for said in speech.utterances
        ]
        say_json({"output": str(output), **summary, "utterances": utterances})
    else:
        sound = "" if speech.audio is None else f", {len(speech.audio) / rate:.1f} s"
        say(f"Wrote {output}: {len(speech.codes)} codes{sound} ({speech.engine})")
