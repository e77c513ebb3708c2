"""Read pictures: `VisionModel`, and the steps from a picture to its text."""

from coremill.media.images import ImageSource, read_page
from coremill.pipelines.text.run import TextModel
from coremill.pipelines.vision.run.ocr import OcrPages, OcrResult, OcrTask
from coremill.pipelines.vision.run.pictures import Pictures
from coremill.pipelines.vision.run.views import image_vectors, view_of, with_image
from coremill.runtime.step import Tokens


class VisionModel(TextModel):
    """A bundle that generates text, and reads images: alone with `ocr`, or as parts of messages."""

    def ocr(
        self,
        image: ImageSource,
        *,
        prompt: str | None = None,
        task: str | None = None,
        max_tokens: int | None = None,
    ) -> OcrResult:
        """Read the text of a picture. Surya also gives its blocks, or a table's cells.

        Args:
            image: A Pillow image, or a file or its bytes. Every page of a file is read.
            prompt: An instruction in place of the model's default.
            task: One of Surya's prompts: "page", "block", "layout" or "table".
            max_tokens: The limit for each page.
        """
        pages = self.stream_ocr(image, prompt=prompt, task=task, max_tokens=max_tokens)
        return OcrResult.of([page.result() for page in pages])

    def stream_ocr(
        self,
        *images: ImageSource,
        prompt: str | None = None,
        task: str | None = None,
        max_tokens: int | None = None,
    ) -> OcrPages:
        """Return a stream of text for each page of any number of images. The keywords are those of `ocr`."""
        return OcrPages(OcrTask(self._runner, prompt, task, max_tokens), images)

    def _image_reader(self) -> Pictures:
        return Pictures(self._runner)

    def _with_image(self, tokens: Tokens, image: ImageSource) -> Tokens:
        view = view_of(read_page(image), self._runner.manifest.recipe)
        return with_image(tokens, view, image_vectors(self._runner, view))
