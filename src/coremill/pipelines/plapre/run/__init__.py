"""Speak: `Synthesizer`, and the steps from text to codec indices and from those to sound."""

from collections.abc import Iterator, Sequence

from coremill import Speech, Utterance
from coremill.formats.tensors import Array
from coremill.media.audio import AudioSource
from coremill.pipelines.plapre.run.sound import SoundMaker
from coremill.pipelines.plapre.run.synthesizer import UtteranceMaker
from coremill.pipelines.plapre.run.voices import SpeakerSource, choose_voice, voice_of, with_speaker
from coremill.pipelines.text.run import TextModel
from coremill.runtime.sampling import Sampler, Sampling
from coremill.runtime.step import Tokens


class Synthesizer(TextModel):
    """A bundle that speaks."""

    @property
    def makes_sound(self) -> bool:
        """Whether it holds a codec and a vocoder."""
        return self._runner.manifest.recipe.codec is not None

    @property
    def sample_rate(self) -> int:
        """The sample rate of its speech, in hertz."""
        return int(self._runner.manifest.recipe.prompt.sample_rate)

    def speak(
        self,
        text: str,
        *,
        voice: str | None = None,
        speaker: SpeakerSource | None = None,
        split_sentences: bool = True,
        max_tokens: int = 500,
        temperature: float = 0.8,
        top_k: int | None = 50,
        top_p: float | None = 0.95,
        seed: int | None = None,
        sound: bool = True,
    ) -> Speech:
        """Say a text. Returns the codec's indices, and their sound if the bundle can make it.

        Args:
            text: What to say.
            voice: The name of one of the bundle's voices. By default, the first.
            speaker: In place of `voice`: a speaker vector, its file, or a recording.
            split_sentences: Whether each sentence is said alone.
            max_tokens: The limit for each utterance. 25 make a second.
            temperature: For sampling, with `top_k` and `top_p`.
            seed: Makes the sampling and the vocoder's noise repeatable.
            sound: False makes only the indices.
        """
        maker = self._maker(voice, speaker, Sampling(temperature, top_k, top_p, seed), max_tokens)
        decode = SoundMaker(self._runner, seed).decode if sound and self.makes_sound else None
        return maker.speak(text, split_sentences, decode)

    def stream_speech(
        self,
        text: str,
        *,
        voice: str | None = None,
        speaker: SpeakerSource | None = None,
        max_tokens: int = 500,
        temperature: float = 0.8,
        top_k: int | None = 50,
        top_p: float | None = 0.95,
        seed: int | None = None,
    ) -> Iterator[Utterance]:
        """Yield each sentence with its sound, before the next is begun. The keywords are those of `speak`."""
        decode = SoundMaker(self._runner, seed).decode
        maker = self._maker(voice, speaker, Sampling(temperature, top_k, top_p, seed), max_tokens)
        return maker.stream(text, True, decode)

    def synthesize(
        self,
        codes: Sequence[int] | Array,
        *,
        voice: str | None = None,
        speaker: SpeakerSource | None = None,
        seed: int | None = None,
    ) -> Array:
        """Turn the codec's indices into float32 samples. `seed` decides the vocoder's noise."""
        return SoundMaker(self._runner, seed).decode(codes, choose_voice(self._runner, voice, speaker))

    def encode_voice(self, recording: AudioSource) -> Array:
        """Return the vector for `speaker`, from a sound file or from float samples at `sample_rate`."""
        return voice_of(self._runner, recording)

    def _maker(
        self, voice: str | None, speaker: SpeakerSource | None, sampling: Sampling, max_tokens: int
    ) -> UtteranceMaker:
        sampler = Sampler(self._runner.tokenizer.has_token, sampling)
        return UtteranceMaker(self._runner, choose_voice(self._runner, voice, speaker), sampler, max_tokens)

    def _with_speaker(self, tokens: Tokens, speaker: SpeakerSource) -> Tokens:
        return with_speaker(self._runner, tokens, choose_voice(self._runner, None, speaker))
