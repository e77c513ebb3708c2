"""Turn language-model checkpoints into Core ML bundles, run them anywhere, and check them.

The names in `__all__` are the public interface. The modules under this package are not.
"""

import importlib
from typing import TYPE_CHECKING, Any

from coremill.version import VERSION

__version__ = VERSION

# The public names, by module. Each is imported on first use, so that `coremill --help` does not load numpy.
_HOMES = {
    "builder.options": "ConvertOptions",
    "bundle": "Bundle load",
    "checks.evaluation": "Evaluation evaluate",
    "checks.linting.findings": "Finding LintReport Place",
    "checks.linting.lint": "lint",
    "checks.metrics": "Comparison",
    "checks.report.results": "GreedyRun LayerTrace Report Stage",
    "checks.verification.verify": "verify",
    "conversion.compile": "compile_bundle",
    "conversion.convert": "convert",
    "conversion.publish": "Publication publish",
    "conversion.summary": "Summary",
    "conversion.upgrade": "upgrade",
    "engines": "COMPUTE_UNITS ENGINE_NAMES",
    "engines.base": "State",
    "engines.model": "Model",
    "errors": "BundleChangedError ContextFullError CoremillError CoremillWarning "
    "OptionError UnsupportedError WrongTaskError",
    "media.sound_files": "encode_sound stream_sound",
    "pipelines.d1a.run": "Decider",
    "pipelines.embed.run.embedding": "Embedder",
    "pipelines.embed.run.scoring": "Scorer",
    "pipelines.plapre.run": "Synthesizer",
    "pipelines.plapre.run.synthesizer": "Speech Utterance",
    "pipelines.text.run": "TextModel",
    "pipelines.text.run.chat": "Chat",
    "pipelines.text.run.generation": "Candidate Delta Generation TextStream",
    "pipelines.text.run.logprobs": "Logprob",
    "pipelines.vision.run": "VisionModel",
    "pipelines.vision.run.blocks": "PageBlock TableCell TableGrid",
    "pipelines.vision.run.ocr": "OcrPages OcrResult PageStream",
    "pipelines.vision.run.page_reader": "OcrPage",
    "runtime.self_test": "SelfTestResult",
    "pipelines.qwen3_asr.run.aligner": "Aligner",
    "transcription": "Transcriber TranscriptStream",
    "transcription.live": "LiveTranscription",
    "transcription.transcript": "Segment Transcript Word",
    "utils.progress": "on_progress",
}
_NAMES = sorted(["__version__", *" ".join(_HOMES.values()).split()])

if TYPE_CHECKING:  # the same names, for type checkers and editors
    from coremill.builder.options import ConvertOptions as ConvertOptions
    from coremill.bundle import Bundle as Bundle
    from coremill.bundle import load as load
    from coremill.checks.evaluation import Evaluation as Evaluation
    from coremill.checks.evaluation import evaluate as evaluate
    from coremill.checks.linting.findings import Finding as Finding
    from coremill.checks.linting.findings import LintReport as LintReport
    from coremill.checks.linting.findings import Place as Place
    from coremill.checks.linting.lint import lint as lint
    from coremill.checks.metrics import Comparison as Comparison
    from coremill.checks.report.results import GreedyRun as GreedyRun
    from coremill.checks.report.results import LayerTrace as LayerTrace
    from coremill.checks.report.results import Report as Report
    from coremill.checks.report.results import Stage as Stage
    from coremill.checks.verification.verify import verify as verify
    from coremill.conversion.compile import compile_bundle as compile_bundle
    from coremill.conversion.convert import convert as convert
    from coremill.conversion.publish import Publication as Publication
    from coremill.conversion.publish import publish as publish
    from coremill.conversion.summary import Summary as Summary
    from coremill.conversion.upgrade import upgrade as upgrade
    from coremill.engines import COMPUTE_UNITS as COMPUTE_UNITS
    from coremill.engines import ENGINE_NAMES as ENGINE_NAMES
    from coremill.engines.base import State as State
    from coremill.engines.model import Model as Model
    from coremill.errors import BundleChangedError as BundleChangedError
    from coremill.errors import ContextFullError as ContextFullError
    from coremill.errors import CoremillError as CoremillError
    from coremill.errors import CoremillWarning as CoremillWarning
    from coremill.errors import OptionError as OptionError
    from coremill.errors import UnsupportedError as UnsupportedError
    from coremill.errors import WrongTaskError as WrongTaskError
    from coremill.media.sound_files import encode_sound as encode_sound
    from coremill.media.sound_files import stream_sound as stream_sound
    from coremill.pipelines.d1a.run import Decider as Decider
    from coremill.pipelines.embed.run.embedding import Embedder as Embedder
    from coremill.pipelines.embed.run.scoring import Scorer as Scorer
    from coremill.pipelines.plapre.run import Synthesizer as Synthesizer
    from coremill.pipelines.plapre.run.synthesizer import Speech as Speech
    from coremill.pipelines.plapre.run.synthesizer import Utterance as Utterance
    from coremill.pipelines.qwen3_asr.run.aligner import Aligner as Aligner
    from coremill.pipelines.text.run import TextModel as TextModel
    from coremill.pipelines.text.run.chat import Chat as Chat
    from coremill.pipelines.text.run.generation import Candidate as Candidate
    from coremill.pipelines.text.run.generation import Delta as Delta
    from coremill.pipelines.text.run.generation import Generation as Generation
    from coremill.pipelines.text.run.generation import TextStream as TextStream
    from coremill.pipelines.text.run.logprobs import Logprob as Logprob
    from coremill.pipelines.vision.run import VisionModel as VisionModel
    from coremill.pipelines.vision.run.blocks import PageBlock as PageBlock
    from coremill.pipelines.vision.run.blocks import TableCell as TableCell
    from coremill.pipelines.vision.run.blocks import TableGrid as TableGrid
    from coremill.pipelines.vision.run.ocr import OcrPages as OcrPages
    from coremill.pipelines.vision.run.ocr import OcrResult as OcrResult
    from coremill.pipelines.vision.run.ocr import PageStream as PageStream
    from coremill.pipelines.vision.run.page_reader import OcrPage as OcrPage
    from coremill.runtime.self_test import SelfTestResult as SelfTestResult
    from coremill.transcription import Transcriber as Transcriber
    from coremill.transcription import TranscriptStream as TranscriptStream
    from coremill.transcription.live import LiveTranscription as LiveTranscription
    from coremill.transcription.transcript import Segment as Segment
    from coremill.transcription.transcript import Transcript as Transcript
    from coremill.transcription.transcript import Word as Word
    from coremill.utils.progress import on_progress as on_progress
else:  # a computed `__all__` would hide those names from them
    __all__ = _NAMES


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"coremill.{module}"), name)
    raise AttributeError(f"module 'coremill' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_NAMES})
