"""Whisper as transformers runs it by default: fp32, greedy, with no times."""

from collections.abc import Callable
from typing import Any

from coremill.formats.tensors import Array


def transformers_whisper(model_id: str) -> Callable[..., str]:
    import transformers

    transformers.utils.logging.set_verbosity_error()
    model = transformers.WhisperForConditionalGeneration.from_pretrained(model_id)
    processor = transformers.WhisperProcessor.from_pretrained(model_id)

    def transcribe(samples: Array, **options: Any) -> str:
        features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
        ids = model.generate(features, task="transcribe", **options)
        return processor.batch_decode(ids, skip_special_tokens=True)[0].strip()

    return transcribe
