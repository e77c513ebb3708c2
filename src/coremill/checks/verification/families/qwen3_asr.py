"""Qwen3-ASR: a recording's vectors, and the logits of a prompt that holds them."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from coremill.checks.verification.cases import Case, EncodedCase, SequenceCase, WindowedCase
from coremill.checks.verification.families.text import Family, Inputs, MakeCase, random_frame, read_clips
from coremill.checks.verification.reference.model import Reference
from coremill.errors import ContextFullError, CoremillError
from coremill.formats.manifest import Manifest, Settings
from coremill.formats.manifest.recipes import AUDIO, AudioRecipe
from coremill.formats.models.qwen3_asr import FEATURES, FRAMES_PER_VECTOR, PROMPT
from coremill.formats.tensors import Array
from coremill.media.audio import RATE
from coremill.runtime.runner import Runner
from coremill.runtime.step import Tokens, fill_placeholders
from coremill.tasks.transcribe.encoding import audio_recipe, audio_vectors
from coremill.tasks.transcribe.prompts import prompt_around


def _without_thinker(config: dict[str, Any]) -> dict[str, Any]:
    """The original release's config, for which transformers has no mapping, in transformers' own layout."""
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
    """Through transformers' own front end too."""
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
    medium = "audio"

    def is_source(self, folder: Path, model_type: str) -> bool:
        return model_type == "qwen3_asr"

    def is_bundle(self, manifest: Manifest) -> bool:
        return isinstance(manifest.settings.audio, AudioRecipe)

    def own_config(self, config: dict[str, Any]) -> dict[str, Any]:
        return _without_thinker(config) if "thinker_config" in config else config

    def own_name(self, name: str) -> str:
        return name.replace("audio_tower.proj", "multi_modal_projector.linear_")

    def case(self, runner: Runner, inputs: Inputs) -> MakeCase:
        """A recording that is longer than the context is checked in segments."""
        if inputs.audio is None:
            return super().case(runner, inputs)
        manifest, recipe = runner.manifest, audio_recipe(runner.manifest)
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
            tokens = Tokens.of(
                [*before, *[recipe.audio_id] * recipe.vectors_of_samples(len(samples)), *after]
            )
            splice = partial(fill_placeholders, tokens, recipe.audio_id, source="audio encoder")
            sequence = SequenceCase.of(reference, splice(vectors), manifest.context)
            if AUDIO not in manifest.plans:  # a lone decoder gets the reference's vectors
                return sequence
            return EncodedCase(
                "audio vectors", partial(audio_vectors, samples=samples), vectors, splice, sequence
            )

        return lambda reference: WindowedCase([segment(reference, clip) for clip in clips])

    def notes(self, manifest: Manifest, inputs: Inputs) -> Iterator[str]:
        if AUDIO in manifest.plans and inputs.audio is None:
            yield "The audio package was not checked. Give a recording as `audio` for that."
        if AUDIO not in manifest.plans and inputs.audio is not None:
            yield "This package has no audio encoder, so it was given transformers' vectors."

    def lone_settings(self, reference: Reference) -> Settings | None:
        config = reference.model.config
        if config.model_type != "qwen3_asr":  # its decoder, saved alone
            return None
        audio, chunk = config.audio_config, 2 * config.audio_config.n_window
        sizes = config.audio_token_id, audio.num_mel_bins, chunk, audio.n_window_infer // chunk
        return Settings(audio=AudioRecipe(*sizes, FRAMES_PER_VECTOR, FEATURES, PROMPT))
