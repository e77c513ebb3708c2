"""The bundle that `convert` makes when it is told nothing, and how each default gives way to a stated option."""

import re

import pytest

import coremill
from coremill.formats.manifest.storage import read_manifest
from tests.support.architectures import MODELS
from tests.support.checkpoints import save_tiny
from tests.support.commands import assert_refused, run
from tests.support.converting import assert_ready_to_ship

LONG = {"max_position_embeddings": 32768}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    save_tiny(folder, tie_word_embeddings=True, hidden_size=64, vocab_size=280, **LONG)
    return folder


def planned(source, tmp_path, **options):
    return coremill.convert(source, tmp_path / "unused", dry_run=True, **options)


def lengths(summary):
    return [step.context for step in summary.steps]


def test_the_default_has_8_bits_one_tied_matrix_a_ladder_and_a_self_test(tied, tmp_path):
    finished = run("convert", tied, "-o", tmp_path / "bundle")
    manifest = read_manifest(tmp_path / "bundle")
    assert [piece.type for piece in manifest.tables["embeddings"].pieces] == ["int8"]
    assert [each.context for each in manifest.memory] == [512, 1024, 2048, 4096]
    assert manifest.self_test.start < 512 < len(manifest.self_test.ids)
    # 3 layers keep keys and values of 2 heads, which a state pads to 32 columns, in fp16, with slack for a block.
    assert [each.cache for each in manifest.memory] == [
        3 * 2 * 2 * 32 * 2 * (each.context + 64) for each in manifest.memory
    ]
    weights = sum(file.stat().st_size for file in (tmp_path / "bundle").rglob("weight.bin"))
    assert all(
        0.9 * weights < each.least - each.cache <= weights < each.most - each.cache
        for each in manifest.memory
    )
    loss = f"Loss: {manifest.loss.describe()}."
    assert finished.err == "" and all(
        each in finished.out for each in ("Size: ", "Memory", loss, "no known problem")
    )
    assert loss in run("inspect", tmp_path / "bundle").out
    card = coremill.publish(tmp_path / "bundle", "owner/name", measure=False, dry_run=True).card
    assert manifest.loss.describe() in card and "| 4,096 |" in card


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in MODELS if not name.startswith("llama-")])
def test_a_default_bundle_of_each_family_is_ready_to_ship(name, tmp_path):
    model_type, settings = MODELS[name]
    save_tiny(tmp_path / "model", model_type, **settings)
    assert_ready_to_ship(tmp_path / "model", tmp_path / "bundle", bits=8)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [512, 1024, 2048, 4096]),
        ({"separate": True}, [1024]),
        ({"batch": 1024}, [1024, 2048, 4096]),
        ({"context": 300}, [300]),
        ({"layout": "anemll"}, [512]),
    ],
    ids=str,
)
def test_the_ladder_gives_way(tied, tmp_path, options, expected):
    assert lengths(planned(tied, tmp_path, **options)) == expected


@pytest.mark.parametrize(
    ("limit", "expected"), [(200, [200]), (1500, [512, 1024, 1500]), (2048, [512, 1024, 2048])]
)
def test_the_ladder_ends_at_the_models_limit(tmp_path, limit, expected):
    save_tiny(tmp_path / "model", max_position_embeddings=limit)
    assert lengths(planned(tmp_path / "model", tmp_path)) == expected


@pytest.mark.parametrize(
    ("options", "bits", "has_table"),
    [
        ({"bits": 16}, {}, False),
        ({"int8": False}, {}, False),
        ({"precision": "fp32"}, {}, False),
        ({"lut": 6}, {"body": 6, "head": 8}, False),
        ({"embedding_bits": 4}, {"body": 8, "head": 8}, True),
        ({"head_lut": 4}, {"body": 8, "head": 4}, True),
        ({"share_embeddings": False}, {"body": 8, "head": 8}, True),
        ({"layout": "embeds"}, {}, True),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error::coremill.CoremillWarning")
def test_compression_and_sharing_give_way(tied, tmp_path, options, bits, has_table):
    summary = planned(tied, tmp_path, context=32, **options)
    assert (summary.bits_per_weight, "embeddings.safetensors" in summary.sizes) == (bits, has_table)


@pytest.mark.parametrize(
    ("options", "bits"), [({}, 8), ({"bits": 16}, None), ({"embedding_bits": 16}, None)], ids=str
)
def test_a_table_has_8_bits_in_a_compressed_bundle(tiny_llama, tmp_path, options, bits):
    coremill.convert(
        tiny_llama[0], tmp_path / "bundle", context=32, self_test=False, measure=False, **options
    )
    manifest = read_manifest(tmp_path / "bundle")
    assert (manifest.tables["embeddings"].bits, manifest.self_test, manifest.loss) == (bits, None, None)


def test_sliding_layers_get_rings_unless_a_state_is_asked_for(tmp_path):
    save_tiny(tmp_path / "model", "mistral", sliding_window=5)
    for name, options in {"rings": {}, "state": {"cache": "state"}, "whole": {"ring": False}}.items():
        coremill.convert(
            tmp_path / "model", tmp_path / name, context=32, self_test=False, measure=False, **options
        )
        assert set(read_manifest(tmp_path / name).rings.values()) == ({5 + 8} if name == "rings" else set())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "calibrates"),
    [
        ("--lut=4", True),
        ("--bits=5.5", True),
        ("--max-size={}kB", True),
        ("--lut=6", False),
        ("--lut=4 --no-calibrate", False),
    ],
)
def test_calibration_is_on_under_6_bits_and_says_so_first(tied, tmp_path, flags, calibrates):
    flags = flags.format(planned(tied, tmp_path, context=32, lut=4, head_lut=6).bytes // 1000)
    finished = run("convert", tied, "-o", tmp_path / "bundle", "--context=32", *flags.split())
    assert ("Calibrated on" in finished.out, "should take" in finished.err) == (calibrates, calibrates)
    assert "gradients" not in finished.out and ("Warning" in finished.err) == ("--no-calibrate" in flags)


@pytest.mark.parametrize(
    ("size", "megabytes"), [("1GB", 1000), ("500MB", 500), ("1.5 gb", 1500), ("92", 92), (7, 7)]
)
def test_a_size_may_have_a_unit(size, megabytes):
    assert coremill.ConvertOptions(max_size=size).max_size == megabytes


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--max-size=1TB", "500MB or 1.5GB"),
        ("--max-size=nan", "500MB or 1.5GB"),
        ("--bits=12", "from 1 to 8, or 16"),
        ("--bits=16 --int8", "Give one of them"),
        ("--lut=4 --no-calibrate --calibrate", "not both"),
    ],
)
def test_wrong_sizes_and_widths_are_refused(tied, tmp_path, flags, phrase):
    assert_refused(run("convert", tied, "-o", tmp_path / "bundle", *flags.split()), phrase)


def test_the_help_starts_with_the_five_usual_options_and_leaves_none_ungrouped():
    text = run("convert", "--help").out
    first, others = text.partition("need:")[2].partition("\n\n")[0], text.partition("Other options:")[2]
    flags = [re.findall(r"^  (?:-\w, )?--([\w-]+)", section, re.MULTILINE) for section in (first, others)]
    assert flags == [["output", "max-size", "bits", "context", "force"], ["json", "help"]]
