"""Verify embedders, rerankers and classifiers: the bundle pads each text, and the reference runs it alone."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import normalizers

from coremill.checks.metrics import Comparison, compare_vectors
from coremill.checks.report.results import PromptCheck
from coremill.checks.verification.cases import Measured, SequenceCase
from coremill.checks.verification.family import SAMPLE, Family, Inputs, MakeCase
from coremill.checks.verification.prompt import load_source_tokenizer
from coremill.checks.verification.reference.model import Expected, Reference, quiet
from coremill.errors import CoremillError
from coremill.formats.manifest import Manifest
from coremill.formats.tensors import Array
from coremill.pipelines.embed.recipe import ScoreRecipe
from coremill.pipelines.embed.run.passes import EncodedText, TextEncoder
from coremill.pipelines.embed.run.scoring import PairEncoder
from coremill.runtime.runner import Runner
from coremill.runtime.step import Tokens, common_prefix
from coremill.utils.files import PathLike, inside, read_json, read_json_object

_MOST_TEXTS = 256
_SHORT_TEXTS = [
    "",
    "Why?",
    "In 1874, the keeper's CAFÉ (灯台) had  112 steps.",
    "Маяк. المنارة. Φάρος. 등대.",
]
_QUERY = "When was the lighthouse built?"

Step = Callable[[torch.Tensor], torch.Tensor]


def _lines(given: str) -> list[str]:
    lines = given.split("\n")
    if len(lines) > _MOST_TEXTS:
        raise CoremillError(f"The text has {len(lines)} lines, and verify takes up to {_MOST_TEXTS}.")
    return lines


def _texts(embedder: TextEncoder, given: str | None) -> list[EncodedText]:
    """Tokenize the caller's lines, or else samples: several scripts, each length filled, and mostly padding."""
    prompt = embedder.choose_prompt(None, None)
    if given is not None:
        texts = [window for line in _lines(given) for window, _ in embedder.windows(line, prompt)]
    else:
        longest = embedder.windows(SAMPLE * (1 + embedder.limit // 100), prompt, truncate=True)[0][0]
        trailing = embedder.recipe.trailing_ids
        lengths = sorted(embedder.lengths.values())
        counts = [count - len(trailing) for count in (*lengths, *(length + 1 for length in lengths[-2:-1]))]
        texts = [embedder.windows(text, prompt, truncate=True)[0][0] for text in _SHORT_TEXTS]
        texts += [EncodedText([*longest.ids[:count], *trailing], longest.first_pooled) for count in counts]
    texts = [text for text in texts if len(text.ids) > text.first_pooled]
    if not texts:
        raise CoremillError("The text has no tokens to compare. Give a longer one.")
    return texts


def _dense(folder: Any, config: dict[str, Any]) -> Step:
    if (file := folder / "model.safetensors").exists():
        state = load_file(file)
    else:
        state = torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
    weight, bias = state["linear.weight"].float(), state.get("linear.bias", torch.zeros(1)).float()
    activation = getattr(torch.nn, config.get("activation_function", "Tanh").rpartition(".")[2])()
    return lambda x: activation(weight @ x + bias)


def _modules(reference: Reference, pooling: str) -> tuple[str, list[Step]]:
    """Return the source's pooling and the steps after it. A bare model has the `pooling` that is given."""
    location, steps = reference.location, list[Step]()
    listed = location.folder / "modules.json"
    for module in read_json(listed) if listed.exists() else ():
        kind, path = module["type"].rpartition(".")[2], module["path"]
        if kind in ("Pooling", "Dense"):
            location.fetch([f"{path}/*"])
            folder = inside(location.folder, path, listed)
            config = read_json_object(folder / "config.json")
        if kind == "Pooling":
            flags = [key for key, value in config.items() if value is True]
            named = json.dumps(config.get("pooling_mode") or flags)
            pooling = "first" if "cls" in named else "last" if "lasttoken" in named else "mean"
        elif kind == "Dense":
            steps.append(_dense(folder, config))
        elif kind == "Normalize":
            steps.append(lambda x: torch.nn.functional.normalize(x, dim=0))
    return pooling, steps


@dataclass(frozen=True)
class _TextsCase:
    texts: list[EncodedText]
    sequences: list[SequenceCase]
    expected: Array

    def measure(self, runner: Runner, limit: float | None) -> Measured:
        embedder = TextEncoder(runner)
        ours = np.stack([embedder.pooled(text) for text in self.texts])
        if runner.manifest.recipe.normalize:
            with np.errstate(invalid="ignore"):
                ours /= np.linalg.norm(ours, axis=1, keepdims=True)
        return Measured([compare_vectors("vectors", ours, self.expected, limit)], self.sequences)


def _case(reference: Reference, embedder: TextEncoder, texts: list[EncodedText]) -> _TextsCase:
    try:
        pooling, steps = _modules(reference, embedder.recipe.pooling)
    except (AttributeError, KeyError, OSError, TypeError) as error:
        raise CoremillError(f"The modules of {reference.location.name} cannot be read: {error!r}.") from error
    sequences, vectors = [], []
    for text in texts:
        with reference.watching_layers() as layers:
            states = torch.from_numpy(reference.final_states(np.array(text.ids)))[text.first_pooled :]
        vector = {"mean": states.mean(0), "first": states[0], "last": states[-1]}[pooling]
        for step in steps:
            vector = step(vector)
        vectors.append(vector.numpy())
        expected = Expected(vectors[-1], [out for (out,) in layers])
        sequences.append(SequenceCase(Tokens.of(text.ids), [], expected))
    if len(vectors[0]) != embedder.recipe.width:
        raise CoremillError(
            f"{reference.location.name} makes vectors of {len(vectors[0])} numbers and the bundle of "
            f"{embedder.recipe.width}, so it is not this bundle's source. Name the right one with `against`."
        )
    return _TextsCase(texts, sequences, np.stack(vectors))


class EmbeddingFamily(Family):
    """Verifies an embedding model's vectors and its tokenization."""

    has_logits = False
    source_files = ("vocab.txt",)

    def model_class(self, manifest: Manifest) -> Any:
        """Return the class that loads the source with no head."""
        return transformers.AutoModel

    def case(self, runner: Runner, inputs: Inputs) -> MakeCase:
        """Check the inputs, and return the maker of the case."""
        embedder = TextEncoder(runner)
        texts = _texts(embedder, inputs.text)
        return lambda reference: _case(reference, embedder, texts)

    def check_prompt(self, runner: Runner, reference: Reference, adapter: PathLike | None) -> PromptCheck:
        """Compare the bundle's token ids for some texts with those that transformers makes."""
        embedder = TextEncoder(runner)
        texts = [*_SHORT_TEXTS, SAMPLE * (1 + embedder.limit // 100)]
        try:
            with quiet():
                tokenizer = load_source_tokenizer(transformers.AutoTokenizer, reference, adapter)
                settings = map(read_json_object, reference.folder.glob("sentence_*_config.json"))
                if any(each.get("do_lower_case") for each in settings):
                    backend = tokenizer.backend_tokenizer
                    own = [] if backend.normalizer is None else [backend.normalizer]
                    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
                expected = tokenizer(texts, truncation=True, max_length=embedder.limit)["input_ids"]
        except Exception as error:  # transformers raises many kinds
            return PromptCheck(None, f"The texts' ids were not compared, as transformers made none: {error}")
        for text, theirs in zip(texts, expected, strict=True):
            ours = embedder.encode(text, truncate=True)
            if ours != theirs:
                first = common_prefix(ours, theirs)
                return PromptCheck(
                    False,
                    f"The ids of {text[:40]!r} depart at position {first}: the bundle has {ours[first : first + 4]}, "
                    f"and transformers {theirs[first : first + 4]}. The tokenizer is not the source's.",
                )
        return PromptCheck(
            True, f"The ids of {len(texts)} texts, one of them cut, are those that transformers makes."
        )


@dataclass(frozen=True)
class _ScoresCase:
    texts: list[EncodedText]
    sequences: list[SequenceCase]
    expected: Array

    def measure(self, runner: Runner, limit: float | None) -> Measured:
        encoder = TextEncoder(runner)
        ours = np.stack([encoder.pooled(text) for text in self.texts])
        errors = np.nan_to_num(np.abs(ours - self.expected), nan=np.inf, posinf=np.inf)
        # A few logits may all lie close together, so their size sets the scale, and not their spread.
        scale = max(1.0, float(np.abs(self.expected).max()))
        relative = (errors.max(axis=1) / scale).tolist()
        return Measured(
            [Comparison("scores", float(errors.max()), float(errors.mean()), relative, limit)], self.sequences
        )


def _answer_ids(reference: Reference) -> list[int]:
    """Return the ids of yes and of any no, as sentence-transformers finds them."""
    location = reference.location
    listed = location.folder / "modules.json"
    for module in read_json(listed) if listed.exists() else ():
        if module["type"].endswith(".LogitScore"):
            location.fetch([f"{module['path']}/*"])
            config = read_json_object(inside(location.folder, module["path"], listed) / "config.json")
            return [config[key] for key in ("true_token_id", "false_token_id") if config.get(key) is not None]
    return list(
        transformers.AutoTokenizer.from_pretrained(reference.folder).convert_tokens_to_ids(["yes", "no"])
    )


def _scores_case(reference: Reference, recipe: ScoreRecipe, texts: list[EncodedText]) -> _ScoresCase:
    answers, sequences = [] if recipe.labels else _answer_ids(reference), []
    for text in texts:
        types = np.arange(len(text.ids))[None] >= (text.first_typed or 0)
        extra = {} if text.first_typed is None else {"token_type_ids": types.astype(np.int64)}
        expected = reference.run(np.array(text.ids), extra)
        if answers:
            yes, *no = expected.logits[-1, answers]
            expected = Expected(np.array([yes - sum(no)]), expected.layers)
        if len(expected.logits) != recipe.width:
            raise CoremillError(
                f"{reference.location.name} has {len(expected.logits)} labels and the bundle {recipe.width}, so it "
                "is not this bundle's source. Name the right one with `against`."
            )
        sequences.append(SequenceCase(Tokens.of(text.ids), [], expected))
    return _ScoresCase(texts, sequences, np.stack([each.expected.logits for each in sequences]))


class ScoringFamily(EmbeddingFamily):
    """Verifies the logits of a reranker or a classifier, and its tokenization."""

    def is_bundle(self, manifest: Manifest) -> bool:
        """Return whether the bundle gives scores."""
        return isinstance(manifest.recipe, ScoreRecipe)

    def model_class(self, manifest: Manifest) -> Any:
        """Return the class of a classifier, or None for a decoder that answers yes or no."""
        return transformers.AutoModelForSequenceClassification if manifest.recipe.labels else None

    def case(self, runner: Runner, inputs: Inputs) -> MakeCase:
        """Check the inputs, and return the maker of the case. A reranker's texts are the documents for one query."""
        encoder, recipe = TextEncoder(runner), runner.manifest.recipe
        if recipe.pair is None:
            texts = _texts(encoder, inputs.text)
        else:
            pairs = PairEncoder(runner, _QUERY, encoder.choose_prompt(None, None), truncate=True)
            samples = [
                *_SHORT_TEXTS,
                *((SAMPLE * length)[: 3 * length] for length in encoder.lengths.values()),
            ]
            documents = samples if inputs.text is None else _lines(inputs.text)
            texts = [pairs.windows(document)[0] for document in documents]
        return lambda reference: _scores_case(reference, recipe, texts)


FAMILIES = (ScoringFamily(), EmbeddingFamily())
