"""A checkpoint in the `surya` layout, with the sample on which every command works."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from PIL import Image, ImageDraw

from coremill.builder.options import ConvertOptions
from coremill.builder.reading import locate_checkpoint
from coremill.conversion.job import Job
from coremill.engines.base import Engine
from coremill.engines.select import select_engine
from coremill.errors import CoremillError
from coremill.media.images import Page
from coremill.pipelines.vision.recipe import SAMPLE_INSTRUCTION, SAMPLE_LINES, SAMPLE_SIZE
from coremill.pipelines.vision.run.views import view_of
from coremill.runtime.runner import Runner
from coremill.runtime.tokenizer import Tokenizer


def sample_page() -> Page:
    """Draw the script's sample invoice."""
    picture = Image.new("RGB", SAMPLE_SIZE, "white")
    ImageDraw.Draw(picture).text((40, 80), SAMPLE_LINES, fill="black")
    return Page("The sample", picture)


def _check_ports(runner: Runner, plan: str, package: Path) -> None:
    (call,) = runner.manifest.plans[plan].calls
    wanted, found = runner.manifest.function(call), runner.executable(call).function
    shapes = {value.name: value.type.shape for value in (*found.inputs, *found.outputs)}
    for port in (*wanted.inputs, *wanted.outputs):
        if port.name not in shapes:
            raise CoremillError(f"{package} has no {port.name}, so it is not this model's {plan} package.")
        if (shape := shapes[port.name]) is not None and shape != port.shape:
            raise CoremillError(
                f"{package}: {port.name} is {list(shape)}, and {list(port.shape)} is needed. Give the "
                "--model-id and --max-cache-length that it was exported with."
            )


class Project:
    """A Surya checkpoint, with the sample page and its prompt's token ids."""

    def __init__(self, model_id: str, cache_length: int) -> None:
        self.model_id = model_id
        self.cache_length = cache_length
        self.location, self._config = locate_checkpoint(model_id, None)
        shortest = ConvertOptions(layout="surya", prompt_length=1)
        manifest = Job(self.location, self._config, shortest).outline().manifest
        self.tokenizer = Tokenizer(self.location.folder, manifest)
        self.page = sample_page()
        self.view = view_of(self.page, manifest.recipe)
        self.ids = self.view.prompt_ids(self.tokenizer, SAMPLE_INSTRUCTION)

    def require_room(self, steps: int) -> None:
        """Raise unless the cache holds the sample's prompt and `steps` more tokens."""
        if (needed := len(self.ids) + steps) > self.cache_length:
            raise CoremillError(
                f"The sample's {len(self.ids)} tokens and {steps} steps need {needed} cache slots, and "
                f"--max-cache-length is {self.cache_length}. Raise it."
            )

    def job(self, precision: str = "fp16", cache_length: int | None = None) -> Job:
        """Return the job that converts the checkpoint to the `surya` layout, for the sample's prompt length."""
        context = cache_length or self.cache_length
        options = ConvertOptions(
            layout="surya", prompt_length=len(self.ids), precision=precision, context=context
        )
        return Job(self.location, self._config, options)

    @contextmanager
    def _saved(self, job: Job, packages: list[str], engine: Engine) -> Iterator[Runner]:
        with tempfile.TemporaryDirectory(prefix="coremill-") as folder:
            yield Runner(Path(folder), job.write(Path(folder), only=packages).manifest, engine)

    @contextmanager
    def own_graph(self, plan: str, cache_length: int | None = None) -> Iterator[Runner]:
        """Yield a runner for one plan, built at fp32 and run by the interpreter."""
        job = self.job("fp32", cache_length)
        packages = [call.package for call in job.outline().manifest.plans[plan].calls]
        with self._saved(job, packages, select_engine("portable")) as runner:
            yield runner

    @contextmanager
    def packages(self, by_plan: Mapping[str, Path], engine: Engine) -> Iterator[Runner]:
        """Yield a runner with the caller's packages in the places of those that `convert` would write."""
        for package in by_plan.values():
            if not package.exists():
                raise CoremillError(f"{package} does not exist. Write it with one of the export commands.")
        with self._saved(self.job(), [], engine) as runner:
            for plan, package in by_plan.items():
                (call,) = runner.manifest.plans[plan].calls
                runner.substitute(call, engine.load(package, None))
                _check_ports(runner, plan, package)
            yield runner
