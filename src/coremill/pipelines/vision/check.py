"""Verify vision-language models: the image embeddings, the caches after the prompt, and the logits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeGuard

import msgspec
import numpy as np
import torch
import transformers

from coremill.checks.verification.cases import REPLY_TOKENS, EncodedCase, SequenceCase
from coremill.checks.verification.family import Family, Inputs, MakeCase, random_frame
from coremill.checks.verification.reference.model import Expected, Reference, quiet
from coremill.errors import ContextFullError, CoremillError, without_warnings
from coremill.formats.manifest import Manifest
from coremill.formats.tensors import Array
from coremill.media.images import Page, read_page
from coremill.pipelines.vision.recipe import GridRecipe, TileRecipe, VisionRecipe
from coremill.pipelines.vision.run.views import (
    GridView,
    View,
    image_vectors,
    view_of,
    with_image,
)
from coremill.runtime.runner import Runner
from coremill.runtime.step import Tokens

_INSTRUCTION = "OCR this image to HTML."  # short, so that it fits a small context
_MOST_COMPARED = 4096  # patches. transformers holds all heads' scores, which for a page is 9 GB in each layer


@dataclass(frozen=True)
class ExpectedReading:
    """What transformers makes of a picture and its prompt."""

    vectors: Array
    tokens: list[int]  # greedy, and not stopping at an end token
    expected: Expected  # along the prompt, and each of `tokens` but the last


def _copy(tensor: Any) -> Array:
    return np.array(tensor.float().numpy())


def _memory(cache: Any) -> dict[str, Array]:
    memory = {}
    for number, layer in enumerate(cache.layers):
        held = {
            "keys": getattr(layer, "keys", None),
            "values": getattr(layer, "values", None),
            "conv_state": getattr(layer, "conv_states", {}).get(0),
            "recurrent_state": getattr(layer, "recurrent_states", {}).get(0),
        }
        memory.update({f"{kind}_{number}": _copy(value) for kind, value in held.items() if value is not None})
    return memory


def _is_capped(recipe: VisionRecipe) -> TypeGuard[GridRecipe]:
    return isinstance(recipe, GridRecipe) and recipe.patches > _MOST_COMPARED


def _compared_view(page: Page, recipe: VisionRecipe) -> View:
    """Resize a page as the bundle does, but to no more patches than the reference can take."""
    if not _is_capped(recipe):
        return view_of(page, recipe)
    with without_warnings():  # the report has a note
        return replace(
            GridView.of(page, msgspec.structs.replace(recipe, patches=_MOST_COMPARED)), recipe=recipe
        )


def _prompt_ids(runner: Runner, page: Page, view: View, instruction: str | None) -> list[int]:
    manifest = runner.manifest
    if manifest.text.tokenizer is None and instruction is None:
        before, after = random_frame(manifest, view.recipe.image_id)
        ids = before + [view.recipe.image_id] * view.vector_count + after
    else:
        ids = view.prompt_ids(runner.tokenizer, _INSTRUCTION if instruction is None else instruction)
    if len(ids) > manifest.context:
        raise ContextFullError(
            f"{page.name} and its prompt make {len(ids)} tokens, and this bundle takes {manifest.context}. "
            "Use a smaller image, or convert again with a larger `context`."
        )
    return ids


class VisionFamily(Family):
    """Verifies a vision-language model on a picture, or its decoder alone on text."""

    medium = "image"

    def image_inputs(self, reference: Reference, page: Page, view: View, ids: torch.Tensor) -> dict[str, Any]:
        """Return the model inputs that transformers' own preprocessor makes of the picture."""
        raise NotImplementedError

    def read(
        self, reference: Reference, page: Page, view: View, ids: Sequence[int], steps: int
    ) -> ExpectedReading:
        """Run the reference on a picture and its prompt, and then for `steps` greedy tokens."""
        model, prompt = reference.model, torch.tensor([list(ids)])
        with torch.no_grad(), quiet(), reference.watching_layers() as layers:
            try:
                prepared = self.image_inputs(reference, page, view, prompt)
                inputs = {name: torch.as_tensor(values) for name, values in prepared.items()}
            except Exception as error:  # transformers raises many kinds
                raise CoremillError(
                    f"transformers cannot prepare {page.name} for {reference.location.name}: {error}. Check the "
                    "model's preprocessor_config.json, or try another image."
                ) from error
            try:
                output = model(input_ids=prompt, use_cache=True, **inputs)
                encoded = output.image_outputs
                parts = encoded.pooler_output, *(getattr(encoded, "deepstack_features", None) or ())
                vectors = _copy(torch.cat([torch.cat(list(part)) for part in parts], dim=1))
            except (ValueError, RuntimeError, AttributeError, TypeError) as error:
                raise CoremillError(
                    f"{reference.location.name} does not read {page.name} as this bundle does: {error}. "
                    "Check that it is the bundle's source."
                ) from error
            memory, logits = _memory(output.cache), [_copy(output.logits[0])]
            tokens = [int(logits[-1][-1].argmax())]
            for _ in range(steps):
                output = model(input_ids=torch.tensor([tokens[-1:]]), cache=output.cache, use_cache=True)
                logits.append(_copy(output.logits[0]))
                tokens.append(int(logits[-1][-1].argmax()))
        expected = Expected(np.concatenate(logits), list(map(np.concatenate, layers)), memory)
        return ExpectedReading(vectors, tokens, expected)

    def case(self, runner: Runner, inputs: Inputs) -> MakeCase:
        """Check the inputs, and return the maker of the case."""
        if inputs.image is None:
            return super().case(runner, inputs)
        page = read_page(inputs.image)
        view = _compared_view(page, runner.manifest.recipe)
        ids = _prompt_ids(runner, page, view, inputs.text)

        def make(reference: Reference) -> EncodedCase:
            steps = min(REPLY_TOKENS, runner.manifest.context - len(ids))
            reading, prompt = self.read(reference, page, view, ids, steps), Tokens.of(ids)
            return EncodedCase(
                "image vectors",
                partial(image_vectors, view=view),
                reading.vectors,
                partial(with_image, prompt, view),
                SequenceCase(prompt, reading.tokens[:-1], reading.expected),
            )

        return make

    def notes(self, manifest: Manifest, inputs: Inputs) -> Iterator[str]:
        """Yield a note if the vision encoder was not checked, or not at its full size."""
        if inputs.image is None:
            yield "The vision package was not checked. Give an `image` for that."
        elif _is_capped(manifest.recipe):
            yield f"A picture is compared at up to {_MOST_COMPARED:,} patches, to bound the reference's memory."


