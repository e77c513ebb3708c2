"""The `plapre` layout: one package, one token a call, two states a layer, and the speaker blended in the graph."""

import io

import numpy as np

from coremill.builder.layers.context import KVSpec
from coremill.builder.layers.linear import to_channels, to_rows
from coremill.builder.layers.rotary import Rotary
from coremill.builder.layouts.bundle import BundleBuilder, Layout
from coremill.builder.layouts.caches import BlendedStateCache
from coremill.builder.layouts.components import add_component
from coremill.builder.layouts.contexts import PortContext
from coremill.builder.layouts.ports import Ports
from coremill.builder.options import SOUND_OPTIONS, ConvertOptions
from coremill.errors import UnsupportedError
from coremill.formats.manifest import Plan, roles
from coremill.formats.mil import DataType
from coremill.formats.mil.weights import Part
from coremill.formats.tensors import Array
from coremill.pipelines.plapre.build.variant import SpeakerEncoder
from coremill.pipelines.plapre.recipe import PROJECTION_FILE, decoder_inputs

_PACKAGE = "PlaprePico.mlpackage"  # the name that hosts look for


def _speaker(bundle: BundleBuilder) -> SpeakerEncoder:
    if speaker := bundle.network.find(SpeakerEncoder):
        return speaker
    raise UnsupportedError(
        f"The plapre layout is for a Llama checkpoint with a {PROJECTION_FILE}, and {bundle.source.model} "
        'is not one. Add that file, or use `layout="native"`.'
    )


def _cache(bundle: BundleBuilder, ports: Ports) -> BlendedStateCache:
    decoder, context = bundle.decoder, bundle.context
    specs = decoder.needs(KVSpec)
    keys, values = (
        [ports.state(f"{side}_cache_{m.layer}", (1, m.num_kv_heads, context, m.head_dim)) for m in specs]
        for side in "kv"
    )
    return BlendedStateCache(ports, context, dict(zip(specs, zip(keys, values, strict=True), strict=True)))


def _as_npy(table: Array) -> bytes:
    file = io.BytesIO()
    np.save(file, table.astype(np.float16))
    return file.getvalue()


def lay_out(bundle: BundleBuilder, options: ConvertOptions) -> None:
    """Add Plapre's package and its RoPE tables, and any sound components beside them."""
    speaker = _speaker(bundle)
    (rotary,) = bundle.decoder.needs(Rotary)
    decoder = bundle.decoder
    context = bundle.context
    ports = bundle.function("main", tokens=1)
    ids, *_, voice, is_speaker = ports.declare(decoder_inputs(context, rotary.dim, speaker.recipe.width))
    for name, rows in zip(bundle.rotary_tables(rotary), rotary.tables(context), strict=True):
        bundle.files[f"rope_{name}.npy"] = _as_npy(rows)
    ports.seal("plapre")

    embeddings, _ = ports.graph.matrix(decoder.embedding.rows, Part.EMBEDDING)
    text = to_channels(embeddings.gather(ids)) * (-is_speaker + 1)
    x = text + speaker(lambda name, shape: voice)["vectors"] * is_speaker
    x = decoder.run(x, PortContext(bundle, ports, _cache(bundle, ports)), decoder.layers)
    with ports.graph.scope("head"):
        logits = bundle.head(decoder.norm(x), 0, bundle.head.rows)
    ports.output("logits", roles.Logits(0), to_rows(logits), DataType.FP16)
    bundle.plans["decode"] = Plan(1, tuple(bundle.add_package(_PACKAGE, ports)))
    bundle.recipe = speaker.recipe
    for component in bundle.network.components:
        if component is not speaker:
            add_component(bundle, component)


LAYOUT = Layout(lay_out, SOUND_OPTIONS, defaults=ConvertOptions(context=512), forces=("G6", "G9", "S2", "S3"))
