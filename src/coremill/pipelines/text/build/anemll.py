"""The `anemll` layout, in ANEMLL's format 0.3.5: embeddings, layer chunks that share one state, and a split head."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import yaml

from coremill.builder.compress.scheme import Scheme
from coremill.builder.graph.forms import Forms
from coremill.builder.layers.context import KVWindow
from coremill.builder.layers.rotary import Rotary
from coremill.builder.layouts.bundle import BundleBuilder, Layout, checked_prefix
from coremill.builder.layouts.caches import whole_model_cache
from coremill.builder.layouts.chunks import choose_chunks, even_ranges
from coremill.builder.layouts.ports import Ports
from coremill.builder.options import ALL_ROWS, ConvertOptions
from coremill.errors import UnsupportedError
from coremill.formats.anemll.meta import META_NAME, chunk_name, model_name
from coremill.formats.contracts import hidden_states, index_inputs
from coremill.formats.manifest import Plan, roles
from coremill.formats.mil import DataType
from coremill.formats.mil.weights import Part
from coremill.pipelines.text.build.anemll_forms import AnemllContext, LlamaForms, QwenForms
from coremill.pipelines.text.build.embeds import output_numbered_logits
from coremill.utils.files import read_json_object, read_text
from coremill.version import VERSION

_FORMAT = "0.3.5"
_USUAL_GROUP = 8  # which meta.yaml leaves unsaid


@dataclass(frozen=True)
class _Conventions:
    prefix: str
    head_pieces: int
    forms: Forms


def _conventions_of(architecture: str) -> _Conventions:
    if architecture.startswith("qwen"):
        return _Conventions("qwen25" if architecture == "qwen2" else "qwen", 16, QwenForms())
    if architecture.startswith("gemma3"):
        return _Conventions("gemma3", 16, QwenForms())
    return _Conventions("llama", 8, LlamaForms())


@dataclass(frozen=True)
class _Parameters:
    """The parameters in `meta.yaml`, under their own keys. Hosts build the file names from them."""

    context_length: int
    batch_size: int
    lut_embeddings: int | None
    lut_ffn: int | None
    lut_lmhead: int | None
    num_chunks: int
    model_prefix: str
    split_lm_head: int

    @property
    def embeddings(self) -> str:
        return model_name(self.model_prefix, "embeddings", self.lut_embeddings)

    @property
    def lm_head(self) -> str:
        return model_name(self.model_prefix, "lm_head", self.lut_lmhead)

    @property
    def ffn(self) -> str:
        return model_name(self.model_prefix, "FFN_PF", self.lut_ffn)

    def chunk(self, number: int) -> str:
        return chunk_name(self.ffn, number, self.num_chunks)


def _package_metadata(parameters: _Parameters, bits: int | None, chunk: int | None = None) -> dict[str, str]:
    values = {
        "info": f"Converted with coremill {VERSION}, in ANEMLL's format {_FORMAT}",
        "context_length": parameters.context_length,
        "batch_size": parameters.batch_size,
        "lut_bits": bits,
        "num_chunks": parameters.num_chunks,
        "chunk_no": chunk,
        "functions": "infer,prefill" if chunk else None,
    }
    return {f"com.anemll.{key}": str(value) for key, value in values.items() if value is not None}


def _optional_keys(bundle: BundleBuilder, parameters: _Parameters, options: ConvertOptions) -> dict[str, Any]:
    """Return the parameters that 0.3.5 added. Its hosts read a prompt token by token without the first."""
    keys: dict[str, Any] = {
        "prefill_dynamic_slice": True,
        "vocab_size": bundle.head.rows,
        "lm_head_chunk_sizes": [
            len(piece) for piece in even_ranges(bundle.head.rows, parameters.split_lm_head)
        ],
    }
    # Hosts take a Gemma 3's window for 512 unless told, and look for rotating functions past it.
    if windows := [need.window for need in bundle.decoder.needs(KVWindow) if need.window]:
        keys |= {"sliding_window": min(windows), "single_cache": True}
    for key, part in (("lut_embeddings", Part.EMBEDDING), ("lut_ffn", Part.BODY), ("lut_lmhead", Part.HEAD)):
        group = Scheme(options).wanted_group(part)
        if getattr(parameters, key) and group != _USUAL_GROUP:
            keys[f"{key}_per_channel"] = 0 if group == ALL_ROWS else group
    return keys


def _meta(bundle: BundleBuilder, parameters: _Parameters, options: ConvertOptions) -> str:
    source = bundle.source
    # A local folder's name is kept private.
    model = PurePath(source.model).name if source.revision else source.architecture
    info = {
        "name": f"anemll-{model}-ctx{bundle.context}",
        "version": _FORMAT,
        "description": f"{model}, converted with coremill {VERSION}",
        "license": bundle.source.license or "unknown",
        "author": "coremill",
        "framework": "Core ML",
        "language": "Python",
        "architecture": bundle.source.architecture,
        "parameters": {
            **{key: "none" if value is None else value for key, value in vars(parameters).items()},
            # The format names the compiled models. Hosts turn to the .mlpackage where one is missing.
            **{key: f"{getattr(parameters, key)}.mlmodelc" for key in ("embeddings", "lm_head")},
            "ffn": f"{parameters.chunk(1)}.mlmodelc",
            **_optional_keys(bundle, parameters, options),
        },
    }
    return yaml.safe_dump({"model_info": info}, sort_keys=False, allow_unicode=True, width=1 << 16)


def _tokenizer_settings(source: Path, architecture: str) -> dict[str, Any]:
    """Return the contents of the JSON config files that ANEMLL's hosts read, by file name."""
    names = ("tokenizer_config.json", "generation_config.json")
    files = {name: read_json_object(source / name) for name in names if (source / name).is_file()}
    settings = files.get("tokenizer_config.json", {})
    if (source / "chat_template.jinja").is_file():  # older hosts look for the template only here
        settings["chat_template"] = read_text(source / "chat_template.jinja")
    tokenizer_class = settings.get("tokenizer_class") or "PreTrainedTokenizerFast"
    return {**files, "config.json": {"tokenizer_class": tokenizer_class, "model_type": architecture}}


