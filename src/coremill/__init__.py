"""Turn language-model checkpoints into Core ML bundles, run them anywhere, and check them.

The names in `__all__` are the public interface. The modules under this package are not.
"""

import importlib
from typing import TYPE_CHECKING, Any

from coremill.errors import (
    BundleChangedError,
    ContextFullError,
    CoremillError,
    CoremillWarning,
    OptionError,
    UnsupportedError,
    WrongTaskError,
)
from coremill.version import VERSION as __version__

if TYPE_CHECKING:
    from coremill.builder.options import ConvertOptions
    from coremill.bundle import Bundle, load
    from coremill.checks.evaluation import Evaluation, evaluate
    from coremill.checks.linting.findings import Finding, LintReport, Place
    from coremill.checks.linting.lint import lint
    from coremill.checks.metrics import Comparison
    from coremill.checks.report.results import GreedyRun, LayerTrace, Report, Stage
    from coremill.checks.verification.verify import verify
    from coremill.conversion.compile import compile_bundle
    from coremill.conversion.convert import convert
    from coremill.conversion.publish import Publication, publish
    from coremill.conversion.summary import Summary
    from coremill.conversion.upgrade import upgrade
    from coremill.engines import COMPUTE_UNITS, ENGINE_NAMES
    from coremill.engines.base import State
    from coremill.engines.model import Model
    from coremill.media.sound_files import encode_sound, stream_sound
    from coremill.pipelines.d1a.run import Decider
    from coremill.pipelines.embed.run import Embedder
    from coremill.pipelines.plapre.run import Synthesizer
    from coremill.pipelines.plapre.run.synthesizer import Speech, Utterance
    from coremill.pipelines.text.run import TextModel
    from coremill.pipelines.text.run.chat import Chat
    from coremill.pipelines.text.run.generation import Candidate, Delta, Generation, TextStream
    from coremill.pipelines.text.run.logprobs import Logprob
    from coremill.pipelines.vision.run import VisionModel
    from coremill.pipelines.vision.run.ocr import OcrPages, OcrResult, PageStream
    from coremill.runtime.self_test import SelfTestResult
    from coremill.transcription import Transcriber
    from coremill.transcription.transcript import Segment, Transcript, Word
    from coremill.utils.progress import on_progress

__all__ = [
    "COMPUTE_UNITS",
    "ENGINE_NAMES",
    "Bundle",
    "BundleChangedError",
    "Candidate",
    "Chat",
    "Comparison",
    "ContextFullError",
    "ConvertOptions",
    "CoremillError",
    "CoremillWarning",
    "Decider",
    "Delta",
    "Embedder",
    "Evaluation",
    "Finding",
    "Generation",
    "GreedyRun",
    "LayerTrace",
    "LintReport",
    "Logprob",
    "Model",
    "OcrPages",
    "OcrResult",
    "OptionError",
    "PageStream",
    "Place",
    "Publication",
    "Report",
    "Segment",
    "SelfTestResult",
    "Speech",
    "Stage",
    "State",
    "Summary",
    "Synthesizer",
    "TextModel",
    "TextStream",
    "Transcriber",
    "Transcript",
    "UnsupportedError",
    "Utterance",
    "VisionModel",
    "Word",
    "WrongTaskError",
    "__version__",
    "compile_bundle",
    "convert",
    "encode_sound",
    "evaluate",
    "lint",
    "load",
    "on_progress",
    "publish",
    "stream_sound",
    "upgrade",
    "verify",
]

# Imported on first use, so that `coremill --help` loads not even numpy.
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
    "engines.base": "State",
    "engines.model": "Model",
    "engines": "COMPUTE_UNITS ENGINE_NAMES",
    "runtime.self_test": "SelfTestResult",
    "pipelines.vision.run.ocr": "OcrPages OcrResult PageStream",
    "media.sound_files": "encode_sound stream_sound",
    "pipelines.plapre.run.synthesizer": "Speech Utterance",
    "pipelines.text.run.chat": "Chat",
    "pipelines.text.run.generation": "Candidate Delta Generation TextStream",
    "pipelines.text.run.logprobs": "Logprob",
    "transcription.transcript": "Segment Transcript Word",
    "utils.progress": "on_progress",
    "conversion.upgrade": "upgrade",
    "pipelines.text.run": "TextModel",
    "pipelines.vision.run": "VisionModel",
    "pipelines.plapre.run": "Synthesizer",
    "pipelines.embed.run": "Embedder",
    "pipelines.d1a.run": "Decider",
    "transcription": "Transcriber",
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"coremill.{module}"), name)
    raise AttributeError(f"module 'coremill' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
