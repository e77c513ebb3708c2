"""The source model as transformers runs it, in fp32 on the CPU."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers

from coremill.checks.verification.reference.quirks import Quirks, State
from coremill.checks.verification.reference.source_weights import (
    QUANTIZATION_KEYS,
    link_clean_copy,
    needs_translating,
    read_state,
    stored_vocabulary,
)
from coremill.errors import CoremillError
from coremill.formats.manifest import Source
from coremill.formats.manifest.origins import require_known
from coremill.formats.tensors import Array
from coremill.formats.tensors.safetensors_file import plain_name
from coremill.registry import all_hooks
from coremill.utils.files import PathLike
from coremill.utils.hub import Location, locate


@dataclass(frozen=True)
class Expected:
    """The reference's results for one sequence."""

    logits: Array  # [tokens, vocabulary]
    layers: list[Array]  # each block's output, [tokens, width]
    memory: Mapping[str, Array] = field(default_factory=dict)  # after the prompt, by `memory` role's key


@contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' warnings and progress bars in the block."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


class Reference:
    """The source model in transformers. `extra` inputs are its own keywords, such as `pixel_values`, as arrays."""

    def __init__(self, model: Any, location: Location, files: TemporaryDirectory[str]) -> None:
        self.model = model.eval()
        self.location = location
        self.folder = Path(files.name)  # what transformers reads
        weakref.finalize(self, files.cleanup)

    @contextmanager
    def watching_layers(self) -> Iterator[list[list[Array]]]:
        """Yield a list for each layer, which collects its output [tokens, width] in each call within the block."""
        stack = self.model.get_decoder()
        layers = (
            stack.layers
            if hasattr(stack, "layers")
            else next(each for each in stack.modules() if isinstance(each, torch.nn.ModuleList))
        )
        outputs: list[list[Array]] = [[] for _ in layers]

        def keep(calls: list[Array], module: Any, inputs: Any, output: Any) -> None:
            calls.append((output[0] if isinstance(output, tuple) else output)[0].float().numpy())

        hooks = [
            layer.register_forward_hook(partial(keep, calls))
            for layer, calls in zip(layers, outputs, strict=True)
        ]
        try:
            yield outputs
        finally:
            for hook in hooks:
                hook.remove()

    def run(self, ids: Array, extra: Mapping[str, Array] | None = None) -> Expected:
        """Return the logits and each layer's output for token ids."""
        with torch.no_grad(), quiet(), self.watching_layers() as layers:
            logits = self.model(**_as_tensors(ids, extra), use_cache=False).logits[0].numpy()
        return Expected(logits, [output for (output,) in layers])

    def final_states(self, ids: Array) -> Array:
        """Return the hidden states [tokens, width] after the last norm and before any head."""
        with torch.no_grad(), quiet():
            output = self.model.get_decoder()(**_as_tensors(ids, None), use_cache=False)
        return np.asarray(output.last_hidden_state[0].numpy())

    def greedy(self, ids: Array, count: int, extra: Mapping[str, Array] | None = None) -> list[int]:
        """Generate exactly `count` greedy tokens, with none of the checkpoint's own sampling settings."""
        self.model.generation_config = transformers.GenerationConfig(max_new_tokens=count, do_sample=False)
        prompt_length = 0 if "inputs_embeds" in (extra or {}) else len(ids)  # only ids are echoed
        with torch.no_grad(), quiet():
            return list(self.model.generate(**_as_tensors(ids, extra))[0, prompt_length:].tolist())

    def embedded(self, ids: Array, vectors: Mapping[int, Array]) -> dict[str, Array]:
        """Return the `extra` inputs that put `vectors` in the place of those tokens' embeddings."""
        if not vectors:
            return {}
        rows = self.model.get_input_embeddings()(torch.as_tensor(ids)).detach().numpy()
        for index, vector in vectors.items():
            rows[index] = vector
        return {"inputs_embeds": rows[None]}


def _as_tensors(ids: Array, extra: Mapping[str, Array] | None) -> dict[str, Any]:
    inputs = {"input_ids": np.asarray(ids)[None], **(extra or {})}
    if "inputs_embeds" in inputs:
        del inputs["input_ids"]
    return {name: torch.as_tensor(values) for name, values in inputs.items()}


