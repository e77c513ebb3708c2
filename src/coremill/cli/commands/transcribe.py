"""`coremill transcribe`"""

import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from coremill import ContextFullError, CoremillError, OptionError, WrongTaskError
from coremill.cli.console import note, note_error, say_json, say_text
from coremill.cli.flags import as_flags
from coremill.cli.listening import transcribe_input
from coremill.cli.options import COUNT, engine_options, json_option

if TYPE_CHECKING:
    from coremill import Transcript


def _route_taken(transcript: "Transcript", asked: str | None) -> str:
    probability = transcript.route_probability
    cause = "as asked" if asked else "as it is live"
    cause = cause if probability is None else f"as the router gave {probability:.3f}"
    return f", by the {transcript.route} model, {cause}" if transcript.route else ""


@click.command()
@click.argument("bundle")
@click.argument("files", metavar="AUDIO...", type=click.Path(path_type=Path, readable=False), nargs=-1)
@click.option(
    "--live", is_flag=True, help="Read 16-bit samples of one channel from standard input, as they come."
)
@click.option("--sample-rate", type=COUNT, metavar="HERTZ", help="That of --live.  [default: 16000]")
@click.option(
    "--keep-up/--no-keep-up",
    default=None,
    help="Have --live skip partial passes when it is behind.  [default: on]",
)
@click.option(
    "--vad/--no-vad", default=True, help="Hear only what the voice detector takes for speech.  [default: on]"
)
@click.option("--language", help="Such as English or da.  [default: the model decides]")
@click.option("--context-text", help="Names, terms or background that help the model to spell.")
@click.option(
    "--format", type=click.Choice(["text", "srt", "vtt"]), default="text", help="Plain text, or subtitles."
)
@click.option("--word-times", is_flag=True, help="Time each word, for the JSON and for subtitles.")
@click.option("--aligner", metavar="BUNDLE", help="Qwen3's forced aligner, for Qwen3-ASR's word times.")
@click.option(
    "--translate/--no-translate",
    default=None,
    help="Write English, whatever is spoken.  [default: as the model was saved]",
)
@click.option(
    "--track", type=COUNT, help="The sound track of a video, counted from 1.  [default: all, mixed]"
)
@click.option("--timestamps/--no-timestamps", default=True, help="Have Whisper write times.  [default: on]")
@click.option("--temperature", type=float, default=0.0, help="From 0 to 1. 0 takes the best token.")
@click.option(
    "--fallback/--no-fallback", default=True, help="Have Whisper try a doubtful window again.  [default: on]"
)
@click.option("--carry-text", is_flag=True, help="Prompt each of Whisper's windows with the text before it.")
@click.option(
    "--route", help="The model to use, such as base or adapted.  [default: the bundle's router decides]"
)
@click.option("--max-tokens", type=COUNT, help="For each window or segment.  [default: by the context]")
@engine_options
@json_option
def command(
    bundle: str,
    files: tuple[Path, ...],
    live: bool,
    sample_rate: int | None,
    keep_up: bool | None,
    aligner: str | None,
    format: str,
    engine: str,
    compute_units: str | None,
    as_json: bool,
    **options: Any,
) -> int:
    """Write down the speech in sound files and videos, or live.

    \b
    Example:
      coremill convert openai/whisper-base -o whisper
      coremill transcribe whisper interview.mp3
      coremill transcribe whisper interview.mp3 --format srt --word-times > interview.srt
      arecord -t raw -f S16_LE -r 48000 | coremill transcribe whisper --live --sample-rate 48000
    """
    from coremill import load

    if bool(files) == live:
        raise click.UsageError(
            "Give AUDIO files or --live, and not both." if live else "Missing argument 'AUDIO...'."
        )
    if not live and (sample_rate, keep_up) != (None, None):
        raise click.UsageError("--sample-rate and --keep-up are for --live. Leave them out.")
    if format != "text" and len(files) > 1 and not as_json:
        raise click.UsageError(
            f"--format {format} prints the subtitles of one file. Give one, or add --json."
        )
    opened = load(bundle, engine, compute_units)
    options["aligner"] = aligner and load(aligner, engine, compute_units)
    results: list[dict[str, Any]] = []

    def report(name: str, transcript: "Transcript", started: float) -> None:
        subtitles = {} if format == "text" else {"subtitles": transcript.subtitles(format)}
        results.append({"audio": name, **asdict(transcript), **subtitles})
        if not as_json and (subtitles or not live):
            say_text(subtitles.get("subtitles", transcript.text).removesuffix("\n"), end="\n")
        note(
            f"[{transcript.engine}: {transcript.duration:.1f} s of {transcript.language or 'audio'} "
            f"in {time.perf_counter() - started:.1f} s{_route_taken(transcript, options['route'])}]"
        )

    if live:
        started = time.perf_counter()
        listening = opened.listen(sample_rate or 16000, keep_up=keep_up is not False, **options)
        report("-", transcribe_input(listening, prints=format == "text" and not as_json), started)
    for number, file in enumerate(files, 1):
        if len(files) > 1:
            note(f"[{number}/{len(files)}] {file}")
        started, name = time.perf_counter(), click.format_filename(file)
        try:
            transcript = opened.transcribe(file, **options)
        except (ContextFullError, OptionError, WrongTaskError):  # no other file would fare better
            raise
        except CoremillError as error:
            note_error(error)
            results.append({"audio": name, "error": click.format_filename(as_flags(str(error)))})
            continue
        report(name, transcript, started)
    if as_json:
        say_json(results)
    return 2 if any("error" in result for result in results) else 0
