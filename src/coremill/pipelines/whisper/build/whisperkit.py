"""The `whisperkit` layout: a mel spectrogram, an encoder, and a decoder that takes one token and its KV caches."""

import math

import numpy as np

from coremill.builder.compress.scheme import Scheme
from coremill.builder.graph import Graph, Tensor, WeightStore, concat
from coremill.builder.graph.forms import join_heads, split_heads
from coremill.builder.layers.context import EncoderKV, KVSpec, Table
from coremill.builder.layers.convolution import Conv1d
from coremill.builder.layers.encoder_block import WEIGHT_SUM
from coremill.builder.layers.linear import Linear, to_channels, to_rows
from coremill.builder.layouts.bundle import BundleBuilder, Layout
from coremill.builder.layouts.contexts import ProjectingContext, check_positions
from coremill.builder.layouts.ports import Ports
from coremill.builder.options import WIDTHS, ConvertOptions
from coremill.errors import OptionError, UnsupportedError
from coremill.formats.manifest import Plan, Port, roles
from coremill.formats.manifest.recipes import ALIGNMENT, AUDIO, ENCODED, LogMel
from coremill.formats.mil import DataType, Opset
from coremill.formats.mil.weights import Part
from coremill.formats.tensors import LazyTensor
from coremill.media.log_mel import mel_filters
from coremill.pipelines.whisper.build.layers import WhisperEncoder
from coremill.pipelines.whisper.recipe import WHISPERKIT_SLOTS

_FEATURES_PORT, _ENCODED_PORT = "melspectrogram_features", "encoder_output_embeds"
_FEATURES = roles.Link("features")
_CACHES = ("key_cache", "value_cache")
_CONFIGS = ("config.json", "generation_config.json")


def _fourier(mel: LogMel, hops: int) -> Conv1d:
    """Return the STFT as a convolution over hops. It gives all the real parts, and then the imaginary ones."""
    waves = np.fft.rfft(np.diag(np.hanning(mel.window + 1)[:-1]), axis=0)
    rows = np.pad(np.vstack([waves.real, waves.imag]), ((0, 0), (0, hops * mel.hop - mel.window)))
    kernel = rows.reshape(-1, hops, mel.hop).swapaxes(1, 2).astype(np.float32)
    return Conv1d(LazyTensor.of("(Fourier basis)", kernel), part=Part.EXACT, padding=(0, 0))


