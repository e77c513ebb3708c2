"""Seeded random checkpoints of the Kanade codec, the HiFT vocoder and WavLM, tiny or at their true shapes.

`tests/pipelines/plapre/upstream/` holds what upstream's modules gave for exactly these weights and inputs. A change
to what is drawn here makes those arrays wrong.
"""

import math
import zlib
from dataclasses import dataclass

import numpy as np
import torch
import transformers
import yaml
from safetensors.numpy import save_file

RATE, HOP, CODES = 24000, 480, 12800


@dataclass(frozen=True)
class Sizes:
    dim: int
    layers: int
    heads: int
    inner: int
    window: int
    postnet: int
    vocoder: int
    pitch: int
    head: int
    wavlm: dict


TINY = Sizes(32, 2, 2, 96, 9, 16, 32, 16, 16, {
    "hidden_size": 32, "num_hidden_layers": 5, "num_attention_heads": 2, "intermediate_size": 48,
    "conv_dim": [8] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4,
})  # fmt: skip
TRUE = Sizes(768, 6, 12, 2048, 65, 256, 512, 512, 384, {})


def _bits(name, count):
    """A bit generator's own stream is the one thing that numpy promises never to change."""
    return np.random.PCG64(zlib.crc32(name.encode())).random_raw(-(-count // 4)).view("<i2")[:count]


def draw(name, shape, spread, centre=0.0):
    """Uniform. Like trained weights, they are not exact in fp16."""
    return _bits(name, math.prod(shape)).reshape(shape) * np.float32(spread * 3**0.5 / 2**15) + np.float32(
        centre
    )


def _drawn(shapes):
    def one(name, shape):
        if name.endswith(("original0", "alpha", "gru_rel_pos_const")):
            return draw(name, shape, 0.2, 1)
        if len(shape) > 1:
            return draw(name, shape, math.prod(shape[1:]) ** -0.5)
        return draw(name, shape, 0.1) if name.endswith("bias") else draw(name, shape, 0.2, 1)

    return {name: one(name, tuple(shape)) for name, shape in shapes.items()}


def _with_bias(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def codec_config(sizes):
    def part(**values):
        return {"init_args": values}

    transformer = {
        "dim": sizes.dim, "n_layers": sizes.layers, "n_heads": sizes.heads, "window_size": sizes.window,
        "rope_theta": 10000.0, "multiple_of": 32,
    }  # fmt: skip
    general = {
        "global_ssl_layers": [1, 2, 3, 4], "downsample_factor": 2, "mel_upsample_factor": 2, "sample_rate": RATE,
        "hop_length": HOP, "n_mels": 80, "padding": "same", "vocoder_name": "hift",
    }  # fmt: skip
    head = {"output_channels": 128, "num_layers": 4, "dim": sizes.head, "intermediate_dim": 3 * sizes.head}
    postnet = {"channels": sizes.postnet, "kernel_size": 7, "num_layers": 4, "use_layer_norm": True}
    return {
        "model": part(
            config=general,
            local_quantizer=part(input_dim=sizes.dim, output_dim=sizes.dim, levels=[8, 8, 8, 5, 5]),
            global_encoder=part(input_channels=sizes.wavlm.get("hidden_size", 768), **head),
            mel_prenet=part(**transformer),
            mel_decoder=part(**transformer, output_dim=80, adanorm_condition_dim=128, use_adaln_zero=True),
            mel_postnet=part(input_channels=80, **postnet),
        )
    }


def codec_tensors(sizes):
    """Of the encoder of indices, which is never read, there is only one tensor."""
    dim, head = sizes.dim, sizes.head
    shapes = _with_bias("local_quantizer.proj_out", dim, 5) | {"local_encoder.norm.weight": (dim,)}
    for n in range(sizes.layers):
        for layer in (f"mel_prenet.layers.{n}", f"mel_decoder.layers.{n}"):
            shapes |= {f"{layer}.attention.w{name}.weight": (dim, dim) for name in "qkvo"}
            shapes |= {f"{layer}.feed_forward.w{name}.weight": (sizes.inner, dim) for name in "13"}
            shapes[f"{layer}.feed_forward.w2.weight"] = (dim, sizes.inner)
        for norm in ("attention_norm", "ffn_norm"):
            shapes |= _with_bias(f"mel_prenet.layers.{n}.{norm}", dim)
            shapes |= _with_bias(f"mel_decoder.layers.{n}.{norm}.condition_proj.1", 3 * dim, 128)
    shapes |= _with_bias("mel_prenet.norm", dim) | _with_bias("mel_conv_upsample", dim, dim, 2)
    shapes |= _with_bias("mel_decoder.norm.condition_proj.1", 2 * dim, 128)
    shapes |= _with_bias("mel_decoder.output_proj", 80, dim)
    widths = [80, *[sizes.postnet] * 3, 80]
    for n in range(4):
        shapes |= _with_bias(f"mel_postnet.convolutions.{n}.0", widths[n + 1], widths[n], 7)
        shapes |= _with_bias(f"mel_postnet.convolutions.{n}.1.norm", widths[n + 1])
    own = _with_bias("backbone.embed", head, sizes.wavlm.get("hidden_size", 768), 7)
    own |= _with_bias("backbone.norm", head) | _with_bias("backbone.final_layer_norm", head)
    for block in (f"backbone.convnext.{n}" for n in range(4)):
        own |= {f"{block}.gamma": (head,)} | _with_bias(f"{block}.dwconv", head, 1, 7)
        own |= _with_bias(f"{block}.pwconv1", 3 * head, head) | _with_bias(f"{block}.pwconv2", head, 3 * head)
        own |= _with_bias(f"{block}.norm", head)
    own |= _with_bias("pooling.attn.0", 128, head, 1) | _with_bias("pooling.attn.2", head, 128, 1)
    own |= _with_bias("pooling.proj", 128, 2 * head) | _with_bias("pooling.norm", 128)
    return _drawn(shapes | {f"global_encoder.{name}": shape for name, shape in own.items()})


def vocoder_tensors(sizes):
    """Scaled so that the sound is seldom clipped, leans on its source, and has voiced and unvoiced frames."""
    shapes = _with_bias("m_source.l_linear", 1, 9) | _with_bias("f0_predictor.classifier", 1, sizes.pitch)

    def normed(name, *shape, bias=0):
        stem = f"{name}.parametrizations.weight.original"
        shapes.update({f"{stem}0": (shape[0], 1, 1), f"{stem}1": shape, f"{name}.bias": (shape[bias],)})

    def stack(name, width, kernel):
        for side, n in np.ndindex(2, 3):
            normed(f"{name}.convs{side + 1}.{n}", width, width, kernel)
            shapes[f"{name}.activations{side + 1}.{n}.alpha"] = (width,)

    normed("conv_pre", sizes.vocoder, 80, 7)
    normed("conv_post", 18, sizes.vocoder // 8, 7)
    for n in range(5):
        normed(f"f0_predictor.condnet.{2 * n}", sizes.pitch, sizes.pitch if n else 80, 3)
    for n, (up, down, kernel) in enumerate([(16, 30, 7), (11, 6, 7), (7, 1, 11)]):
        width = sizes.vocoder >> n + 1
        normed(f"ups.{n}", 2 * width, width, up, bias=1)
        shapes |= _with_bias(f"source_downs.{n}", width, 18, down)
        stack(f"source_resblocks.{n}", width, kernel)
        for place, size in enumerate((3, 7, 11)):
            stack(f"resblocks.{3 * n + place}", width, size)
    tensors = _drawn(shapes)
    gains = {"convs2": 0.3, "conv_post": 0.15}
    for name, values in tensors.items():
        if name.endswith("original0"):
            values *= next((gain for part, gain in gains.items() if part in name), 1)
        elif name.startswith("source_downs") and name.endswith("weight"):
            values *= 10
    tensors["f0_predictor.classifier.weight"] *= 150
    tensors["f0_predictor.classifier.bias"] += 100
    return tensors


def wavlm_model(sizes):
    with torch.device("meta"):
        model = transformers.WavLMModel(transformers.WavLMConfig(**sizes.wavlm))
    tensors = _drawn({name: tensor.shape for name, tensor in model.state_dict().items()})
    for name, values in tensors.items():
        if name.endswith("rel_attn_embed.weight"):
            values *= 4
        elif name.endswith("conv.weight"):  # GELU halves what passes through it
            values *= 1.6
    model.load_state_dict({name: torch.from_numpy(values) for name, values in tensors.items()}, assign=True)
    return model.eval()


def save_sound(folder, sizes=TINY):
    """The sources, as `convert`'s keywords."""
    sources = {name: folder / name for name in ("codec", "vocoder", "speaker_encoder")}
    for each in sources.values():
        each.mkdir(parents=True)
    (sources["codec"] / "config.yaml").write_text(yaml.safe_dump(codec_config(sizes)))
    save_file(codec_tensors(sizes), sources["codec"] / "model.safetensors")
    state = {f"generator.{name}": torch.from_numpy(values) for name, values in vocoder_tensors(sizes).items()}
    torch.save(state, sources["vocoder"] / "hift.pt")
    wavlm_model(sizes).save_pretrained(sources["speaker_encoder"])
    return sources


def some_codes(count):
    return _bits(f"codes {count}", count).astype(int) % CODES


def some_voice():
    return draw("voice", (128,), 1.2)


def some_mel(frames):
    return draw(f"mel {frames}", (frames, 80), 1.5)


def recording(length):
    """24 kHz: a gliding buzz with nothing above 7 kHz, whose loudness comes and goes, over a little noise."""
    time = np.arange(length) / RATE
    phase = 2 * np.pi * (130 * time + 3 * np.sin(5 * time))
    buzz = sum(np.sin(h * phase + h * h) / h for h in range(1, 46))
    return (0.1 * buzz * (1.1 + np.sin(9 * time)) + draw("hiss", (length,), 0.001)).astype(np.float32)


def kept_bands(mel):
    """What the recorded arrays keep of a mel spectrogram: every frame, and of a long one every eighth band."""
    return mel if len(mel) < 200 else mel[:, ::8]


def kept_samples(samples):
    """Both ends whole, and every 61st sample between them."""
    return np.concatenate([samples[:480], samples[480:-480:61], samples[-480:]])
