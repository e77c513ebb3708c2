"""Qwen3's forced aligner: its head of time classes, and the `aligner` layout, which reads a prompt in one pass."""

from dataclasses import dataclass

import msgspec

from coremill.builder.checkpoint import Checkpoint, Config
from coremill.builder.graph import Tensor
from coremill.builder.layers.linear import Linear, to_rows
from coremill.builder.layouts.bundle import BundleBuilder, Layout, checked_prefix
from coremill.builder.layouts.caches import NoCache
from coremill.builder.layouts.chunks import (
    ScaledHiddenLink,
    build_pass,
    choose_chunks,
    core_package,
    wanted_after,
)
from coremill.builder.layouts.components import add_component
from coremill.builder.layouts.contexts import PortContext
from coremill.builder.layouts.ports import Ports
from coremill.builder.options import ConvertOptions
from coremill.builder.readers import read_linear
from coremill.errors import CoremillError, OptionError, UnsupportedError
from coremill.formats.manifest import Plan
from coremill.formats.tokenizer import NO_TOKENIZER_CURE, TOKENIZER_NAME, has_tokenizer, load_tokenizer
from coremill.pipelines.qwen3_asr.recipe import TIME_CLASSES, AlignerRecipe, AudioRecipe

_SHORTEST = 64  # tokens, which hold a second of sound with its words
_FRAMING = "<|audio_start|>", "<|audio_end|>"


@dataclass(frozen=True)
class TimeHead:
    """Scores each time at which a word may start or end."""

    project: Linear
    time_id: int
    class_milliseconds: float

    def __call__(self, x: Tensor) -> Tensor:
        return to_rows(self.project(x))


def read_time_head(checkpoint: Checkpoint, thinker: Config, width: int) -> TimeHead:
    """Read the head. The original release stores it as `lm_head`, and transformers as `score`."""
    config, weights = checkpoint.config, checkpoint.weights
    if weights.has("score.weight"):
        name, classes = "score", len(config.section("id2label").values) if config.has("id2label") else 2
    else:
        name, classes = "lm_head", thinker.size("classify_num")
    project = read_linear(weights / name, classes, width, config.flag("token_classification_bias"))
    processor = checkpoint.folder / "processor_config.json"  # where transformers keeps the time of a class
    timing = (
        Config.read(processor) if processor.exists() and not config.has("timestamp_segment_time") else config
    )
    time_id = config.integer("timestamp_token_id", thinker.integer("timestamp_token_id", 151705))
    return TimeHead(project, time_id, timing.number("timestamp_segment_time", 80))


def _framing_ids(bundle: BundleBuilder, head: TimeHead) -> list[int]:
    if not (bundle.folder and has_tokenizer(bundle.folder)):
        raise CoremillError(f"{bundle.source.model} has no {TOKENIZER_NAME}. {NO_TOKENIZER_CURE}")
    found = map(load_tokenizer(bundle.folder / TOKENIZER_NAME).token_to_id, _FRAMING)
    ids = [id for id in found if id is not None]
    if len(ids) < len(_FRAMING) or max(*ids, head.time_id) >= bundle.decoder.embedding.rows.shape[0]:
        raise CoremillError(
            f"{bundle.source.model} lacks {' or '.join(_FRAMING)}, or has no row for its timestamp_token_id. "
            "Restore the model's own files."
        )
    return ids


def _build_chunk(bundle: BundleBuilder, head: TimeHead, layers: range, tokens: int) -> Ports:
    ctx = PortContext(
        bundle, bundle.function(f"align_{tokens}", tokens), NoCache(), wanted_after(bundle, layers)
    )
    return build_pass(ctx, layers, ScaledHiddenLink(), TIME_CLASSES, head)


def lay_out(bundle: BundleBuilder, options: ConvertOptions) -> None:
    """Add the decoder's packages, with a plan for the context and for a quarter of it, and the audio encoder."""
    head = bundle.network.find(TimeHead)
    if head is None:
        raise UnsupportedError(f"{bundle.source.model} is not Qwen3's forced aligner. Leave out `layout`.")
    if bundle.context < _SHORTEST:
        raise OptionError(
            f"`context` is {bundle.context}, and the aligner needs at least {_SHORTEST}.", "context"
        )
    if options.prefix is not None:
        bundle.prefix = f"{checked_prefix(options.prefix)}_"
    start_id, end_id = _framing_ids(bundle, head)
    lengths = [length for length in (bundle.context // 4, bundle.context) if length >= _SHORTEST]
    runs = choose_chunks(bundle, options.chunks)
    calls = [
        bundle.add_package(
            core_package(number, len(runs)), *(_build_chunk(bundle, head, layers, n) for n in lengths)
        )
        for number, layers in enumerate(runs, 1)
    ]
    for tokens, own in zip(lengths, zip(*calls, strict=True), strict=True):
        bundle.plans[own[0].function] = Plan(tokens, own)
    (encoder,) = bundle.network.components
    add_component(bundle, encoder)
    bundle.recipe = AlignerRecipe(
        **{field.name: getattr(encoder.recipe, field.name) for field in msgspec.structs.fields(AudioRecipe)},
        audio_start_id=start_id,
        audio_end_id=end_id,
        time_id=head.time_id,
        class_milliseconds=head.class_milliseconds,
        plans=tuple(call.function for call in calls[0]),
    )


LAYOUT = Layout(lay_out, takes=("chunks", "prefix"), defaults=ConvertOptions(context=1024), is_foreign=False)