def spectrogram(samples: Tensor, bands: int, mel: LogMel) -> Tensor:
    """Build the log-mel spectrogram, (1, bands, 1, frames), of samples that fill a whole number of hops."""
    assert mel.decades and not mel.last_frame
    (length,) = samples.shape
    hops = -(-mel.window // mel.hop)
    before = mel.window // 2
    added = (hops - 1) * mel.hop
    pad = {"pad": [0, 0, 0, 0, before, added - before], "mode": "reflect", "constant_val": 0.0}
    padded = samples.reshape(1, 1, length).rearranged("pad", (1, 1, length + added), **pad)
    parts = _fourier(mel, hops)(to_channels(padded.reshape(1, -1, mel.hop)))
    real, imaginary = (parts * parts).split(1, *[parts.shape[1] // 2] * 2)
    filters = LazyTensor.of(
        "(mel filters)", mel_filters(bands, mel.window, mel.sample_rate).astype(np.float32)
    )
    power = Linear(filters, part=Part.EXACT)(real + imaginary).combine("maximum", mel.floor)
    levels = power.apply("log", epsilon=1e-45) * (1 / math.log(10))
    levels = levels.combine("maximum", levels.largest(3).largest(1) - mel.decades)
    return (levels + mel.offset) * (1 / mel.scale)


class _ColumnCache:
    """WhisperKit's KV cache: two inputs with a column for each slot. A one-hot mask writes the new column."""

    span: roles.MaskSpan = "cache"

    def __init__(self, caches: list[Tensor], written: Tensor) -> None:
        self._caches = caches
        self._written = written
        self._kept = -written + 1
        self.columns: tuple[list[Tensor], ...] = ([], [])

    def update(self, spec: KVSpec, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        width, attended = spec.num_kv_heads * spec.head_dim, []
        for cache, columns, new in zip(self._caches, self.columns, (keys, values), strict=True):
            columns.append(join_heads(new))
            past = cache.slice(1, spec.layer * width, (spec.layer + 1) * width)
            attended.append(split_heads(past * self._kept + columns[-1] * self._written, spec.head_dim))
        return attended[0], attended[1]


class _TextDecoderContext(ProjectingContext):
    """A layer context that looks up embeddings in the graph, and collects the alignment heads' attention."""

    def __init__(self, bundle: BundleBuilder, ports: Ports, cache: _ColumnCache) -> None:
        super().__init__(bundle, ports, cache)
        self.alignments: list[Tensor] = []

    def embeddings(self) -> Tensor:
        graph = self.ports.graph
        head = self.bundle.head
        rows = self.bundle.decoder.embedding.rows
        ids = self.ports.input("input_ids", roles.TokenIds(), (1,))
        weight, compressed = graph.matrix(head.project.weight.with_row_shape(rows.shape[1], 1, 1), Part.HEAD)
        if not compressed and head.is_tied():  # one copy serves both ends
            return weight.gather(ids)
        return to_channels(graph.matrix(rows, Part.EMBEDDING)[0].gather(ids))

    def position_rows(self, table: Table) -> Tensor:
        check_positions(table, self.bundle.context)
        slot = self.ports.input("cache_length", roles.WriteIndex(), (1,))
        return to_channels(self.ports.graph.weight(table.rows, *table.rows.shape).gather(slot))

    def show_alignment(self, source: EncoderKV, weights: Tensor) -> None:
        self.alignments.append(weights)


def _mel_spectrogram(encoder: WhisperEncoder, opset: Opset) -> Ports:
    ports, recipe = Ports(Graph("main", WeightStore(DataType.FP32), opset), 1), encoder.recipe
    samples = ports.input("audio", roles.Given("samples"), (recipe.window_samples,), DataType.FP16)
    with ports.graph.scope("features"):
        features = spectrogram(samples, recipe.mel_bands, recipe.features)
    ports.output(_FEATURES_PORT, _FEATURES, features, DataType.FP16)
    return ports


def _audio_encoder(encoder: WhisperEncoder, ports: Ports) -> Ports:
    with ports.graph.scope(encoder.name):
        outputs = encoder(lambda _, shape: ports.input(_FEATURES_PORT, _FEATURES, shape, DataType.FP16))
    ports.output(_ENCODED_PORT, roles.Result(ENCODED), outputs[ENCODED], DataType.FP16)
    return ports


def _text_decoder(bundle: BundleBuilder, vectors: int, ports: Ports) -> Ports:
    decoder, slots = bundle.decoder, bundle.context
    cache_shape = (1, len(decoder.blocks) * decoder.hidden_size, 1, slots)
    _, _, *caches, written, _, _ = ports.declare(
        [
            Port("input_ids", "int32", (1,), roles.TokenIds()),
            Port("cache_length", "int32", (1,), roles.WriteIndex()),
            *(Port(name, "fp16", cache_shape, roles.Memory(name)) for name in _CACHES),
            Port("kv_cache_update_mask", "fp16", (1, slots), roles.WriteMask()),
            Port(_ENCODED_PORT, "fp16", (1, decoder.hidden_size, 1, vectors), roles.Given(ENCODED)),
            Port("decoder_key_padding_mask", "fp16", (1, slots), roles.Mask("cache")),
        ]
    )
    ports.seal("whisperkit")
    cache = _ColumnCache(caches, written.reshape(1, 1, 1, slots))
    ctx = _TextDecoderContext(bundle, ports, cache)
    x = decoder.run(ctx.embeddings(), ctx, decoder.layers)
    with ports.graph.scope("head"):
        logits = bundle.head(decoder.norm(x), 0, bundle.head.rows)
    ports.output("logits", roles.Logits(0), to_rows(logits), DataType.FP16)
    for name, columns in zip(_CACHES, cache.columns, strict=True):
        ports.output(f"{name}_updates", roles.NewColumns(name), concat(columns, 1), DataType.FP16)
    if ctx.alignments:
        heads = concat(ctx.alignments, 1)
        mean = heads.sum(1).reshape(1, vectors) * (1 / (heads.shape[1] * WEIGHT_SUM))
        ports.output("alignment_heads_weights", roles.Result(ALIGNMENT), mean, DataType.FP16)
    return ports


def lay_out(bundle: BundleBuilder, options: ConvertOptions) -> None:
    """Add WhisperKit's three packages, and the config files that it reads."""
    encoder = bundle.network.find(WhisperEncoder)
    if encoder is None:
        raise UnsupportedError(
            f'The whisperkit layout is for Whisper, and {bundle.source.model} is not one. Use `layout="native"`.'
        )
    least = min(WHISPERKIT_SLOTS, bundle.network.preferences.context)
    if bundle.context < least:
        raise OptionError(f"`context` is {bundle.context}, and WhisperKit needs at least {least}.", "context")
    has_palettes = Scheme(options).uses_palettes or options.embedding_bits in WIDTHS
    opset = Opset.IOS18 if has_palettes else Opset.IOS16
    listening = bundle.add_package("MelSpectrogram.mlpackage", _mel_spectrogram(encoder, opset))
    audio_encoder = _audio_encoder(encoder, bundle.function("main", 1, opset))
    listening += bundle.add_package("AudioEncoder.mlpackage", audio_encoder)
    decoder = _text_decoder(bundle, encoder.recipe.vectors, bundle.function("main", 1, opset))
    bundle.plans[AUDIO] = Plan(1, tuple(listening))
    bundle.plans["decode"] = Plan(1, tuple(bundle.add_package("TextDecoder.mlpackage", decoder)))
    bundle.recipe = encoder.recipe
    if bundle.folder:
        bundle.files.update({name: (bundle.folder / name).read_bytes() for name in _CONFIGS})


LAYOUT = Layout(lay_out, forces=("G6", "G9", "N13"))
