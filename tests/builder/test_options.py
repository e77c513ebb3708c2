"""`convert`'s options: their types, and those that have no effect."""

import warnings

import numpy as np
import pytest

import coremill
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("context", value) for value in (True, 0, 2.5, "64", [], [64, "128"], 1 << 19)),
        *(("lut", value) for value in (True, 5, 4.0)),
        *(("bits", value) for value in (True, "4", 9, float("nan"))),
        ("separate", 7),
        ("force", "no"),
        ("cache", "disk"),
        ("layout", 3),
        ("adapter", 3),
        ("calibrate", [3]),
        ("contexts", 64),
    ],
)
def test_a_wrong_value_is_refused_by_name(tiny_llama, tmp_path, name, value):
    with pytest.raises(coremill.OptionError, match=name) as refusal:
        convert_plain(tiny_llama[0], tmp_path / "bundle", **{name: value})
    assert refusal.value.option == name and "--" not in str(refusal.value)


@pytest.mark.slow
def test_numpy_values_give_the_same_bundle(tiny_llama, tmp_path):
    plain = {"context": 16, "lut": 6, "separate": True, "fit_range": 0}
    convert_plain(tiny_llama[0], tmp_path / "plain", **plain)
    convert_plain(tiny_llama[0], tmp_path / "numpy", **{name: np.array(v)[()] for name, v in plain.items()})
    assert (tmp_path / "plain/coremill.json").read_bytes() == (tmp_path / "numpy/coremill.json").read_bytes()


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("options", "idle"),
    [
        ({"embedding_bits": 8}, []),
        ({"embedding_bits": 8, "group": 4}, ["group"]),
        ({"group": 4, "fit_range": True}, ["group"]),
        ({"embedding_bits": 8, "group": 4, "layout": "anemll"}, []),
        ({"embedding_bits": 8, "head_lut": 8}, []),
    ],
)
def test_an_option_with_no_effect_warns(tiny_llama, tmp_path, options, idle, dry_run):
    with warnings.catch_warnings(record=True, action="always") as said:
        convert_plain(tiny_llama[0], tmp_path / "bundle", context=16, dry_run=dry_run, **options)
    assert [str(each.message).split("`")[1] for each in said if "no effect" in str(each.message)] == idle


def test_the_command_line_names_flags_where_python_names_keywords(tiny_llama, tiny_bundle, tmp_path):
    with pytest.raises(coremill.CoremillError, match="Add `force=True` to"):
        convert_plain(tiny_llama[0], tiny_bundle)
    assert_refused(run("convert", tiny_llama[0], "-o", tiny_bundle), "Add --force to")
    assert_refused(run("generate", tmp_path, "--prompt=Hi"), "with `coremill convert`.")
    assert_refused(run("generate", tmp_path / "`odd`", "--prompt=Hi"), "/`odd` does not")
    finished = run("convert", tiny_llama[0], "-o", tmp_path / "out", "--group=4", "--dry-run")
    assert "Warning: --group has no effect" in finished.err