def _companion_files(bundle: BundleBuilder, meta: str) -> dict[str, bytes]:
    settings = _tokenizer_settings(bundle.folder, bundle.source.architecture) if bundle.folder else {}
    texts = {name: json.dumps(values, indent=2) + "\n" for name, values in settings.items()}
    return {name: text.encode() for name, text in {**texts, META_NAME: meta}.items()}


def _embeddings(bundle: BundleBuilder, batch: int) -> Ports:
    table, ports = bundle.decoder.embedding, bundle.function("main", tokens=1)
    ids = ports.input("input_ids", roles.TokenIds(), (1, 1), DataType.INT32)
    with ports.graph.scope("embeddings"):
        rows = bundle.forms.look_up(ports.graph.matrix(table.rows, Part.EMBEDDING)[0], ids) * table.scale
    ports.output("hidden_states", roles.HIDDEN_STATE, rows, DataType.FP16)
    if batch > 1:
        ports.also_take(batch, axis=1)
    return ports


def _chunk(bundle: BundleBuilder, layers: range, function: str, tokens: int) -> Ports:
    decoder, ports = bundle.decoder, bundle.function(function, tokens)
    hidden, *_ = ports.declare(
        [hidden_states(tokens, decoder.hidden_size), *index_inputs(tokens, bundle.context)]
    )
    ports.seal("anemll")
    ctx = AnemllContext(bundle, ports, whole_model_cache(bundle, ports, "anemll"))
    for rotary in decoder.needs(Rotary, layers):  # N13: a gather does no harm at the very start
        ctx.rotary(rotary)
    x = decoder.run(hidden, ctx, layers)
    role: roles.Role = roles.HIDDEN_STATE
    if layers.stop == len(decoder.blocks):
        if function == "infer":
            with ports.graph.scope("head"):
                x = decoder.norm(x)
        else:  # the first row is a placeholder; left at its stored scale, it cannot overflow
            x, role = x.slice(1, 0, 1).as_stored(), roles.Unused()
    ports.output("output_hidden_states", role, x, DataType.FP16)
    return ports


def _head(bundle: BundleBuilder, pieces: int) -> Ports:
    decoder, ports = bundle.decoder, bundle.function("main", tokens=1)
    (hidden,) = ports.declare([hidden_states(1, decoder.hidden_size)])
    with ports.graph.scope("head"):
        output_numbered_logits(ports, bundle.head, hidden, pieces)
    return ports


def _palette_width(functions: Iterable[Ports]) -> int | None:
    """Return the commonest palettization bit width among the functions' weights, which goes in the file name."""
    widths = Counter(
        operation.inputs["indices"][0].type.dtype.bits
        for ports in functions
        for operation in ports.graph.finish().operations
        if operation.type == "constexpr_lut_to_dense"
    )
    return widths.most_common(1)[0][0] if widths else None


def lay_out(bundle: BundleBuilder, options: ConvertOptions) -> None:
    """Add ANEMLL's packages, their prefill and decode plans, and `meta.yaml`."""
    if bundle.network.components:
        raise UnsupportedError(
            f"The anemll layout takes only token ids, so it has no place for the {bundle.network.components[0].name} "
            f'encoder of {bundle.source.model}. Use `layout="native"`.'
        )
    batch, usual = min(options.batch, bundle.context), _conventions_of(bundle.source.architecture)
    bundle.forms = usual.forms
    _chunk(bundle, bundle.decoder.layers, "infer", 1)  # refuses the layers that these forms cannot measure
    body = [
        (_chunk(bundle, layers, "infer", 1), _chunk(bundle, layers, "prefill", batch))
        for layers in choose_chunks(bundle, options.chunks)
    ]
    embeddings, head = _embeddings(bundle, batch), _head(bundle, usual.head_pieces)
    parameters = _Parameters(
        context_length=bundle.context,
        batch_size=batch,
        lut_embeddings=_palette_width([embeddings]),
        lut_ffn=_palette_width(infer for infer, _ in body),
        lut_lmhead=_palette_width([head]),
        num_chunks=len(body),
        model_prefix=usual.prefix if options.prefix is None else checked_prefix(options.prefix),
        split_lm_head=usual.head_pieces,
    )

    metadata = _package_metadata(parameters, parameters.lut_embeddings)
    decode = bundle.add_package(f"{parameters.embeddings}.mlpackage", embeddings, metadata=metadata)
    prefill = list(decode)
    for number, functions in enumerate(body, 1):
        metadata = _package_metadata(parameters, parameters.lut_ffn, number)
        calls = bundle.add_package(f"{parameters.chunk(number)}.mlpackage", *functions, metadata=metadata)
        decode.append(calls[0])
        prefill.append(calls[1])
    metadata = _package_metadata(parameters, parameters.lut_lmhead)
    decode += bundle.add_package(f"{parameters.lm_head}.mlpackage", head, metadata=metadata)
    bundle.plans.update(prefill=Plan(batch, tuple(prefill)), decode=Plan(1, tuple(decode)))
    bundle.files.update(_companion_files(bundle, _meta(bundle, parameters, options)))


LAYOUT = Layout(
    lay_out,
    takes=("batch", "chunks", "prefix", "head_group", "embedding_group"),
    defaults=ConvertOptions(context=512, rotate=False),  # ANEMLL's graph has no ops for it
    forces=("G6", "N7", "S2"),
)
