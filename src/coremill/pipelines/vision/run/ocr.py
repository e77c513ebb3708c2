"""Read the text in pictures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from coremill.errors import ContextFullError, CoremillError, OptionError, warn
from coremill.media.images import ImageSource, Page, read_pages
from coremill.pipelines.text.run.generation import Generation, TextStream
from coremill.pipelines.vision.recipe import OcrPrompt, VisionRecipe
from coremill.pipelines.vision.run.strips import Strip, cut_strips, place_boxes, without_overlap
from coremill.pipelines.vision.run.views import image_vectors, view_of, with_image
from coremill.runtime.runner import Runner
from coremill.runtime.session import Session, StopReason
from coremill.runtime.step import Tokens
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
    pages: tuple[Generation, ...]

    @staticmethod
    def of(pages: Sequence[Generation]) -> "OcrResult":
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
        self._instruction = asked.instruction
        self._reads_text = task not in ("layout", "table")  # those describe a whole page
        self._max_tokens = asked.max_tokens if max_tokens is None else check_int("max_tokens", max_tokens, 1)

    def strips(self, page: Page) -> list[Strip]:
        """Return the parts in which a page is read."""
        if self._reads_text:
            return list(cut_strips(page.picture, self._recipe))
        return [Strip((0, 0, *page.picture.size))]

    def start(self, page: Page) -> TextStream:
        """Encode a page, and return the stream of its text."""
        context, view = self._runner.manifest.context, view_of(page, self._recipe)
        ids = view.prompt_ids(self._runner.tokenizer, self._instruction)
        if len(ids) > context:
            raise ContextFullError(
                f"{page.name} and its prompt make {len(ids)} tokens, but this bundle's context is "
                f"{context}. Convert again with `context` well above {len(ids)}, to leave room for the text."
            )
        prompt = with_image(Tokens.of(ids), view, image_vectors(self._runner, view))
        return TextStream(Session(self._runner), prompt, max_tokens=self._max_tokens)

    def finish(self, page: Page, reply: TextStream) -> Generation:
        """Run a page's stream to its end, and warn if the text was cut short."""
        result, context = reply.result(), self._runner.manifest.context
        cut = f"{page.name} was cut short after {len(result.tokens)} tokens"
        if result.stop_reason == "context":
            room = self._max_tokens or 2 * context - result.prompt_tokens
            warn(
                f"{cut}: the image and prompt take {result.prompt_tokens} of the context's {context}. "
                f"Converting with `context={result.prompt_tokens + room}` would leave room for {room}."
            )
        elif result.stop_reason == "max_tokens":
            warn(f"{cut}, which is the limit. Raise `max_tokens` for more.")
        return result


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
        self._result: Generation | None = None
        self._pieces = self._read(task, page)

    def _read(self, task: OcrTask, page: Page) -> Iterator[str]:
        strips = task.strips(page)
        if len(strips) == 1:
            reply = task.start(page)
            yield from reply
            self._result = task.finish(page, reply)
            return
        replies: list[Generation] = []
        whole = ""
        for number, strip in enumerate(strips, 1):
            part = Page(f"{page.name}, strip {number}", page.picture.crop(strip.box))
            if len(set(part.picture.convert("L").getextrema())) == 1 and (replies or number < len(strips)):
                continue  # a model would make something up for a blank strip
            replies.append(task.finish(part, task.start(part)))
            text = place_boxes(replies[-1].text.strip(), strip, page.picture.size)
            if strip.overlaps:
                text = without_overlap(whole, text)
            if text:
                piece = "\n" * bool(whole) + text
                yield piece
                whole += piece
        self._result = replace(
            next((reply for reply in replies if reply.stop_reason != "eos"), replies[0]),
            text=whole,
            tokens=[id for reply in replies for id in reply.tokens],
            prompt_tokens=sum(reply.prompt_tokens for reply in replies),
            prompt_seconds=sum(reply.prompt_seconds for reply in replies),
            decode_seconds=sum(reply.decode_seconds for reply in replies),
        )

    def __iter__(self) -> Iterator[str]:
        return self._pieces

    def result(self) -> Generation:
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
