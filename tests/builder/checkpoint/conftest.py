import pytest

import coremill
from tests.support.checkpoints import random_ids, reference_logits
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.parity import assert_close

IDS = random_ids(12)


@pytest.fixture
def matches(tmp_path, tiny_llama):
    """Convert a folder, and compare its logits with a model's: by default the tiny Llama's."""

    def check(folder, model=tiny_llama[1], ids=IDS):
        convert_plain(folder, tmp_path / "bundle", context=len(ids), force=True)
        assert_close(coremill.load(tmp_path / "bundle").logits(ids), reference_logits(model, ids))
        assert coremill.verify(tmp_path / "bundle").passed

    return check


@pytest.fixture
def refuses(tmp_path):
    """Converting a folder gives status 2 and these phrases, and leaves nothing."""

    def check(folder, *phrases):
        assert_refused(run("convert", folder, "-o", tmp_path / "out" / "bundle", "--context=16"), *phrases)
        assert not (tmp_path / "out").exists()

    return check