class Idefics3Family(VisionFamily):
    """Idefics3 and SmolVLM."""

    def is_bundle(self, manifest: Manifest) -> bool:
        """Whether the bundle reads pictures in tiles."""
        return isinstance(manifest.recipe, TileRecipe)

    def image_inputs(self, reference: Reference, page: Page, view: View, ids: torch.Tensor) -> dict[str, Any]:
        """Return the model inputs that transformers' own preprocessor makes of the picture."""
        return dict(transformers.Idefics3ImageProcessorPil.from_pretrained(reference.folder)(page.picture))


class Qwen35Family(VisionFamily):
    """Qwen3.5 with its vision tower, and Qwen3-VL."""

    def is_bundle(self, manifest: Manifest) -> bool:
        """Whether the bundle reads a picture as one grid."""
        return isinstance(manifest.recipe, GridRecipe)

    def image_inputs(self, reference: Reference, page: Page, view: View, ids: torch.Tensor) -> dict[str, Any]:
        """Return transformers' inputs, at the bundle's picture size if it cannot take the preprocessor's."""
        assert isinstance(view, GridView)
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(reference.folder)
        inputs = processor(page.picture) if view.is_natural else processor(view.picture, do_resize=False)
        return {**inputs, "mm_token_type_ids": (ids == view.recipe.image_id).int()}


FAMILIES = (Idefics3Family(), Qwen35Family())
