"""Seeded property tests: a parser gives the right values or a CoremillError, whatever it is handed."""

import io
import json
from contextlib import suppress

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import coremill
from coremill import CoremillError
from coremill.formats.tensors import LazyTensor
from coremill.formats.tensors.packing import pack_bits, unpack_bits
from coremill.formats.tensors.safetensors_file import StoredTensor, open_safetensors, write_safetensors
from coremill.formats.tensors.torch_file import open_torch_file
from coremill.utils.files import parse_json, read_text_from
from tests.support.converting import convert_plain

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=120)
TENSORS = st.dictionaries(
    st.text("abc.é", min_size=1),
    arrays.arrays(
        st.sampled_from([np.float16, np.float32, np.uint8, np.int64]), arrays.array_shapes(max_side=4)
    ),
    min_size=1,
    max_size=3,
)
DAMAGE = st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), min_size=1, max_size=4)
ODD_VALUES = st.sampled_from([None, -1, 0, 1, 7, 2**70, 0.5, True, "", "x", [], [None], {}, {"a": {}}])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers") / "file"


def damaged(data, damage):
    data = bytearray(data)
    for place, value in damage:
        data[place % len(data)] = value
    return data


def torch_bytes(tensors):
    stream = io.BytesIO()
    torch.save({name: torch.from_numpy(values.copy()) for name, values in tensors.items()}, stream)
    return stream.getvalue()


FORMATS = pytest.mark.parametrize(
    ("save", "open_file"), [(safetensors.numpy.save, open_safetensors), (torch_bytes, open_torch_file)]
)


@pytest.mark.slow
@FORMATS
@seeded
@given(tensors=TENSORS)
def test_what_the_library_wrote_is_read_back(path, save, open_file, tensors):
    path.write_bytes(save(tensors))
    opened = open_file(path)
    assert opened.keys() == tensors.keys()
    for name, values in tensors.items():
        np.testing.assert_array_equal(opened[name].read(), values, strict=True)


@pytest.mark.slow
@FORMATS
def test_a_damaged_file_is_read_in_its_stated_shapes_or_refused(path, save, open_file, outcomes):
    @seeded
    @given(tensors=TENSORS, damage=DAMAGE)
    def check(tensors, damage):
        path.write_bytes(damaged(save(tensors), damage))
        with outcomes:
            assert all(tensor.read().shape == tensor.shape for tensor in open_file(path).values())

    check()
    assert outcomes.passed and outcomes.refused


@pytest.mark.slow
@seeded
@given(tensors=TENSORS)
def test_the_library_reads_what_we_write(path, tensors):
    lazy = {
        name: StoredTensor(name, v.shape, LazyTensor.of(name, v).read_rows, v.dtype)
        for name, v in tensors.items()
    }
    write_safetensors(path, lazy)
    np.testing.assert_equal(safetensors.numpy.load(path.read_bytes()), tensors)


@pytest.mark.slow
@seeded
@given(bits=st.integers(1, 8), codes=st.lists(st.integers(0, 255), min_size=1, max_size=40))
def test_codes_pack_into_one_little_endian_stream(bits, codes):
    codes = [code % 2**bits for code in codes]
    stream = pack_bits(np.array(codes), bits)
    assert int.from_bytes(stream.tobytes(), "little") == sum(code << bits * i for i, code in enumerate(codes))
    assert unpack_bits(stream, bits, len(codes)).tolist() == codes


@seeded
@given(
    text=st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff")), data=st.binary()
)
def test_text_survives_any_marked_encoding_and_other_bytes_never_crash(text, data):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        assert read_text_from(io.BytesIO(text.replace("\n", "\r\n").encode(encoding)), "file") == text
    with suppress(CoremillError):
        parse_json(read_text_from(io.BytesIO(data), "file"), "file")


def with_odd_value(values, choices, odd):
    """Replace one value, at any depth."""
    if not (choices and isinstance(values, dict | list) and values):
        return odd
    key = list(values)[choices[0] % len(values)] if isinstance(values, dict) else choices[0] % len(values)
    values[key] = with_odd_value(values[key], choices[1:], odd)
    return values


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::coremill.CoremillWarning")
@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "generation_config.json"])
def test_an_odd_value_in_a_config_converts_or_is_refused(llama_folder, tmp_path, name, outcomes):
    clean = (llama_folder / name).read_text()

    @seeded
    @given(choices=st.lists(st.integers(0, 99), min_size=1, max_size=2), odd=ODD_VALUES)
    def check(choices, odd):
        (llama_folder / name).write_text(json.dumps(with_odd_value(json.loads(clean), choices, odd)))
        with outcomes:
            assert convert_plain(llama_folder, tmp_path / "out", context=8, dry_run=True).sizes

    check()
    assert outcomes.passed


@pytest.mark.slow
def test_an_odd_value_in_a_manifest_runs_or_is_refused(bundle_folder, outcomes):
    clean = (bundle_folder / "coremill.json").read_text()

    @settings(seeded, max_examples=300)
    @given(choices=st.lists(st.integers(0, 99), min_size=1, max_size=8), odd=ODD_VALUES)
    def check(choices, odd):
        (bundle_folder / "coremill.json").write_text(
            json.dumps(with_odd_value(json.loads(clean), choices, odd))
        )
        with outcomes:
            assert coremill.load(bundle_folder, "portable").generate("Hi", max_tokens=1).tokens

    check()
    assert outcomes.passed and outcomes.refused
