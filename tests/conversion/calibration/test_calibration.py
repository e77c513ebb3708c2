"""Rotation, drift correction and gradients."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import coremill
from coremill.builder.compress.compressor import Compressor
from coremill.builder.compress.gptq import Hessian, RowFeedback, damping, fit_gptq
from coremill.checks.evaluation import sample_text
from coremill.conversion.calibration import gradients, palettes
from coremill.conversion.calibration import gradients as autograd
from coremill.conversion.calibration.measuring import HELD_OUT
from coremill.conversion.calibration.samples import built_in_text
from coremill.formats.manifest.storage import read_manifest
from coremill.formats.mil import DataType
from tests.support.architectures import MODELS, mostly_slow
from tests.support.checkpoints import edit_tensors, random_ids, reference_logits, save_tiny
from tests.support.commands import run
from tests.support.converting import convert_plain

pytestmark = pytest.mark.filterwarnings("ignore:The calibration text has only")


@pytest.fixture(scope="module")
def short_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "sample.txt"
    path.write_text(built_in_text()[:500], "utf-8")
    return path


@pytest.mark.slow
@pytest.mark.parametrize("family", mostly_slow(name for name in MODELS if not re.search("rope|yarn", name)))
def test_every_family_is_rotated_exactly_or_left_alone(tmp_path, short_text, family):
    """At 8 bits little is lost, so a gain or a bias that was not folded would show against the source itself."""
    model_type, settings = MODELS[family]
    model = save_tiny(tmp_path / "model", model_type, **settings)
    options = {"context": 48, "chunks": 2, "lut": 8, "calibrate": short_text, "tune": True}
    remark = convert_plain(tmp_path / "model", tmp_path / "bundle", **options).remarks[0]
    assert "gradients" in remark and ("rotation" in remark) != model_type.startswith(("gemma", "lfm3"))
    ids = random_ids(20, 259)
    expected = reference_logits(model, ids)
    assert np.std(coremill.load(tmp_path / "bundle").logits(ids) - expected) < 0.03 * np.std(expected)
    report = coremill.verify(tmp_path / "bundle")
    assert report.passed and max(layer.error for layer in report.stages[0].layers) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"layout": "anemll", "rotate": True, "chunks": 2}, {"layout": "embeds"}], ids=str
)
def test_a_fixed_contract_keeps_its_ports_when_rotated(llama_folder, tmp_path, short_text, options):
    def silence_a_channel(tensors):
        tensors["model.layers.1.input_layernorm.weight"][3] = 0

    edit_tensors(llama_folder, silence_a_channel)
    summary = convert_plain(
        llama_folder, tmp_path / "bundle", context=64, lut=4, calibrate=short_text, **options
    )
    assert "rotation" in summary.remarks[0] and coremill.verify(tmp_path / "bundle", engine="fp16").passed


@pytest.mark.slow
def test_given_embeddings_are_in_the_models_own_basis(tiny_llama, tmp_path, short_text):
    convert_plain(tiny_llama[0], tmp_path / "bundle", context=32, lut=8, calibrate=short_text)
    bundle, rows = (
        coremill.load(tmp_path / "bundle"),
        tiny_llama[1].get_input_embeddings().weight.detach().numpy(),
    )
    np.testing.assert_allclose(
        bundle.logits([5, 6, 7], embeds={1: rows[[9]]}), bundle.logits([5, 9, 7]), atol=1e-3
    )


def test_gradients_are_those_of_transformers(tiny_llama, tmp_path, short_text, monkeypatch):
    """For a loss that both can compute: the sum of the final states' squares."""
    seen, ids = {}, []
    monkeypatch.setattr(gradients, "_loss_gradients", lambda head, states: [2 * state for state in states])
    monkeypatch.setattr(gradients, "quieted", lambda columns: np.ones(columns.shape[1], np.float32))
    keep, run_ops = gradients._BackwardPass._keep, autograd.TorchOps.run
    rows = tiny_llama[1].get_input_embeddings().weight.detach()

    def note_covariance(self, tensor, inputs, covariances):
        seen[tensor.name] = covariances[0]
        keep(self, tensor, inputs, covariances)

    def note_ids(self, values):
        if "embeddings" in values:
            ids.append(torch.cdist(values["embeddings"][0], rows).argmin(1))
        return run_ops(self, values)

    monkeypatch.setattr(gradients._BackwardPass, "_keep", note_covariance)
    monkeypatch.setattr(autograd.TorchOps, "run", note_ids)
    convert_plain(
        tiny_llama[0], tmp_path / "bundle", context=32, lut=4, calibrate=short_text, rotate=False, tune=True
    )

    keys, outputs = tiny_llama[1].model.layers[0].self_attn.k_proj, []
    with keys.register_forward_hook(lambda module, inputs, output: outputs.append(output)):
        loss = tiny_llama[1].model(torch.stack(ids)).last_hidden_state.square().sum()
    expected = torch.autograd.grad(loss, outputs)[0].flatten(0, 1)
    (name,) = (name for name in seen if "layers.0.self_attn.k_proj" in name)
    np.testing.assert_allclose(seen[name], expected.T @ expected, atol=1e-3 * seen[name].max())


