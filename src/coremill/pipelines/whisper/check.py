"""Verify Whisper: what its encoder hands to the decoder, and the logits of transformers' own transcript."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from coremill.checks.metrics import compare
from coremill.checks.verification.cases import REPLY_TOKENS, Case, Measured, SequenceCase, WindowedCase
from coremill.checks.verification.family import Family, Inputs, MakeCase, read_clips, sample_sound
from coremill.checks.verification.reference.model import Expected, Reference, quiet
from coremill.errors import ContextFullError, CoremillError
from coremill.formats.manifest import Manifest
from coremill.formats.manifest.recipes import AUDIO, ENCODED
from coremill.formats.tensors import Array
from coremill.media.audio import RATE
from coremill.pipelines.whisper.recipe import WhisperRecipe
from coremill.pipelines.whisper.run.decoding import padded_inputs
from coremill.runtime.runner import Runner
from coremill.runtime.step import Tokens

_MOST_TOKENS = 96  # of a window's transcript: more than a prefill block


def _by_vector(results: Mapping[str, Array]) -> Array:
    """Return the encoder's output, or every layer's keys and values side by side, as [vectors, values]."""
    if ENCODED in results:
        return np.asarray(results[ENCODED][0, :, 0].T, np.float32)
    parts = (heads[0].swapaxes(0, 1).reshape(heads.shape[2], -1) for heads in results.values())
    return np.hstack(list(parts), dtype=np.float32)


@dataclass(frozen=True)
class _HeardCase:
    recipe: WhisperRecipe
    samples: Array
    encoded: Array
    keys_and_values: Array
    sequence: SequenceCase

    def measure(self, runner: Runner, limit: float | None) -> Measured:
        given = runner.run_encoder(AUDIO, padded_inputs(self.recipe, self.samples))
        ours, expected = _by_vector(given), self.encoded if ENCODED in given else self.keys_and_values
        # A few vectors are unstable: rounding only transformers' input to fp16 moves them 100 times as far as the rest.
        rows = self.recipe.vectors // math.gcd(self.recipe.vectors, round(1 / self.recipe.vector_seconds))
        heard = compare("audio vectors, by second", ours, expected.reshape(rows, -1), limit)
        heard = replace(heard, is_decoder_input=True)
        if not np.isfinite(ours).all():
            return Measured([heard])
        sequence = replace(self.sequence, prompt=replace(self.sequence.prompt, given=given))
        decoded = sequence.measure(runner, limit)
        return replace(decoded, comparisons=[heard, *decoded.comparisons])


def _transcript(
    model: Any, encoded: Any, recipe: WhisperRecipe, earlier: list[int], context: int
) -> tuple[list[int], int]:
    """Return the ids of the prompt and of a greedy, unconstrained reply, and the prompt's length."""

    def step(ids: list[int], cache: Any = None) -> Any:
        return model(
            encoder_outputs=(encoded,), decoder_input_ids=torch.tensor([ids]), cache=cache, use_cache=True
        )

    scores = step([recipe.tokens.start]).logits[0, -1]
    language = max(recipe.languages, key=lambda code: float(scores[recipe.languages[code].id or 0]))
    ids = [*earlier, *recipe.opening(language, False, False)]
    length, output = len(ids), step(ids)
    while len(ids) < min(context, length + _MOST_TOKENS) and ids[-1] != recipe.tokens.end:
        ids.append(int(output.logits[0, -1].argmax()))
        if len(ids) < context:
            output = step(ids[-1:], output.cache)
    return ids, length


def _window_case(
    reference: Reference, recipe: WhisperRecipe, earlier: list[int], context: int, samples: Array
) -> Case:
    model = reference.model
    if model.config.model_type != "whisper":
        raise CoremillError(f"{reference.location.name} is not a Whisper. Name the source with `against`.")
    extractor = transformers.WhisperFeatureExtractor(model.config.num_mel_bins)
    length = 2 * model.config.max_source_positions * extractor.hop_length
    features = extractor(samples, sampling_rate=RATE, max_length=length, return_tensors="pt").input_features
    with torch.no_grad(), quiet():
        encoded = model.get_encoder()(features).last_hidden_state
        ids, opening = _transcript(model, encoded, recipe, earlier, context)
        with reference.watching_layers() as layers:
            logits = model(
                encoder_outputs=(encoded,), decoder_input_ids=torch.tensor([ids]), use_cache=False
            ).logits
        attentions = (layer.encoder_attn for layer in model.get_decoder().layers)
        projected = torch.cat(
            [part(encoded[0]) for each in attentions for part in (each.k_proj, each.v_proj)], 1
        )
    split = max(opening, len(ids) - REPLY_TOKENS)
    expected = Expected(logits[0].numpy(), [o for (o,) in layers])
    sequence = SequenceCase(Tokens.of(ids[:split]), ids[split:], expected)
    return _HeardCase(recipe, samples, encoded[0].numpy(), projected.numpy(), sequence)


class WhisperFamily(Family):
    """Verifies Whisper on a recording, or on made-up sound."""

    medium = "audio"

    def is_source(self, folder: Path, model_type: str) -> bool:
        """Whether the checkpoint is a Whisper."""
        return model_type == "whisper"

    def case(self, runner: Runner, inputs: Inputs) -> MakeCase:
        """Check the inputs, and return the maker of a case for each window of sound."""
        recipe, context = runner.manifest.recipe, runner.manifest.context
        assert isinstance(recipe, WhisperRecipe)
        earlier = []
        if inputs.text:
            earlier = [recipe.tokens.previous, *runner.tokenizer.encode_without_tags(f" {inputs.text}")]
        needed = len(earlier) + len(recipe.opening(next(iter(recipe.languages)), False, False))
        if needed > context:
            raise ContextFullError(f"The prompt has {needed} tokens, but this bundle's context is {context}.")
        window = recipe.window_samples
        clips = [sample_sound(window // 2)] if inputs.audio is None else read_clips(inputs.audio, window)
        return lambda reference: WindowedCase(
            [_window_case(reference, recipe, earlier, context, clip) for clip in clips]
        )

    def notes(self, manifest: Manifest, inputs: Inputs) -> Iterator[str]:
        """Yield a note if the sound was made up."""
        if inputs.audio is None:
            yield "The sound was made up, and has no words. Give a recording as `audio` to check on speech."


FAMILIES = (WhisperFamily(),)
