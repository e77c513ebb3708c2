"""A tiny random Whisper with a window of 2 s, and a script for its replies."""

import numpy as np
import torch
import transformers
from tokenizers import pre_tokenizers

from coremill.pipelines.whisper.run import reader
from coremill.runtime.session import Session
from tests.support.checkpoints import randomize
from tests.support.speech import RATE

VECTORS, WINDOW = 100, 2 * RATE
WORDS = sorted(pre_tokenizers.ByteLevel.alphabet())
NAMES = (
    "endoftext startoftranscript en de ja translate transcribe startoflm startofprev nocaptions notimestamps"
)
IDS = {name: id for id, name in enumerate(NAMES.split(), len(WORDS))}
END, FIRST_TIME = IDS["endoftext"], IDS["notimestamps"] + 1
ALIGNMENT_HEADS = [[1, 0], [2, 1], [2, 3]]
SIZES = {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 3,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 56,
    "decoder_ffn_dim": 40,
    "max_source_positions": VECTORS,
    "max_target_positions": 96,
    "vocab_size": FIRST_TIME + VECTORS + 1,
}


def save_whisper(folder, multilingual=True, **sizes):
    """Returns the model."""
    special = {"decoder_start_token_id": IDS["startoftranscript"], "eos_token_id": END, "pad_token_id": END}
    special |= {"bos_token_id": END, "begin_suppress_tokens": [WORDS.index("Ġ"), END]}
    config = transformers.WhisperConfig(**SIZES | sizes, **special, attn_implementation="eager")
    model = randomize(transformers.WhisperForConditionalGeneration(config))
    languages = {
        "lang_to_id": {f"<|{code}|>": IDS[code] for code in ("en", "de", "ja")},
        "task_to_id": {task: IDS[task] for task in ("transcribe", "translate")},
    }
    model.generation_config = transformers.GenerationConfig(
        **special,
        **(languages if multilingual else {}),
        suppress_tokens=[1, 2, *range(END + 1, IDS["notimestamps"])],
        is_multilingual=multilingual,
        no_timestamps_token_id=IDS["notimestamps"],
        prev_sot_token_id=IDS["startofprev"],
        max_initial_timestamp_index=10,
        alignment_heads=ALIGNMENT_HEADS,
    )
    model.save_pretrained(folder)
    tokenizer = transformers.WhisperTokenizer(
        {word: id for id, word in enumerate([*WORDS, "<|endoftext|>"])}, []
    )
    tokenizer.add_tokens([f"<|{name}|>" for name in IDS], special_tokens=True)
    tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(VECTORS + 1)])
    tokenizer.save_pretrained(folder)
    return model


def features_of(model, samples):
    extractor, length = (
        transformers.WhisperFeatureExtractor(model.config.num_mel_bins),
        320 * model.config.max_source_positions,
    )
    return extractor(samples, sampling_rate=RATE, max_length=length, return_tensors="pt").input_features


@torch.no_grad()
def reference_run(model, samples, ids):
    return model(features_of(model, samples), decoder_input_ids=torch.tensor([ids]), output_attentions=True)


def spelled(*parts):
    """Ids for texts, and for times in seconds."""
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    return [
        id
        for part in parts
        for id in (
            map(WORDS.index, spell(part)[0][0]) if isinstance(part, str) else [FIRST_TIME + round(50 * part)]
        )
    ]


class Script:
    """Each attempt favours the next reply's ids, and then the end. The rules and the sampler still run."""

    def __init__(self, monkeypatch):
        self.replies, self.prompts, self.heard = [], [], []
        generate, encode = Session.generate, reader.encode_window

        def scripted(session, logits, choose):
            self.prompts.append(list(session.ids))
            wanted, force = (
                self.replies.pop(0) if isinstance(self.replies[0], tuple) else (self.replies.pop(0), 99)
            )
            ids = iter(wanted)
            return generate(
                session,
                logits,
                lambda row: choose(np.float32(force) * (np.arange(len(row)) == next(ids, END))),
            )

        monkeypatch.setattr(Session, "generate", scripted)
        monkeypatch.setattr(
            reader, "encode_window", lambda *given: self.heard.append(given[-1]) or encode(*given)
        )


def timed(transcript):
    return [(round(each.start, 2), round(each.end, 2), each.text) for each in transcript.segments]
