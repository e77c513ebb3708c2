"""A speech encoder in packages that a phone can load. It ends in every decoder layer's keys and values."""

from coremill.builder.layers.context import EncoderKV
from coremill.builder.layers.linear import to_channels, to_rows
from coremill.builder.layers.speech_encoder import SpeechEncoder
from coremill.builder.layouts.bundle import BundleBuilder
from coremill.builder.layouts.chunks import MAX_CHUNK_LAYERS, fill_packages
from coremill.builder.layouts.contexts import encoder_keys
from coremill.builder.layouts.ports import Ports
from coremill.formats.manifest import Plan, roles


def _build(bundle: BundleBuilder, encoder: SpeechEncoder, layers: range) -> Ports:
    ports = bundle.function("main", tokens=1)
    with ports.graph.scope(encoder.name):
        if layers.start:
            x = to_channels(ports.input("hidden", roles.HIDDEN_STATE, (1, *encoder.positions.shape)))
        else:
            x = encoder.embed(lambda key, shape: ports.input(key, roles.Given(key), shape))
        x = encoder.run(x, layers)
        if layers.stop < len(encoder.blocks):
            ports.output("next_hidden", roles.HIDDEN_STATE, to_rows(x))
            return ports
        encoded = encoder.norm(x)
        for source in bundle.decoder.needs(EncoderKV):
            for key, value in zip(encoder_keys(source), source.of(encoded), strict=True):
                ports.output(key, roles.Result(key), value)
    return ports


def add_speech_encoder(bundle: BundleBuilder, encoder: SpeechEncoder) -> None:
    alone = (_build(bundle, encoder, range(n, n + 1)).graph.finish() for n in range(len(encoder.blocks)))
    sizes = [sum(constant.type.byte_count for constant in set(function.constants())) for function in alone]
    runs = fill_packages(sizes, MAX_CHUNK_LAYERS)
    stems = [encoder.name] if len(runs) == 1 else [f"{encoder.name}_{n + 1}" for n in range(len(runs))]
    calls = (
        bundle.add_package(f"{stem}.mlpackage", _build(bundle, encoder, layers))[0]
        for stem, layers in zip(stems, runs, strict=True)
    )
    bundle.plans[encoder.name] = Plan(1, tuple(calls))
    bundle.add_settings(audio=encoder.recipe)
