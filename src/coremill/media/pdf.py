"""Draw a PDF's pages, through PDFium."""

import math
import threading
from collections.abc import Iterator
from typing import BinaryIO

import pypdfium2
from PIL import Image

from coremill.errors import CoremillError

_DPI, _POINTS = 200, 72
_LOCK = threading.Lock()  # PDFium serves one thread at a time


def draw_pages(name: str, file: BinaryIO, most_pixels: int) -> Iterator[tuple[str, Image.Image]]:
    """Yield each page's name and picture, as a viewer shows it: rotated, and with its forms filled in."""
    document = None
    try:
        with _LOCK:
            document = pypdfium2.PdfDocument(file)
            document.init_forms()
            count = len(document)
        for index in range(count):
            with _LOCK:
                page = document[index]
                # An inch is added, so that rounding up stays within the limit.
                width, height = (side + _POINTS for side in page.get_size())
                bitmap = page.render(min(_DPI / _POINTS, math.sqrt(most_pixels / (width * height))))
                picture = bitmap.to_pil().copy()
                bitmap.close()
                page.close()
            yield f"{name}, page {index + 1}" if count > 1 else name, picture
    except pypdfium2.PdfiumError as error:
        cure = "Save it without its password" if "password" in str(error).lower() else "Save or copy it again"
        raise CoremillError(
            f"{name} is a PDF that cannot be read: {str(error).rstrip('.')}. {cure}."
        ) from None
    finally:
        if document is not None:
            with _LOCK:
                document.close()
