"""What has been released can grow, but never shrink.

`released.json` holds the surface of the last release. At a release, write it again with
`COREMILL_RELEASE=1 pytest tests/test_released.py`, and check that its diff only adds.
"""

import dataclasses
import inspect
import json
import os
from pathlib import Path

import click
import pytest
import soundfile

import coremill
from coremill import cli
from coremill.checks.linting.rules import NEED_A_RUN, RULES
from coremill.utils.discovery import module_names
from tests.support.commands import run
from tests.support.speech import RATE, clip
from tests.support.vision import noise

RELEASED = Path(__file__).with_name("released.json")
# Objects whose keys are data, such as file names, and not part of the interface.
KEYED_BY_DATA = {"sizes", "layers", "tables", "op_counts", "bits_per_weight"}
REQUEST = {
    "state": "Hi",
    "questions": {
        "a": {"type": "noul", "instructions": "?"},
        "b": {"type": "choice", "instructions": "?", "criteria": {"x": None, "y": None}},
        "c": {"type": "score", "instructions": "?", "criteria": ["low", "high"]},
    },
}


def parameters(name, function):
    """One fact for each way to pass an argument, and one for each default."""
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind is each.VAR_KEYWORD:
            yield f"{name} takes **"
            continue
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {each.name} at {index}"
        yield f"{name} takes {each.name}=" + ("" if each.default is each.empty else repr(each.default))


def python_names():
    for name in coremill.__all__:
        value = getattr(coremill, name)
        yield name
        if inspect.isfunction(value) or value is coremill.Model:
            yield from parameters(name, value)
        if inspect.isclass(value):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-1])
            for member, attribute in vars(value).items():
                if not member.startswith("_"):
                    yield f"{name}.{member}"
                    if inspect.isfunction(attribute):
                        yield from parameters(f"{name}.{member}", attribute)


def commands(command=cli.coremill, name="coremill"):
    yield name
    for index, each in enumerate(command.params):
        for flag in (*each.opts, *each.secondary_opts) if isinstance(each, click.Option) else [f"#{index}"]:
            facts = {
                "": True,
                " is optional": not each.required,
                " needs no value": getattr(each, "is_flag", False),
                " repeats": each.multiple or each.nargs == -1,
            }
            yield from (f"{name} {flag}{fact}" for fact, holds in facts.items() if holds)
    for inner in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from commands(command.get_command(None, inner), f"{name} {inner}")


def members(value, path):
    """The paths through a JSON value, or through a result's public attributes."""
    yield path
    if isinstance(value, list | tuple):
        for item in value:
            yield from members(item, f"{path}[]")
    elif isinstance(value, dict):
        for key in value if path.rpartition(".")[2] not in KEYED_BY_DATA else ():
            yield from members(value[key], f"{path}.{key}")
    elif type(value).__module__.startswith("coremill"):
        for name in (name for name in dir(value) if not name.startswith("_")):
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            if name in (field.name for field in fields) or not inspect.isfunction(getattr(value, name)):
                yield from members(getattr(value, name), f"{path}.{name}")


@pytest.fixture(scope="module")
def surface(
    tiny_llama, tiny_bundle, qwen_bundle, asr_bundle, plapre_bundles, pointer_bundle, tmp_path_factory
):
    folder, plapre = tmp_path_factory.mktemp("surface"), plapre_bundles["native"]
    noise(64, 64).save(image := folder / "page.png")
    soundfile.write(audio := folder / "clip.wav", clip(1), RATE)
    (request := folder / "request.json").write_text(json.dumps(REQUEST))
    printed = [
        ("convert", tiny_llama[0], "-o", folder / "bundle", "--context=16"),
        ("generate", tiny_bundle, "--prompt=Hi", "--top=2", "--expect=x"),
        ("inspect", tiny_bundle),
        ("lint", tiny_bundle),
        ("verify", tiny_bundle),
        ("record", tiny_bundle, "--prompt=Hi", "-o", folder / "calls"),
        ("diagnose", tiny_bundle, folder / "calls"),
        ("ocr", qwen_bundle, image, "--prompt=Hi", "--max-tokens=2"),
        ("transcribe", asr_bundle, audio, folder / "missing.wav", "--max-tokens=2"),
        ("speak", plapre, "Hej", "-o", folder / "codes.json", "--max-tokens=9", "--seed=0"),
        ("decide", pointer_bundle, request),
    ]
    with pytest.warns(coremill.CoremillWarning, match="cut short"):
        returned = {
            "convert": coremill.convert(tiny_llama[0], folder / "other", context=16),
            "generate": coremill.load(tiny_bundle).generate("Hi", max_tokens=2),
            "stream": coremill.load(tiny_bundle).stream("Hi", max_tokens=2),
            "ocr": coremill.load(qwen_bundle).ocr(image, prompt="Hi", max_tokens=2),
            "transcribe": coremill.load(asr_bundle).transcribe(audio, max_tokens=2),
            "speak": coremill.load(plapre).speak("Hej", max_tokens=9, seed=0),
            "lint": coremill.lint(tiny_bundle),
            "verify": coremill.verify(tiny_bundle),
        }
    return {
        "python": python_names(),
        "results": (path for name, value in returned.items() for path in members(value, f"{name}()")),
        "commands": commands(),
        "json": (path for words in printed for path in members(run(*words, "--json").json, words[0])),
        "layouts": module_names("coremill.builder.layouts"),
        "model types": module_names("coremill.builder.architectures"),
        "lint rules": [*RULES, *NEED_A_RUN],
    }


def test_nothing_that_was_released_is_gone(surface):
    today = {kind: sorted(set(facts)) for kind, facts in surface.items()}
    if os.environ.get("COREMILL_RELEASE"):
        RELEASED.write_text(json.dumps(today, indent=0) + "\n")
    released = json.loads(RELEASED.read_text())
    assert released.keys() == today.keys()
    assert [fact for kind in released for fact in released[kind] if fact not in today[kind]] == []


@pytest.mark.filterwarnings("ignore:At 4 bits")
def test_every_released_flag_of_convert_is_a_keyword(tmp_path):
    facts = (fact.split() for fact in json.loads(RELEASED.read_text())["commands"])
    flags = {words[2] for words in facts if words[1:2] == ["convert"] and len(words) > 2}
    for flag in flags - {"#0", "-o", "--output", "--json", "--no-fit-range"}:
        try:
            options = {"dry_run": True, flag[2:].replace("-", "_"): 1}
            coremill.convert(tmp_path / "no model", tmp_path / "out", **options)
        except (coremill.CoremillError, TypeError) as error:
            assert "no option" not in str(error) and "unexpected keyword" not in str(error)
