"""Loss is measured on the saved package of a real model, over 300 steps."""

from pathlib import Path

import pytest

import coremill
from coremill.checks.metrics import mean_kl
from tests.support.checkpoints import reference_logits
from tests.support.converting import convert_plain

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore:At 4 bits or fewer")]


@pytest.mark.slow
def test_loss_falls_with_the_width_and_does_not_grow_with_the_steps(smollm2, tmp_path):
    hub_id, model, tokenizer = smollm2
    ids = tokenizer(" ".join((Path(__file__).parents[3] / "LICENSE").read_text().split())).input_ids[:300]
    expected = reference_logits(model, ids)
    for bits, most in ((8, 0.01), (6, 0.06), (4, 1.2)):
        convert_plain(hub_id, tmp_path / "bundle", context=320, lut=bits, force=True)
        ours = coremill.load(tmp_path / "bundle").logits(ids)
        assert most / 30 < mean_kl(ours, expected) < most
        assert mean_kl(ours[200:], expected[200:]) < most
