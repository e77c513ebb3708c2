"""Verify Qwen3-ASR's audio embeddings and logits, its aligner, and Mega-ASR's router."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from transformers import audio_utils

from coremill.checks.metrics import Comparison, compare
from coremill.checks.report.results import Report, Stage
from coremill.checks.verification.cases import Case, EncodedCase, Measured, SequenceCase, WindowedCase
from coremill.checks.verification.family import (
    Family,
    Inputs,
    MakeCase,
    random_frame,
    read_clips,
    sample_sound,
)
from coremill.checks.verification.reference.model import Expected, Reference
from coremill.checks.verification.reference.source_weights import read_state
from coremill.errors import ContextFullError, CoremillError
from coremill.formats.manifest import Manifest
from coremill.formats.manifest.integrity import check_files
from coremill.formats.manifest.origins import require_known
from coremill.formats.manifest.recipes import AUDIO
from coremill.formats.tensors import Array
from coremill.formats.tensors.safetensors_file import plain_name
from coremill.media.audio import RATE, AudioSource
from coremill.pipelines.qwen3_asr.recipe import (
    ADAPTER_FOLDER,
    BASE_FOLDER,
    FEATURES,
    FRAMES_PER_VECTOR,
    PROMPT,
    ROUTER_FILE,
    ROUTER_HEADS,
    AlignerRecipe,
    Qwen3AsrRecipe,
    RouterRecipe,
)
from coremill.pipelines.qwen3_asr.run.aligner import Aligner, aligner_ids, time_scores
from coremill.pipelines.qwen3_asr.run.decoding import prompt_around
from coremill.pipelines.qwen3_asr.run.encoding import audio_vectors
from coremill.pipelines.qwen3_asr.run.router import probability_of
from coremill.runtime.runner import Runner
from coremill.runtime.session import check_fit
from coremill.runtime.step import Tokens, fill_placeholders
from coremill.utils.files import PathLike
from coremill.utils.hub import Location, locate

_ROUTER_LIMIT = 0.005  # of a probability


def _without_thinker(config: dict[str, Any]) -> dict[str, Any]:
    """Rewrite the original release's config, which transformers cannot load, in transformers' own layout."""
    thinker = config["thinker_config"]
    text, audio = {**thinker["text_config"], "model_type": "qwen3"}, thinker["audio_config"]
    for rope in filter(None, (text.get("rope_scaling"), text.get("rope_parameters"))):
        for key in ("mrope_section", "mrope_interleaved", "interleaved"):  # its three axes are always equal
            rope.pop(key, None)
    tied = thinker.get("tie_word_embeddings", text.get("tie_word_embeddings", True))
    return {
        **{key: value for key, value in config.items() if key != "thinker_config"},
        "text_config": text,
        "audio_config": {key: value for key, value in audio.items() if key != "model_type"},
        "audio_token_id": thinker.get("audio_token_id", 151676),
        "tie_word_embeddings": tied,
    }


def _expected_audio_vectors(reference: Reference, samples: Array) -> Array:
    """Return the reference's audio embeddings, with transformers' own feature extractor."""
    if reference.model.config.model_type != "qwen3_asr":
        raise CoremillError(
            f"{reference.location.name} has no audio encoder. Name a whole Qwen3-ASR with `against`."
        )
    config = reference.model.config.audio_config
    extractor = transformers.Qwen3ASRFeatureExtractor(config.num_mel_bins, n_window=config.n_window)
    features = extractor(samples, sampling_rate=RATE, padding=True, return_attention_mask=True)
    with torch.no_grad():
        output = reference.model.get_audio_features(features["input_features"], features["attention_mask"])
    return np.asarray(output.pooler_output.numpy())


class Qwen3AsrFamily(Family):
    """Verifies Qwen3-ASR on a recording, or its decoder alone on text."""

    medium = "audio"

    def is_source(self, folder: Path, model_type: str) -> bool:
        """Whether the checkpoint is a Qwen3-ASR."""
        return model_type == "qwen3_asr"

    def is_bundle(self, manifest: Manifest) -> bool:
        """Whether the bundle is one model, and not a router."""
        return isinstance(manifest.recipe, Qwen3AsrRecipe)

    def own_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return the config in the layout that transformers loads."""
        own = _without_thinker(config) if "thinker_config" in config else config
        is_aligner = "classify_num" in config.get("thinker_config", {}) or any(
            "TokenClassification" in name for name in config.get("architectures") or ()
        )
        # The aligner is loaded as a model that generates, and has no head for that.
        return own | {"tie_word_embeddings": True} if is_aligner else own

    def repair(self, state: dict[str, torch.Tensor]) -> None:
        """Give the original aligner's head, which scores times and not tokens, transformers' name."""
        head, table = "thinker.lm_head.weight", "thinker.model.embed_tokens.weight"
        if head in state and table in state and len(state[head]) != len(state[table]):
            state["score.weight"] = state.pop(head)

    def own_name(self, name: str) -> str:
        """Return transformers' name for a tensor of the original release."""
        return name.replace("audio_tower.proj", "multi_modal_projector.linear_")

    def case(self, runner: Runner, inputs: Inputs) -> MakeCase:
        """Check the inputs, and return the maker of the case. A long recording is verified in segments."""
        if inputs.audio is None:
            return super().case(runner, inputs)
        manifest, recipe = runner.manifest, runner.manifest.recipe
        if manifest.text.tokenizer is None and inputs.text is None:
            before, after = random_frame(manifest, recipe.audio_id)
        else:
            before, after = prompt_around(recipe.prompt, runner.tokenizer, inputs.text or "", None)
        seconds = (manifest.context - len(before) - len(after)) // recipe.vectors_of_samples(RATE)
        if seconds < 1:
            raise ContextFullError(
                f"The prompt leaves no room for audio in a context of {manifest.context}. "
                "Convert with a larger `context`."
            )
        clips = read_clips(inputs.audio, seconds * RATE)

        def segment(reference: Reference, samples: Array) -> Case:
            vectors = _expected_audio_vectors(reference, samples)
            placeholders = [recipe.audio_id] * recipe.vectors_of_samples(len(samples))
            tokens = Tokens.of([*before, *placeholders, *after])
            splice = partial(fill_placeholders, tokens, recipe.audio_id, source="audio encoder")
            sequence = SequenceCase.of(reference, splice(vectors), manifest.context)
            if AUDIO not in manifest.plans:  # a lone decoder gets the reference's vectors
                return sequence
            return EncodedCase(
                "audio vectors", partial(audio_vectors, samples=samples), vectors, splice, sequence
            )

        return lambda reference: WindowedCase([segment(reference, clip) for clip in clips])

    def notes(self, manifest: Manifest, inputs: Inputs) -> Iterator[str]:
        """Yield a note if the audio encoder was not checked."""
        if AUDIO in manifest.plans and inputs.audio is None:
            yield "The audio package was not checked. Give a recording as `audio` for that."
        if AUDIO not in manifest.plans and inputs.audio is not None:
            yield "This package has no audio encoder, so it was given transformers' vectors."

    def lone_recipe(self, reference: Reference) -> Qwen3AsrRecipe | None:
        """Return the recipe for a lone decoder package, if its source has an audio encoder."""
        config = reference.model.config
        if config.model_type != "qwen3_asr":  # its decoder, saved alone
            return None
        audio, chunk = config.audio_config, 2 * config.audio_config.n_window
        sizes = config.audio_token_id, audio.num_mel_bins, chunk, audio.n_window_infer // chunk
        return Qwen3AsrRecipe(*sizes, FRAMES_PER_VECTOR, FEATURES, PROMPT)


