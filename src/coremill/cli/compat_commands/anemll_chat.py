"""`coremill compat anemll-chat`"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from coremill import CoremillError
from coremill.cli.console import note
from coremill.cli.options import COUNT, PATH, engine_options
from coremill.cli.replies import note_speed, say_streaming
from coremill.utils.outputs import check_output, write_output


def _typed_prompts() -> Iterator[str]:
    if sys.stdin.isatty():
        note("Type a message; each is answered alone. An empty line or Ctrl-D ends.")
    while line := sys.stdin.readline().removeprefix("\ufeff").strip():
        yield line


@click.command()
@click.option("--meta", type=PATH, help="The bundle's meta.yaml.")
@click.option(
    "--d", "--dir", "folder", type=PATH, help="The models' folder.  [default: meta.yaml's, or this one]"
)
@click.option("--embed", help="The embeddings' name in that folder.")
@click.option("--ffn", help="The name of any one chunk.")
@click.option("--pf", help="The name of any one chunk's file with the rotating functions.")
@click.option("--split-rotate", is_flag=True, help="Look for those files beside the chunks.")
@click.option("--lmhead", "head", help="The head's name.")
@click.option("--tokenizer", type=PATH, help="The tokenizer's folder.  [default: the models']")
@click.option("--context-length", type=COUNT, help="Checked against the packages.")
@click.option("--batch-size", type=COUNT, help="Checked against the packages.")
@click.option("--split-lm-head", "--num-logits", "pieces", type=COUNT, help="Checked against the packages.")
@click.option("--sliding-window", type=COUNT, help="Checked against the packages.")
@click.option("--prompt", help="Answer this and end.  [default: each line of standard input]")
@click.option("--max-tokens", type=COUNT, help="The longest reply.  [default: up to the context]")
@click.option("--no-template", is_flag=True, help="Continue the text, with no chat template.")
@click.option("--no-think", is_flag=True, help="Ask the chat template for a reply without thinking.")
@click.option("--cpu", is_flag=True, help="Keep Core ML on the CPU.")
@click.option("--nw", is_flag=True, expose_value=False, help="Accepted; there is no warm-up to skip.")
@click.option("--eval", "quiet", is_flag=True, help="Print only the reply.")
@click.option(
    "--save", type=click.Path(dir_okay=False, path_type=Path), help="Write the last reply to a file."
)
@engine_options
def command(
    context_length: int | None,
    batch_size: int | None,
    pieces: int | None,
    sliding_window: int | None,
    pf: str | None,
    split_rotate: bool,
    no_think: bool,
    cpu: bool,
    prompt: str | None,
    max_tokens: int | None,
    no_template: bool,
    quiet: bool,
    save: Path | None,
    engine: str,
    compute_units: str | None,
    **files: Any,
) -> None:
    """Run an ANEMLL bundle with the flags of its chat.py.

    \b
    Example:
      coremill compat anemll-chat --meta smollm2/meta.yaml --prompt "Hello" --max-tokens 20
    """
    from coremill.bundle import bundle_on
    from coremill.compat.anemll import check_sizes, open_models
    from coremill.engines.select import select_engine
    from coremill.formats.manifest.storage import described
    from coremill.runtime.runner import Runner

    if save and not save.parent.is_dir():
        raise CoremillError(f"--save names the folder {save.parent}, which does not exist. Make it first.")
    if save:
        check_output(save)
    folder, manifest = open_models(rotating=pf or ("" if split_rotate else None), **files)
    check_sizes(manifest, context_length, batch_size, pieces, sliding_window)
    if not no_template and manifest.text.tokenizer and manifest.text.chat_template is None:
        raise CoremillError(f"The tokenizer of {folder} has no chat template. Add --no-template.")
    chosen = select_engine(engine, compute_units)
    if cpu and chosen.name == "coreml":  # the interpreter has nothing else
        chosen = select_engine("coreml", "cpu-only")
    bundle = bundle_on(Runner(folder, described(folder, manifest), chosen))
    variables = {"enable_thinking": False} if no_think and not no_template else None
    for text in _typed_prompts() if prompt is None else [prompt]:
        reply = bundle.stream(text, raw=no_template, max_tokens=max_tokens, template_vars=variables)
        say_streaming(reply)
        if not quiet:
            note_speed(reply.result())
        if save:
            write_output(save, reply.result().text.encode())
