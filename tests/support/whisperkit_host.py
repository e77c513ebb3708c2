"""A host that knows WhisperKit's folder and ports, and nothing of coremill's manifest or runtime."""

import json

import numpy as np

import coremill

HIDDEN = -10000


def declared(model):
    """Each port's shape and Core ML's number for its type, by name."""
    description = model.get_spec().description
    return {
        port.name: (tuple(port.type.multiArrayType.shape), port.type.multiArrayType.dataType)
        for port in (*description.input, *description.output)
    }


class WhisperKitHost:
    """As in WhisperKit, sizes come from the declared shapes, and the caches are never cleared."""

    def __init__(self, folder, engine="portable"):
        self.mel, self.encoder, self.decoder = (
            coremill.Model(folder / f"{name}.mlpackage", engine=engine)
            for name in ("MelSpectrogram", "AudioEncoder", "TextDecoder")
        )
        self.settings = json.loads((folder / "generation_config.json").read_text())
        stale = np.random.default_rng(0).normal(0, 30, (2, *declared(self.decoder)["key_cache"][0]))
        self.caches = dict(zip(("key_cache", "value_cache"), stale.astype(np.float16), strict=True))

    def features(self, samples):
        ((length,), _) = declared(self.mel)["audio"]
        return self.mel.predict({"audio": np.pad(samples, (0, length - len(samples)))})

    def start(self, samples):
        slots = self.caches["key_cache"].shape[3]
        self.inputs = self.encoder.predict(self.features(samples)) | {
            "decoder_key_padding_mask": np.full((1, slots), HIDDEN, np.float16)
        }
        self.position = 0

    def step(self, token):
        """The decoder's outputs."""
        written = np.zeros_like(self.inputs["decoder_key_padding_mask"], np.int32)
        written[0, self.position], self.inputs["decoder_key_padding_mask"][0, self.position] = 1, 0
        indices = {"input_ids": np.int32([token]), "cache_length": np.int32([self.position])}
        outputs = self.decoder.predict(
            self.inputs | self.caches | indices | {"kv_cache_update_mask": written}
        )
        for name, cache in self.caches.items():
            cache[..., self.position] = outputs[f"{name}_updates"][..., 0]
        self.position += 1
        return outputs

    def transcribe(self, samples, most=220):
        """Greedy ids with no times, in the language that it detects, without the end token."""
        settings, tokens = self.settings, []
        self.start(samples)
        scores = self.step(settings["decoder_start_token_id"])["logits"][0, 0]
        language = max(settings["lang_to_id"].values(), key=lambda id: scores[id])
        for token in (language, settings["task_to_id"]["transcribe"], settings["no_timestamps_token_id"]):
            scores = self.step(token)["logits"][0, 0]
        scores[settings["begin_suppress_tokens"]] = -np.inf
        while len(tokens) < most:
            scores[settings["suppress_tokens"]] = -np.inf
            if (token := int(scores.argmax())) == settings["eos_token_id"]:
                break
            tokens.append(token)
            scores = self.step(token)["logits"][0, 0]
        return tokens