@dataclass(frozen=True)
class _AlignmentCase:
    samples: Array
    vectors: Array
    sequence: SequenceCase  # its expected logits are the time classes' scores at the markers

    def measure(self, runner: Runner, limit: float | None) -> Measured:
        vectors = audio_vectors(runner, self.samples)
        encoded = replace(compare("audio vectors", vectors, self.vectors, limit), is_decoder_input=True)
        if not np.isfinite(vectors).all():
            return Measured([encoded])
        prompt = self.sequence.prompt.with_vectors(1, vectors)
        scores = compare("time classes", time_scores(runner, prompt), self.sequence.expected.logits, limit)
        return Measured([encoded, scores], [replace(self.sequence, prompt=prompt)])


class AlignerFamily(Qwen3AsrFamily):
    """Verifies the forced aligner's audio embeddings, and its scores for each word's start and end."""

    has_logits = False

    def is_bundle(self, manifest: Manifest) -> bool:
        """Whether the bundle is the aligner."""
        return isinstance(manifest.recipe, AlignerRecipe)

    def _head(self, reference: Reference) -> Callable[[torch.Tensor], torch.Tensor]:
        state = {plain_name(name): value for name, value in read_state(reference.folder, self).items()}
        if "score.weight" not in state:
            raise CoremillError(f"{reference.location.name} is no forced aligner. Name one with `against`.")
        return partial(nn.functional.linear, weight=state["score.weight"], bias=state.get("score.bias"))

    def case(self, runner: Runner, inputs: Inputs) -> MakeCase:
        """Check the inputs, and return the maker of the case. It takes the start of a long recording."""
        longest, text = Aligner(runner).longest, inputs.text or "The keeper's log, of 1874."
        samples = sample_sound(longest // 2) if inputs.audio is None else read_clips(inputs.audio, longest)[0]
        ids = np.array(aligner_ids(runner, samples, text))
        markers = np.flatnonzero(ids == runner.manifest.recipe.time_id)
        check_fit(len(ids), runner.manifest.context, "The sound with the text")
        if not len(markers):
            raise CoremillError("The text has no words to time. Give some.")

        def make(reference: Reference) -> Case:
            vectors = _expected_audio_vectors(reference, samples)
            prompt = Tokens.of(ids).with_vectors(1, vectors)
            embeds = torch.from_numpy(reference.embedded(ids, prompt.vectors)["inputs_embeds"])
            with torch.no_grad(), reference.watching_layers() as layers:
                states = reference.model.get_decoder()(
                    inputs_embeds=embeds, use_cache=False
                ).last_hidden_state
            expected = Expected(self._head(reference)(states[0, markers]).numpy(), [out for (out,) in layers])
            return _AlignmentCase(samples, vectors, SequenceCase(prompt, [], expected))

        return make

    def check_prompt(self, runner: Runner, reference: Reference, adapter: PathLike | None) -> None:
        """Return None, as the aligner has no chat."""

    def notes(self, manifest: Manifest, inputs: Inputs) -> Iterator[str]:
        """Yield nothing, as both of its parts are always checked."""
        yield from ()


def _sinusoids(steps: int, width: int) -> torch.Tensor:
    angles = torch.arange(steps)[:, None] * 1e4 ** -(torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], 2).reshape(1, steps, width)