def test_passing_errors_to_later_rows_lowers_the_two_sided_loss():
    random = np.random.default_rng(0)
    weights = random.standard_normal((96, 64)).astype(np.float32)
    factors = [random.standard_normal((n, n)) / np.arange(1, n + 1) ** 0.7 for n in weights.shape]
    g, h = (f @ f.T for f in factors)
    rows, columns = (Hessian.of(c + np.diag(damping(np.diag(c)))) for c in (g, h))

    def loss(*outputs):
        error = fit_gptq(weights, columns, 4, 8, DataType.FP16, "w", outputs).dense() - weights
        return np.trace(g @ error @ h @ error.T)

    assert loss(RowFeedback(rows.order, rows.feedback)) < 0.6 * loss()


@pytest.mark.slow
def test_correcting_the_drift_lowers_the_loss_on_unseen_text(tiny_llama, tmp_path, monkeypatch):
    def loss():
        convert_plain(
            tiny_llama[0], tmp_path / "b", context=256, lut=4, calibrate=True, tune=False, force=True
        )
        return coremill.evaluate(tmp_path / "b", against=tiny_llama[0], max_tokens=3000).kl

    corrected = loss()
    monkeypatch.setattr(palettes, "_correction", lambda *_: 0)
    assert corrected < 0.95 * loss()


@pytest.mark.slow
def test_without_torch_it_gives_the_same_bundle(tiny_llama, tmp_path, short_text):
    def convert(*flags):
        script = "import sys; sys.modules['torch'] = None; from coremill.cli import main; main()"
        command = [
            sys.executable,
            "-c",
            script,
            "convert",
            tiny_llama[0],
            "-o",
            tmp_path / "bundle",
            "--lut=4",
        ]
        return subprocess.run([*command, f"--calibrate={short_text}", *flags], capture_output=True, text=True)

    assert "coremill[tune]" in convert("--tune").stderr and not (tmp_path / "bundle").exists()
    assert "with rotation, drift correction." in convert().stdout
    coremill.convert(tiny_llama[0], tmp_path / "with-torch", lut=4, calibrate=short_text)
    assert read_manifest(tmp_path / "with-torch").files == read_manifest(tmp_path / "bundle").files
    assert "--rotate has no effect" in run("convert", tiny_llama[0], "-o", tmp_path / "b", "--rotate").err


def test_the_built_in_samples_share_no_phrase_with_the_test_texts():
    def phrases(text):
        words = re.findall(r"[a-z]+", text.lower())
        return set(zip(*(words[start:] for start in range(5)), strict=False))

    texts = [Path(__file__).parents[3] / "LICENSE", Path("/usr/share/common-licenses/GPL-3")]
    tested = sample_text() + "".join(path.read_text() for path in texts if path.exists())
    assert phrases(built_in_text()) & phrases(tested) == set()
    assert phrases(HELD_OUT.read_text("utf-8")) & phrases(built_in_text() + tested) == set()


def test_the_hessian_solves_as_numpy_does():
    random = np.random.default_rng(0)
    inputs, rows = (
        random.standard_normal((300, 900)) * random.uniform(0.1, 9, (300, 1)),
        random.normal(size=(7, 300)),
    )
    hessian, expected = Hessian.of(inputs @ inputs.T), np.linalg.solve(inputs @ inputs.T, rows.T).T
    whitened = hessian.whitened(rows)
    np.testing.assert_allclose(hessian.solution(whitened), expected, atol=1e-5 * np.abs(expected).max())
    np.testing.assert_allclose(np.vdot(whitened, whitened), np.vdot(expected, rows), rtol=1e-5)


def interrupt_at(share):
    def listener(activity, done, total):
        if activity == "Calibrating" and done >= share * total:
            raise KeyboardInterrupt

    return coremill.on_progress(listener)


def test_an_interrupted_run_goes_on_and_gives_the_same_bundle(
    llama_folder, tmp_path, short_text, monkeypatch, caplog
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    caplog.set_level("INFO", "coremill")
    fitted, calibrate = [], Compressor.calibrate
    monkeypatch.setattr(
        Compressor, "calibrate", lambda *given: fitted.append(given[1].name) or calibrate(*given)
    )

    def convert(name, bits=4.5):
        fitted.clear()
        return read_manifest(
            convert_plain(llama_folder, tmp_path / name, context=32, bits=bits, calibrate=short_text).path
        )

    whole = convert("whole")
    assert len(fitted) == 21 and caplog.messages[0].startswith("Calibrating, which should take")
    with interrupt_at(0.8), pytest.raises(KeyboardInterrupt):  # in the last of three layers
        convert("resumed")
    assert not (tmp_path / "resumed").exists()
    convert("other-options", 4.25)
    assert len(fitted) == 21
    assert convert("resumed") == whole and len(fitted) == 7 and all("layers.2." in name for name in fitted)
    assert caplog.messages[-1].startswith("Going on") and not any(
        (tmp_path / "cache/coremill/calibration").iterdir()
    )


@pytest.mark.slow
def test_a_run_starts_again_if_the_checkpoint_changed(llama_folder, tmp_path, short_text, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    options = {"context": 32, "lut": 4, "calibrate": short_text}
    with interrupt_at(0.8), pytest.raises(KeyboardInterrupt):
        convert_plain(llama_folder, tmp_path / "bundle", **options)
    name = "model.layers.0.mlp.up_proj.weight"
    edit_tensors(llama_folder, lambda tensors: tensors.update({name: -tensors[name]}))
    again, fresh = (
        convert_plain(llama_folder, tmp_path / name, **options).path for name in ("bundle", "fresh")
    )
    assert read_manifest(again).files == read_manifest(fresh).files
