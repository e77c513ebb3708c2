"""Options that several commands share."""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from coremill import COMPUTE_UNITS, ENGINE_NAMES, CoremillError
from coremill.utils.files import MAX_TEXT, open_input, read_json, read_text, read_text_from, user_path

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

BANDWIDTH = 60.0  # GB/s: about what others report of the Neural Engine in iPhones and the smaller Macs
COUNT = click.IntRange(min=1)
PATH = click.Path(path_type=Path)


def together(*decorators: Decorator) -> Decorator:
    """Combine decorators into one, which applies them as if they were stacked in this order."""

    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def read_input(name: str, limit: float = MAX_TEXT, errors: str = "strict") -> str:
    """Read a text file, or standard input if the name is `-`."""
    if name == "-":
        return read_text_from(sys.stdin.buffer, "Standard input", limit, errors)
    with open_input(user_path(name)) as file:
        return read_text_from(file, name, limit, errors)


def text_or_file(option: str, text: str | None, file: Path | None) -> str | None:
    """Return the text of an option or of its `-file` twin, or None if neither was given."""
    if text is not None and file is not None:
        raise CoremillError(f"Give {option} or {option}-file, not both.")
    return text if file is None else read_text(file).rstrip("\n")  # editors differ on the last newline


def json_file(context: click.Context, option: click.Parameter, path: Path | None) -> Any:
    """Read the JSON file that an option names, as a click callback."""
    return None if path is None else read_json(path)


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON value and nothing else.")

engine_options = together(
    click.option(
        "--engine",
        type=click.Choice(ENGINE_NAMES),
        default="auto",
        help="auto is coreml on a Mac that can run it, else portable.",
    ),
    click.option(
        "--compute-units",
        type=click.Choice(COMPUTE_UNITS, case_sensitive=False),
        help="For the coreml engine.",
    ),
)

speculation_options = together(
    click.option(
        "--draft", metavar="BUNDLE", help="A smaller model with the same tokenizer, to propose tokens."
    ),
    click.option(
        "--speculate/--no-speculate", default=True, help="Check proposed tokens in each step.  [default: on]"
    ),
)

prompt_options = together(
    click.option("--prompt", help="The user's message, or with --raw the text to continue."),
    click.option("--prompt-file", type=PATH, help="Read the prompt from a file."),
    click.option("--raw", is_flag=True, help="Use no chat template."),
    click.option("--system", help="A system message."),
    click.option("--messages", type=PATH, callback=json_file, help="A JSON file of the conversation so far."),
)


def _pairs(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, Any] | None:
    """Parse NAME=VALUE arguments, where each value is JSON or else plain text."""
    pairs = {}
    for name, equals, text in (each.partition("=") for each in given):
        if not (name and equals):
            raise click.BadParameter(f"give {option.metavar}, not {name + equals + text!r}.")
        try:  # as text, False would count as true
            pairs[name] = json.loads(text.lower() if text in ("True", "False") else text)
        except (ValueError, RecursionError):
            pairs[name] = text
    return pairs or None


reply_options = together(
    click.option(
        "--image", "images", type=PATH, multiple=True, help="Show it with the first message. Repeatable."
    ),
    click.option(
        "--template-var",
        "template_vars",
        metavar="NAME=VALUE",
        multiple=True,
        callback=_pairs,
        help="For the chat template, such as enable_thinking=false. Repeatable.",
    ),
    click.option("--max-tokens", type=COUNT, help="The longest reply.  [default: up to the context]"),
    click.option("--stop", multiple=True, help="End the reply before this text. Repeatable."),
    click.option(
        "--json-schema", type=PATH, callback=json_file, help="Reply in JSON that follows this file."
    ),
    click.option("--temperature", type=float, help="0 takes the best token.  [default: 0]"),
    click.option("--top-k", type=COUNT, help="Sample among this many tokens."),
    click.option("--top-p", type=float, help="Sample among the best tokens that hold this much probability."),
    click.option(
        "--min-p", type=float, help="Leave out tokens below this share of the best one's probability."
    ),
    click.option("--repetition-penalty", type=float, help="Above 1, for tokens in the prompt or the reply."),
    click.option("--presence-penalty", type=float, help="Taken once from each token in the reply."),
    click.option("--frequency-penalty", type=float, help="Taken each time that a token is in the reply."),
    click.option(
        "--logit-bias", metavar="ID=BIAS", multiple=True, callback=_pairs, help="Add to a logit. Repeatable."
    ),
    click.option(
        "--model-defaults",
        is_flag=True,
        help="Sample as the model's makers recommend, unless told otherwise.",
    ),
    click.option("--seed", type=int, help="Makes sampling repeatable."),
)


def user_message(text: str, images: Sequence[Path]) -> dict[str, Any]:
    """Return a user's message, with any images before its text."""
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}


def required_prompt(prompt: str | None, prompt_file: Path | None) -> str:
    """Return the text of --prompt or --prompt-file, one of which must be given."""
    text = text_or_file("--prompt", prompt, prompt_file)
    if text is None:
        raise click.UsageError("Give --prompt TEXT or --prompt-file FILE.")
    return text


def conversation(
    prompt: str | None, file: Path | None, messages: Any, images: Sequence[Path], raw: bool
) -> Any:
    """Return a raw text, or the messages of --messages with the user's own after them."""
    if raw and (images or messages is not None):
        raise click.UsageError("--image and --messages need the chat template, which --raw leaves out.")
    is_list = isinstance(messages, list) and all(isinstance(message, dict) for message in messages)
    if messages is not None and not is_list:
        raise click.UsageError(
            "The file of --messages must hold a list of objects, each with a role and content."
        )
    if messages and not images and prompt is None and not file:
        return messages
    text = required_prompt(prompt, file)
    return text if raw else [*(messages or []), user_message(text, images)]
