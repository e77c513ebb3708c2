"""Read the text in pictures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from coremill.errors import ContextFullError, CoremillError, OptionError, warn
from coremill.media.images import ImageSource, Page, read_pages
from coremill.pipelines.text.run.constraints import GrammarConstraint, Grammars
from coremill.pipelines.text.run.generation import Generation, TextStream
from coremill.pipelines.vision.recipe import OcrPrompt, VisionRecipe
from coremill.pipelines.vision.run.blocks import PageBlock
from coremill.pipelines.vision.run.page_reader import Attempt, OcrPage, PageReader, is_stuck, joined_markdown
from coremill.pipelines.vision.run.pictures import Picture
from coremill.pipelines.vision.run.strips import Strip, cut_strips, place_blocks, place_boxes, without_overlap
from coremill.pipelines.vision.run.views import image_vectors, view_of, with_image
from coremill.runtime.runner import Runner
from coremill.runtime.sampling import Sampler, Sampling
from coremill.runtime.session import Session, StopReason
from coremill.runtime.step import Tokens
from coremill.utils import progress
from coremill.utils.keywords import check_int


@dataclass(frozen=True)
class OcrResult:
    """The text read from all the pages of one image.

    Attributes:
        text: The pages' texts, with a blank line between them.
        tokens: The token ids generated for all pages.
        stop_reason: That of the first page that was cut short, or else "eos".
        engine: The name of the engine that ran the model.
        pages: Each page's own result.
    """

    text: str
    tokens: list[int]
    stop_reason: StopReason
    engine: str
    pages: tuple[OcrPage, ...]

    @property
    def markdown(self) -> str:
        """The pages as Markdown, with a blank line between them."""
        return joined_markdown(self.pages)

    @property
    def blocks(self) -> list[PageBlock]:
        """The blocks of all pages, in reading order."""
        return [block for page in self.pages for block in page.blocks]

    @staticmethod
    def of(pages: Sequence[OcrPage]) -> "OcrResult":
        """Join the results of an image's pages."""
        cut_short = next((page for page in pages if page.stop_reason != "eos"), pages[0])
        text = "\n\n".join(page.text for page in pages)
        tokens = [id for page in pages for id in page.tokens]
        return OcrResult(text, tokens, cut_short.stop_reason, cut_short.engine, tuple(pages))


class OcrTask:
    """Reads pages with one instruction: `prompt`, that of `task`, or else the recipe's default."""

    def __init__(self, runner: Runner, prompt: str | None, task: str | None, max_tokens: int | None) -> None:
        self._runner = runner
        self._recipe: VisionRecipe = runner.manifest.recipe
        prompts = self._recipe.ocr
        if prompt is not None and task is not None:
            raise OptionError(
                "A task is a prompt that the model knows. Give `task` or `prompt`, not both.", "task"
            )
        if task is not None and task not in prompts.tasks:
            raise OptionError(f"There is no task {task!r}. Choose from: {', '.join(prompts.tasks)}.", "task")
        asked = OcrPrompt(prompt) if prompt is not None else prompts.tasks[task] if task else prompts.default
        limit = check_int("max_tokens", max_tokens, 1)
        self._asked = OcrPrompt(asked.instruction, limit or asked.max_tokens)
        self._task = task or "page"
        self._reader = (
            PageReader(prompts, prompts.blocks, self._ask, limit)
            if prompts.blocks and prompt is None
            else None
        )
        self._encoded: tuple[Page, Picture] | None = None  # the latest, for its next attempt

    def strips(self, page: Page) -> list[Strip]:
        """Return the parts in which a page is read."""
        if self._task in ("layout", "table"):  # those describe a whole page
            return [Strip((0, 0, *page.picture.size))]
        return list(cut_strips(page.picture, self._recipe))

    def _prompt(self, page: Page, instruction: str) -> Tokens:
        if not (self._encoded and self._encoded[0] is page):
            self._encoded = page, Picture(view_of(page, self._recipe, self._recipe.ocr.resize))
        context, picture = self._runner.manifest.context, self._encoded[1]
        ids = picture.view.prompt_ids(self._runner.tokenizer, instruction)
        if len(ids) > context:
            raise ContextFullError(
                f"{page.name} and its prompt make {len(ids)} tokens, but this bundle's context is "
                f"{context}. Convert again with `context` well above {len(ids)}, to leave room for the text."
            )
        if picture.vectors is None:
            picture.vectors = image_vectors(self._runner, picture.view)
        return with_image(Tokens.of(ids), picture.view, picture.vectors)

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._runner.tokenizer, self._runner.manifest.text.end_ids)

    def _ask(self, page: Page, attempt: Attempt) -> Generation:
        has_token, end_ids = self._runner.tokenizer.has_token, self._runner.manifest.text.end_ids
        constraint = None
        if attempt.schema:
            constraint = GrammarConstraint([self._grammars.of_schema(attempt.schema)], has_token, end_ids, [])
        sampling = Sampling(attempt.temperature, top_p=attempt.top_p, seed=attempt.seed)
        prompt, limit = self._prompt(page, attempt.prompt.instruction), attempt.prompt.max_tokens
        reply = TextStream(
            Session(self._runner), prompt, Sampler(has_token, sampling, (), constraint), limit, logprobs=0
        )
        tokens, most = list[int](), limit or self._runner.manifest.context
        for delta in reply.deltas():
            tokens += [delta.logprob.id] if delta.logprob else []
            progress.report("Reading", len(tokens), most)
            if attempt.stops_when_stuck and is_stuck(tokens):
                reply.cancel()
        progress.report("Reading", most, most)
        return reply.result()

    def read(self, page: Page) -> Iterator[str | OcrPage]:
        """Yield a page's text as it comes, and last its result. A reply that may be discarded is held until it ends."""
        if self._reader:
            result = self._reader.read(page, self._task)
            yield from filter(None, [result.text])
        else:
            prompt = self._prompt(page, self._asked.instruction)
            reply = TextStream(Session(self._runner), prompt, max_tokens=self._asked.max_tokens)
            yield from reply
            result = OcrPage.of([reply.result()], page, markdown=reply.result().text)
        self._warn_of_losses(page, result)
        yield result

    def _warn_of_losses(self, page: Page, result: OcrPage) -> None:
        context = self._runner.manifest.context
        cut = f"{page.name} was cut short after {len(result.tokens)} tokens"
        if result.fell_back and result.stop_reason != "eos":
            warn(f"A part of {page.name} was cut short.")
        elif result.stop_reason == "context":
            room = self._asked.max_tokens or 2 * context - result.prompt_tokens
            warn(
                f"{cut}: the image and prompt take {result.prompt_tokens} of the context's {context}. "
                f"Converting with `context={result.prompt_tokens + room}` would leave room for {room}."
            )
        elif result.stop_reason == "max_tokens":
            warn(f"{cut}, which is the limit. Raise `max_tokens` for more.")
        if result.error:
            warn(f"Nothing was found in {page.name}, as the model's reply is not a JSON list.")


