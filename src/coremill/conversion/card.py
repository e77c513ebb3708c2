"""A bundle's model card."""

import re
import shlex
from collections.abc import Mapping, Sequence
from urllib.parse import quote

import yaml

from coremill.builder.options import ConvertOptions
from coremill.checks.evaluation import Evaluation
from coremill.formats.manifest import Manifest
from coremill.formats.manifest.schema import Loss, MemoryEntry
from coremill.registry import find_pipeline
from coremill.utils.hub import is_hub_id
from coremill.utils.units import format_bytes

_NOT_RUN = (
    "coremill has not run this bundle on Apple hardware, and does not promise that Core ML loads it, where it places "
    "it, or how fast it runs. On a Mac, `coremill doctor` checks all three."
)


def _one_line(text: str) -> str:
    return " ".join("".join(sign if sign.isprintable() else " " for sign in text).split())


def _as_text(text: str) -> str:
    """Escape what Markdown, HTML or a table would act on. A manifest's names come from outside."""
    return re.sub(r"[\\`*\[\]<>&|#~$@:]|(?<!\w)_|_(?!\w)", lambda sign: f"&#{ord(sign[0])};", _one_line(text))


def _shell_word(value: object) -> str:
    return shlex.quote(_one_line(str(value)))


def _command(manifest: Manifest) -> str:
    """Return the `coremill convert` command, with the flags that differ from their defaults."""
    options = manifest.options | {"adapter": manifest.source.adapter}
    has_palettes = any(options.get(name) for name in ("lut", "bits", "max_size"))
    idle = "int8" if has_palettes else "calibrate"  # turning it off would change nothing
    flags = []
    for name, value in options.items():
        field = ConvertOptions.fields().get(name)
        is_usual = not field or value is None or (value == field.default and name != "context")
        if not (is_usual or (name == idle and not value)):
            flag = ("no_" * (value is False) + name).replace("_", "-")
            flags.append(f"--{flag}" if isinstance(value, bool) else f"--{flag} {_shell_word(value)}")
    return " ".join([f"coremill convert {_shell_word(manifest.source.model)} -o bundle", *flags])


def _memory(entries: Sequence[MemoryEntry]) -> str:
    rows = (
        f"| {each.context:,} | {format_bytes(each.least)} | {format_bytes(each.most)} |" for each in entries
    )
    head = "| Context | With each weight held once | With a copy for each loaded function |\n|---|---|---|"
    return "\n".join(
        ["By arithmetic on the weights and the KV cache, without Core ML's own memory:\n", head, *rows]
    )


def _loss(stored: Loss | None, measured: Evaluation | None, text_name: str) -> str:
    if stored and (measured is None or measured.kl is None):
        return f"As `coremill convert` measured it, the loss is {stored.describe()}."
    if measured is None:
        return "The loss against the source was not measured. `coremill verify` compares the two."
    place = (
        f"On {measured.tokens:,} tokens of {text_name}, by `coremill eval` on the engine `{measured.engine}`"
    )
    if measured.kl is None:
        return f"{place}, the perplexity is {measured.perplexity:.2f}. The loss against the source was not measured."
    return (
        f"{place}, beside the source in transformers:\n\n"
        "| KL divergence | Top-1 agreement | Perplexity | The source's perplexity |\n|---|---|---|---|\n"
        f"| {measured.kl:.4f} | {measured.top1:.1%} | {measured.perplexity:.2f} | {measured.reference_perplexity:.2f} |"
    )


def _usage(manifest: Manifest, repo: str, subfolder: str | None) -> str:
    python = f'import coremill\n\nbundle = coremill.load("{repo}"'
    python += f', subfolder="{subfolder}"' * bool(subfolder) + ")"
    swift = f'import CoreMill\n\nlet bundle = try await ModelBundle.load(HubRepository("{repo}"'
    swift += f', subfolder: "{subfolder}"' * bool(subfolder) + "))"
    if find_pipeline(manifest.pipeline).predicts_text and manifest.text.chat_template:
        python += '\nprint(bundle.generate("Hello").text)'
        swift += '\nprint(try await bundle.generate("Hello").text)'
    return f"```python\n{python}\n```\n\n```swift\n{swift}\n```"


def _licence_link(link: str, manifest: Manifest) -> str | None:
    """Return a link that holds in the bundle's repository. The source's may be to a file of its own."""
    source = manifest.source
    if not link or link.startswith(("https://", "http://")) or link in manifest.files:
        return link
    if is_hub_id(source.model):
        return f"https://huggingface.co/{source.model}/blob/{quote(source.revision or 'main')}/{quote(link)}"
    return None


def model_card(
    manifest: Manifest,
    terms: Mapping[str, str],
    repo: str,
    subfolder: str | None,
    size: int,
    measured: Evaluation | None,
    text_name: str,
) -> str:
    """Return the README that `publish` uploads, in Markdown with the hub's front matter.

    `terms` has the source's `license_name` and `license_link`, if it states them.
    """
    source = manifest.source
    licences = _one_line(manifest.source.license or "").split(", ")
    front = {
        "license": licences[0] if len(licences) == 1 else licences,
        "license_name": _one_line(terms.get("license_name", "")),
        "license_link": _licence_link(_one_line(terms.get("license_link", "")), manifest),
        "base_model": is_hub_id(source.model) and source.model,
        "base_model_relation": is_hub_id(source.model) and ("finetune" if source.adapter else "quantized"),
        "library_name": "coremill",
        "tags": ["coreml"],
    }
    link = f"[{source.model}](https://huggingface.co/{source.model})"
    name = link if is_hub_id(source.model) else _as_text(source.model)
    facts = {
        "Source": name + (f" at {_as_text(source.revision[:12])}" if source.revision else ""),
        "Licence": f"{_as_text(terms.get('license_name') or source.license)}, as the source's"
        if source.license
        else "The source's, which names none",
        "Size": f"{size / 1e6:.1f} MB",
        "Layout": f"{_as_text(manifest.layout)}, {manifest.precision}, with a context of {manifest.context:,}",
        "Made by": f"{_as_text(manifest.created_by)}, in bundle format {manifest.format_version}",
    }
    sections = [
        f"---\n{yaml.safe_dump({key: value for key, value in front.items() if value}, sort_keys=False)}---",
        f"# {_as_text((source.model if is_hub_id(source.model) else repo).rpartition('/')[2])} for Core ML",
        "\n".join(["| | |", "|---|---|", *(f"| {key} | {value} |" for key, value in facts.items())]),
        f"## Use\n\n{_usage(manifest, repo, subfolder)}",
        f"## Recipe\n\n```sh\n{_command(manifest)}\n```"
        if manifest.options
        else "## Recipe\n\nIt was not recorded.",
        *([f"## Memory\n\n{_memory(manifest.memory)}"] if manifest.memory else []),
        f"## Loss\n\n{_loss(manifest.loss, measured, text_name)}",
        f"## What was not run\n\n{_NOT_RUN}",
    ]
    return "\n\n".join(sections) + "\n"
