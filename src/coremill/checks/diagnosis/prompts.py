"""A recording's prompt: its images and sound as plain arrays, and the decoder's tokens for it."""

from collections.abc import Callable
from itertools import count
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from coremill.bundle import DecoderBundle, bundle_on
from coremill.checks.diagnosis.recording import Prompt
from coremill.errors import CoremillError
from coremill.formats.tensors import Array
from coremill.media.audio import checked_samples, read_samples
from coremill.media.images import page_of
from coremill.runtime.messages import read_messages
from coremill.runtime.runner import Runner
from coremill.runtime.step import Tokens


def _with_images(messages: Any, image: Callable[[dict[str, Any]], object]) -> list[dict[str, Any]]:
    checked = read_messages(messages)
    for message in checked:
        parts = message["content"]
        message["content"] = [
            p if p["type"] == "text" else {"type": "image", "image": image(p)} for p in parts
        ]
    return checked


def stored(prompt: Prompt, save: Callable[[str, Array], str]) -> Prompt:
    """Save a prompt's images or audio as arrays, so that a host and `diagnose` start from the same values."""
    if prompt.audio is not None:
        return msgspec.structs.replace(prompt, audio=save("audio.npy", read_samples(prompt.audio)))
    if prompt.messages is None:
        return prompt
    numbers = count()
    messages = _with_images(
        prompt.messages, lambda part: save(f"image_{next(numbers):04}.npy", np.asarray(page_of(part).picture))
    )
    return msgspec.structs.replace(prompt, messages=messages)


def prompt_tokens(runner: Runner, prompt: Prompt, load: Callable[[str], Array]) -> Tokens:
    """Return the decoder's tokens for a prompt, running any encoders. `load` reads one of the recording's files."""

    def picture(part: dict[str, Any]) -> Image.Image:
        name = str(part.get("image", ""))
        pixels = load(name)
        if pixels.shape[2:] != (3,) or not pixels.size or not np.isin(pixels, range(256)).all():
            raise CoremillError(f"{name} must be [height, width, 3], with whole numbers from 0 to 255.")
        return Image.fromarray(pixels.astype(np.uint8))

    bundle = bundle_on(runner)
    assert isinstance(bundle, DecoderBundle)
    if prompt.audio is not None:
        samples = checked_samples(load(prompt.audio).reshape(-1), prompt.audio)
        return bundle.audio_prompt(samples, prompt.language)
    source: Any = prompt.text if prompt.messages is None else _with_images(prompt.messages, picture)
    return bundle.text_prompt(source, prompt.raw, prompt.system)