class PageStream:
    """The text of one page. Iterate over it for the text as it comes, or call `result()`.

    Attributes:
        image: The source that the page is from.
        number: The page's number in it, counted from 1.
        name: What messages call the page.
    """

    def __init__(self, task: OcrTask, image: ImageSource, number: int, page: Page) -> None:
        self.image = image
        self.number = number
        self.name = page.name
        self._result: OcrPage | None = None
        self._pieces = self._read(task, page)

    def _read(self, task: OcrTask, page: Page) -> Iterator[str]:
        strips = task.strips(page)
        if len(strips) == 1:
            for piece in task.read(page):
                if isinstance(piece, str):
                    yield piece
                else:
                    self._result = piece
            return
        replies: list[OcrPage] = []
        blocks: list[PageBlock] = []
        whole = ""
        for number, strip in enumerate(strips, 1):
            part = Page(f"{page.name}, strip {number}", page.picture.crop(strip.box))
            if len(set(part.picture.convert("L").getextrema())) == 1 and (replies or number < len(strips)):
                continue  # a model would make something up for a blank strip
            replies += [result for result in task.read(part) if isinstance(result, OcrPage)]
            blocks += place_blocks(replies[-1].blocks, strip, blocks)
            text = place_boxes(replies[-1].text.strip(), strip, page.picture.size)
            if strip.overlaps:
                text = without_overlap(whole, text)
            if text:
                piece = "\n" * bool(whole) + text
                yield piece
                whole += piece
        is_plain = all(reply.markdown == reply.text for reply in replies)
        self._result = OcrPage.of(
            replies,
            page,
            text=whole,
            markdown=whole if is_plain else joined_markdown(blocks or replies),
            blocks=tuple(blocks),
            fell_back=any(reply.fell_back for reply in replies),
            error=any(reply.error for reply in replies),
        )

    def __iter__(self) -> Iterator[str]:
        return self._pieces

    def result(self) -> OcrPage:
        """Read what is left of the page, and return the whole."""
        for _ in self._pieces:
            pass
        if self._result is None:
            raise CoremillError(f"{self.name} could not be read, as the earlier error said.")
        return self._result


class OcrPages:
    """A `PageStream` for each page of some images. Creating it decodes them all, so a bad file is refused early."""

    def __init__(self, task: OcrTask, images: Sequence[ImageSource]) -> None:
        self._task = task
        self._images = images
        self._count = sum(1 for image in images for _ in read_pages(image))

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[PageStream]:
        for image in self._images:
            for number, page in enumerate(read_pages(image), 1):
                yield PageStream(self._task, image, number, page)