class ReferenceRouter(nn.Module):  # type: ignore[misc]
    """Mega-ASR's router in torch, with the checkpoint's parameter names. The defaults are the released sizes."""

    def __init__(self, bands: int = 80, width: int = 256, inner: int = 1024, positions: int = 850) -> None:
        super().__init__()

        def halving(channels: int, rows: int) -> list[nn.Module]:
            return [nn.Conv1d(channels, rows, 3, 2, 1), nn.BatchNorm1d(rows), nn.GELU(), nn.Identity()]

        self.frontend = nn.ModuleDict(
            {"conv": nn.Sequential(*halving(bands, width // 2), *halving(width // 2, width))}
        )
        self.pos_encoder = nn.Module()
        self.pos_encoder.register_buffer("pe", _sinusoids(positions, width))
        layer = nn.TransformerEncoderLayer(
            width, ROUTER_HEADS, inner, 0, "gelu", batch_first=True, norm_first=True
        )
        self.transformer = nn.TransformerEncoder(layer, 1, nn.LayerNorm(width), enable_nested_tensor=False)
        self.pooling = nn.ModuleDict({"query": nn.Linear(width, 1)})
        self.classifier = nn.Sequential(
            nn.Linear(width, width // 2), nn.GELU(), nn.Identity(), nn.Linear(width // 2, 2)
        )

    def probability(self, samples: Array) -> float:
        """Return the probability that the sound is degraded."""
        bands = self.frontend.conv[0].in_channels
        filters = audio_utils.mel_filter_bank(201, bands, 0, 8000, 16000, "slaney", "slaney")
        window, padded = audio_utils.window_function(400), np.pad(samples, (0, max(0, 400 - len(samples))))
        levels = audio_utils.spectrogram(
            padded, window, 400, 160, power=2, mel_filters=filters, log_mel="log10"
        )
        with torch.no_grad():
            x = self.eval().frontend.conv(torch.from_numpy((levels[None] + 4) / 4)).mT
            stored, steps = self.pos_encoder.pe, x.shape[1]
            positions = stored[:, :steps] if steps <= stored.shape[1] else _sinusoids(*x.shape[1:])
            x = self.transformer(x + positions)
            return float(self.classifier((self.pooling.query(x).softmax(1) * x).sum(1)).softmax(1)[0, 1])


def _load_router(path: Path) -> Callable[[Array], float]:
    try:
        state: Mapping[str, torch.Tensor] = load_file(path)
        inner, width = state["transformer.layers.0.linear1.weight"].shape
        bands = state["frontend.conv.0.weight"].shape[1]
        router = ReferenceRouter(bands, width, inner, state["pos_encoder.pe"].shape[1])
        router.load_state_dict(state)
    except Exception as error:  # torch raises many kinds
        raise CoremillError(
            f"{path} cannot be loaded as the router ({error!r}). Name the release with `against`."
        ) from error
    return router.probability


def _locate_release(manifest: Manifest, against: PathLike | None) -> Location:
    source = manifest.source
    require_known(None if against else source.model, "source", "against")
    try:
        return locate(against or source.model, None if against else source.revision, [ROUTER_FILE])
    except CoremillError as error:
        raise CoremillError(f"The source model cannot be had. {error} Name it with `against`.") from error


class MegaAsrFamily(Family):
    """Compares the router, and verifies each of its models as a bundle of its own."""

    def verify_routes(
        self,
        runner: Runner,
        audio: AudioSource | None,
        against: PathLike | None,
        verify: Callable[..., Report],
    ) -> Report:
        """Return the report of the first model that fails, or else of the last, with the router's figures."""
        folder, manifest = runner.folder, runner.manifest
        recipe: RouterRecipe = manifest.recipe
        sounds = [sample_sound(size * recipe.features.hop * 2 // 3) for size in recipe.windows]
        clips = sounds if audio is None else read_clips(audio, recipe.piece_samples)
        location = _locate_release(manifest, against)
        expected = _load_router(location.folder / ROUTER_FILE)
        gaps = [probability_of(runner, recipe, clip) - expected(clip) for clip in clips]
        errors = np.nan_to_num(np.abs(gaps), nan=np.inf)
        router = Comparison(
            "router's probability",
            float(errors.max()),
            float(errors.mean()),
            errors.tolist(),
            _ROUTER_LIMIT,
            is_apart=True,
        )
        # Without `against`, each route's manifest names its source.
        base = location.subfolder(BASE_FOLDER) if against else None
        adapters = None, location.subfolder(ADAPTER_FOLDER) if against else None
        reports = {
            route: verify(folder / route, against=base, adapter=lora)
            for route, lora in zip(manifest.routes, adapters, strict=True)
        }
        shown = next((route for route, report in reports.items() if not report.passed), manifest.routes[-1])
        report, (damaged, _) = reports[shown], check_files(folder, manifest)

        def with_router(stage: Stage) -> Stage:
            is_judged = stage.engine == runner.engine.name and not stage.measures_loss
            return replace(stage, comparisons=[*stage.comparisons, router]) if is_judged else stage

        verdicts = ", and ".join(f"{route} {each.verdict}" for route, each in reports.items())
        return replace(
            report,
            bundle=os.fspath(folder),
            reference=location.name,
            stages=list(map(with_router, report.stages)),
            notes=[f"Each model was verified: {verdicts}. The figures are those of {shown}.", *report.notes],
            damaged_files=damaged,
        )


FAMILIES = (Qwen3AsrFamily(), AlignerFamily(), MegaAsrFamily())
