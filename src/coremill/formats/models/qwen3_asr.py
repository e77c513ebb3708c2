"""What Qwen3-ASR hears, what it is told, and how it replies."""

from coremill.formats.manifest.recipes import LogMel, TranscriptPrompt

FRAMES_PER_VECTOR = 8  # three convolutions of stride 2
FEATURES = LogMel(16000, window=400, hop=160, min_samples=8000, floor=1e-10, decades=8, offset=4, scale=4)

_LANGUAGES = """ar:Arabic yue:Cantonese zh:Chinese cs:Czech da:Danish nl:Dutch en:English fil:Filipino fi:Finnish
    fr:French de:German el:Greek hi:Hindi hu:Hungarian id:Indonesian it:Italian ja:Japanese ko:Korean
    mk:Macedonian ms:Malay fa:Persian pl:Polish pt:Portuguese ro:Romanian ru:Russian es:Spanish sv:Swedish
    th:Thai tr:Turkish vi:Vietnamese"""
PROMPT = TranscriptPrompt(
    before_audio="<|im_start|>system\n{context}<|im_end|>\n<|im_start|>user\n<|audio_start|>",
    after_audio="<|audio_end|><|im_end|>\n<|im_start|>assistant\n",
    language_label="language ",
    marker="<asr_text>",
    no_language="None",
    end_tokens=("<|im_end|>", "<|endoftext|>"),
    languages=dict(pair.split(":") for pair in _LANGUAGES.split()),
    max_seconds=1200,
)