def locate_source(source: Source, against: PathLike | None) -> Location:
    """Find or download the checkpoint that `against` names, or else the bundle's own source."""
    if against is None and not source.model:
        raise CoremillError("This bundle does not say what it was made from. Name its source with `against`.")
    require_known(None if against else source.model, "source", "against")
    model, revision = (source.model, source.revision) if against is None else (against, None)
    try:
        own = (name for families in all_hooks("families") for each in families for name in each.source_files)
        wanted = ["*.json", "*.jinja", "merges.txt", "model*.safetensors", *own]
        location = locate(model, revision, wanted, skipped=["*/*"])
        if not any(location.folder.glob("*.safetensors")):
            location.fetch(["pytorch_model*.bin"])
        return location
    except CoremillError as error:
        raise CoremillError(f"The source model cannot be had. {error} Name it with `against`.") from error


def _generating_class(config: Any) -> Any:
    if getattr(config, "is_encoder_decoder", False):  # as a causal model, only its decoder would load
        return transformers.AutoModelForSpeechSeq2Seq
    for automatic in (transformers.AutoModelForMultimodalLM, transformers.AutoModelForCausalLM):
        if type(config) in automatic._model_mapping:
            return automatic
    raise ValueError(f"{config.model_type} is not a generating model")


def _from_pretrained(source: Any, config: Any, automatic: Any, **options: Any) -> Any:
    automatic = automatic or _generating_class(config)
    model, loading = automatic._model_mapping[type(config)].from_pretrained(
        source,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
        **options,
    )
    # The pooler is never read.
    if missing := sorted(key for key in loading["missing_keys"] if not key.startswith("pooler.")):
        raise ValueError(f"it lacks {missing[0]}, which would be left random")
    return model


def _from_state(config: Any, state: State, quirks: Quirks, automatic: Any) -> Any:
    """Load a model from float32 tensors under any library's prefixes, with convolutions in either axis order."""
    with torch.device("meta"):
        wanted = (automatic or _generating_class(config)).from_config(config).state_dict()
    names, fitted = {quirks.own_name(plain_name(name)): name for name in wanted}, {}
    for stored, tensor in state.items():
        name = names.get(quirks.own_name(plain_name(stored)), stored)
        if name in wanted and tensor.ndim > 2 and tensor.shape != wanted[name].shape:
            tensor = tensor.movedim(-1, 1).contiguous()  # MLX keeps the channels last
        fitted[name] = tensor
    return _from_pretrained(None, config, automatic, state_dict=fitted)


def _without_quantization(config: Any, state: State, quirks: Quirks) -> Any:
    """Return the config of the model that `state` holds. mlx-lm drops the towers, but keeps the config's name."""
    text = config.get_text_config()
    for section in (config, text):
        for key in QUANTIZATION_KEYS:
            vars(section).pop(key, None)
    has_towers = any(word in name for name in state for word in ("visual", "vision", "audio"))
    if has_towers and not quirks.unused_modules:
        return config
    if hasattr(config, "tie_word_embeddings"):
        text.tie_word_embeddings = config.tie_word_embeddings
    return text


def load_model(location: Location, quirks: Quirks, automatic: Any = None) -> Reference:
    """Load a checkpoint in transformers, in fp32, dequantising it first if need be. By default, to generate."""
    files = TemporaryDirectory(prefix="coremill-")
    folder = Path(files.name)
    try:
        link_clean_copy(location.folder, folder, quirks)
        with quiet():
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            text = config.get_text_config()
            text.vocab_size = stored_vocabulary(folder) or text.vocab_size
            if needs_translating(folder, quirks):
                state = read_state(folder, quirks)
                model = _from_state(_without_quantization(config, state, quirks), state, quirks, automatic)
            else:
                model = _from_pretrained(folder, config, automatic)
    except Exception as error:  # transformers raises many kinds
        files.cleanup()
        raise CoremillError(f"transformers cannot load {location.name} as the reference: {error}") from error
    return Reference(model, location, files)
