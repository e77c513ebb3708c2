"""`coremill serve`"""

import os.path
from pathlib import Path

import click

from coremill import CoremillError
from coremill.cli.console import note
from coremill.cli.options import COUNT, engine_options, speculation_options
from coremill.errors import needing_extra


def _named(argument: str) -> tuple[str, str]:
    """Return a model's id and its source. A path that exists is never taken for NAME=BUNDLE."""
    name, sign, source = argument.partition("=")
    if not sign or os.path.lexists(argument):
        # Not `resolve`: a link's own name is a way to rename a model.
        own = Path(os.path.abspath(argument)).name  # noqa: PTH100
        return click.format_filename(own).removesuffix(".zip"), argument
    if not (name and source):
        raise CoremillError(f"{argument} lacks its {'bundle' if name else 'name'}. Give NAME=BUNDLE.")
    return click.format_filename(name), source


def _by_name(sources: tuple[str, ...]) -> dict[str, str]:
    named: dict[str, str] = {}
    for name, source in map(_named, sources):
        if name in named:
            raise CoremillError(
                f"{named[name]} and {source} would both be the model {name}. Give one as NAME=BUNDLE."
            )
        named[name] = source
    return named


@click.command()
@click.argument("bundles", metavar="[NAME=]BUNDLE...", nargs=-1, required=True)
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs --api-key.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one."
)
@click.option(
    "--api-key", envvar="COREMILL_API_KEY", show_envvar=True, help="The key that clients must send."
)
@click.option(
    "--allow-host", metavar="NAME", multiple=True, help="Another name for this machine. Repeatable."
)
@click.option("--allow-origin", metavar="URL", multiple=True, help="A web page that may call. Repeatable.")
@click.option(
    "--max-body", metavar="MB", type=COUNT, default=16, show_default=True, help="The largest request."
)
@click.option(
    "--max-queue", type=click.IntRange(min=0), default=64, show_default=True, help="Requests that may wait."
)
@click.option(
    "--prefix-caches",
    type=click.IntRange(min=0),
    default=4,
    show_default=True,
    help="Conversations whose cache is kept, for each model.",
)
@speculation_options
@engine_options
def command(
    bundles: tuple[str, ...],
    host: str,
    port: int,
    api_key: str | None,
    allow_host: tuple[str, ...],
    allow_origin: tuple[str, ...],
    max_body: int,
    max_queue: int,
    prefix_caches: int,
    draft: str | None,
    speculate: bool,
    engine: str,
    compute_units: str | None,
) -> None:
    """Answer OpenAI's clients over HTTP. A model's id is its NAME, or else its folder's name.

    \b
    Example:
      coremill serve smollm2 --port 8000
      curl http://127.0.0.1:8000/v1/models
    """
    from coremill import TextModel, load

    with needing_extra("serve", "Serving"):
        from coremill.server import access, app, service

    rules = access.Access(host, api_key, allow_host, [origin.rstrip("/") for origin in allow_origin])
    named = _by_name(bundles)
    with app.listen(host, port) as listener:
        opened = {
            name: load(at, engine, compute_units, prefix_caches=prefix_caches) for name, at in named.items()
        }
        texts = [bundle for bundle in opened.values() if isinstance(bundle, TextModel)]
        if draft is not None and not texts:
            raise CoremillError("--draft proposes tokens for a text model, and none of these is one.")
        small = None if draft is None else load(draft, engine, compute_units, prefix_caches=prefix_caches)
        for bundle in texts:
            bundle.set_speculation(small, speculate)
        shared = service.Service(opened, max_body << 20, max_queue)
        app.warm_up(shared)
        address = f"[{host}]" if ":" in host else host
        note(f"Serving {', '.join(opened)} at http://{address}:{listener.getsockname()[1]}/v1")
        app.serve(shared, rules, listener)
