"""Plapre's prompt, its files and its codec's, and the ports of its published package."""

from coremill.formats.manifest import Port, roles
from coremill.formats.manifest.recipes import CODEC, VOCODER, SpeechPrompt

PROJECTION_FILE = "speaker_proj.pt"
CODEC_CONFIG, VOCODER_FILE = "config.yaml", "hift.pt"
PUBLISHED_SOUND = {CODEC: "frothywater/kanade-25hz-clean", VOCODER: "FunAudioLLM/CosyVoice2-0.5B"}
PROMPT = SpeechPrompt(
    template="<text>{text}<audio>",
    code_token="<audio_{code}>",
    end_tokens=("<eos>", "</audio>"),
    language="da",
    decimal_word="komma",
    sample_rate=24000,
)


def decoder_inputs(context: int, rotary_dim: int, speaker_width: int) -> tuple[Port, ...]:
    return (
        Port("input_ids", "int32", (1, 1), roles.TokenIds()),
        Port("causal_mask", "fp16", (1, 1, 1, context), roles.Mask("cache")),
        Port("cos", "fp16", (1, 1, 1, rotary_dim), roles.RotaryRows("cos")),
        Port("sin", "fp16", (1, 1, 1, rotary_dim), roles.RotaryRows("sin")),
        Port("update_mask", "fp16", (1, 1, context, 1), roles.WriteMask()),
        Port("speaker_embedding", "fp16", (1, speaker_width), roles.Speaker(speaker_width)),
        Port("is_speaker_step", "fp16", (1,), roles.SpeakerStep()),
    )
