"""`coremill chat`"""

import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from coremill import ContextFullError, OptionError
from coremill.cli.console import note, note_error, say_json
from coremill.cli.flags import as_flags
from coremill.cli.options import engine_options, reply_options, speculation_options, user_message
from coremill.cli.replies import note_speed, say_reply
from coremill.utils.outputs import check_output

if TYPE_CHECKING:
    from coremill import Chat

_HELP = (
    "Type a message. /image FILE adds an image to the next one, /reset starts again, /help shows this, "
    "and /quit or Ctrl-D ends."
)


def converse(chat: "Chat", images: list[Path], save: Path | None = None, as_json: bool = False) -> None:
    """Answer each line of standard input. The `images` go with the next message, and each turn is saved in `save`."""
    interactive = sys.stdin.isatty()
    if interactive:
        note(_HELP)
    while True:
        if interactive:
            click.echo("> ", nl=False, err=True)
        line = sys.stdin.readline()
        message = line.removeprefix("\ufeff").strip()
        if not line or message in ("/quit", "/exit"):
            return
        if message == "/reset":
            chat.reset()
            images = []
        elif message.startswith("/image "):
            images.append(Path(message.removeprefix("/image ").strip().strip("'\"")))
        elif message in ("/help", "/?", "/image"):
            note(_HELP)
        elif re.fullmatch(r"/[a-z]+", message):
            note(f"There is no command {message}. To send it as a message, put it in quotes. {_HELP}")
        elif message:
            said, images = user_message(message, images), []
            try:
                reply = chat.stream(said)
                if as_json:
                    say_json(asdict(reply.result()))
                else:
                    say_reply(reply)
            except ContextFullError as error:
                note(f"{as_flags(str(error))} Type /reset to start again.")
            except OptionError as error:
                if not interactive:
                    raise
                note_error(error)  # a mistyped file name should not cost the conversation
            else:
                note_speed(reply.result())
                if save:
                    chat.save(save)


@click.command()
@click.argument("bundle")
@click.option("--system", help="A system message.")
@click.option(
    "--when-full",
    type=click.Choice(["drop", "refuse"]),
    default="drop",
    show_default=True,
    help="Drop the oldest turns, or refuse the message.",
)
@click.option("--resume", type=Path, metavar="FILE", help="Go on with a saved chat.")
@click.option("--save", type=Path, metavar="FILE", help="Save the chat and its cache here, after each turn.")
@click.option("--json", "as_json", is_flag=True, help="Print each reply as a line of JSON.")
@reply_options
@speculation_options
@engine_options
def command(
    bundle: str,
    images: tuple[Path, ...],
    system: str | None,
    resume: Path | None,
    save: Path | None,
    as_json: bool,
    draft: str | None,
    engine: str,
    compute_units: str | None,
    **options: Any,
) -> None:
    """Hold a conversation, keeping the cache between turns.

    \b
    Example:
      coremill chat smollm2 --temperature 0.7
    """
    from coremill import load

    if resume and system is not None:
        raise click.UsageError("A resumed chat has its own --system message.")
    if save:
        check_output(save)
    model = load(bundle, engine, compute_units)
    model.set_speculation(
        None if draft is None else load(draft, engine, compute_units), options.pop("speculate")
    )
    chat = model.resume_chat(resume, **options) if resume else model.chat(system=system, **options)
    converse(chat, list(images), save, as_json)
    if save and all(
        message["role"] == "system" for message in chat.messages
    ):  # no turn, or none since /reset
        chat.save(save)
