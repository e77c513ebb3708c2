"""Faults to plant in a bundle's tokenizer or chat template, each with a phrase of the self-test's complaint."""

import json

import coremill
from coremill.formats.manifest.storage import read_manifest, write_manifest


def convert_with_merges(folder):
    """Converts a tiny checkpoint, whose tokenizer gets merges. No ordinary text needs the first."""
    values = json.loads((folder / "tokenizer.json").read_bytes())
    model = values["model"]
    model["merges"] = [["q", "z"], ["h", "e"], ["T", "he"]]
    for pair in model["merges"]:
        model["vocab"]["".join(pair)] = len(model["vocab"])
    (folder / "tokenizer.json").write_text(json.dumps(values))
    return coremill.convert(folder, folder.with_name("merging"), context=32, self_test=False).path


def _edit(folder, name, change):
    """The files' hashes are made anew, so that only the self-test can tell."""
    values = json.loads((folder / name).read_bytes())
    change(values)
    (folder / name).write_text(json.dumps(values))
    write_manifest(read_manifest(folder), folder)


def wrong_merge(folder):
    """The first merge becomes a copy of the last, so its pair is never joined."""

    def change(values):
        merges = values["model"]["merges"]
        merges[0] = merges[-1]

    _edit(folder, "tokenizer.json", change)


def extra_newline(folder):
    def change(values):
        values["text"]["chat_template"] = "\n" + values["text"]["chat_template"]

    _edit(folder, "coremill.json", change)


def no_decoder(folder):
    _edit(folder, "tokenizer.json", lambda values: values.update(decoder=None))


FAULTS = {
    "merge": (wrong_merge, 'The text "vocabulary" has other ids'),
    "newline": (extra_newline, 'The conversation "question" has other ids from token 0 on.'),
    "decoder": (no_decoder, 'The text "spaces" is decoded differently.'),
}
