"""Read image files and PDFs as upright RGB pages."""

import base64
import io
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageChops, ImageFilter, ImageOps, UnidentifiedImageError

from coremill.errors import CoremillError, OptionError, needing_extra
from coremill.utils.files import PathLike, open_input, refuse_lfs_pointer, user_path

MAX_PIXELS = 80_000_000  # a little more than A3 at 600 dpi

MAX_SIDE = 100_000
ImageSource = Image.Image | PathLike | bytes

_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "PPM")
_HEIF = re.compile(rb"....ftyp(he[iv][cxms]|m[is]f1)", re.DOTALL)
_TIFF_SUBFILE_TYPE, _TIFF_BITS, _TIFF_PHOTOMETRIC = 254, 258, 262


@dataclass(frozen=True)
class Page:
    """One page or frame, as an upright RGB picture."""

    name: str  # for messages
    picture: Image.Image


def _too_large(name: str) -> CoremillError:
    return CoremillError(f"{name} has more than {MAX_PIXELS:,} pixels, which is the limit. Scale it down.")


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower
            yield
    except (CoremillError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except UnidentifiedImageError:
        raise CoremillError(
            f"{name} is not an image that coremill reads. Save it as PNG, JPEG, WebP or TIFF."
        ) from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise CoremillError(f"{name} is a damaged image ({error}). Save or copy it again.") from None


def _deep_grey(image: Image.Image, tags: dict[int, object], name: str) -> Image.Image:
    """Scale deep greyscale to 8 bits. Pillow's own conversion would clip everything above 255 to white."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 4095 if tags.get(_TIFF_BITS) == (12,) else 65535
    if image.mode in ("I", "F") and tags.get(_TIFF_BITS, (32,)) == (32,):
        # 32 bits state no white, so it is the first usual one that holds the values.
        usual = (1, 255, 65535) if image.mode == "F" else (255, 65535)
        white = next((each for each in usual if values.max() <= each), 65535)
    if not (values.min() >= 0 and values.max() <= white):
        raise CoremillError(f"{name} has grey values outside 0 to {white}. Save it with 8 or 16 bits.")
    grey = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if tags.get(_TIFF_PHOTOMETRIC) == 0:  # zero is white
        grey = 255 - grey
    if "transparency" in image.info:
        return Image.fromarray(np.dstack([grey, np.uint8(255) * (values != image.info["transparency"])]))
    return Image.fromarray(grey)


def _check_size(image: Image.Image, name: str) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(name)
    if max(image.size) > MAX_SIDE:
        raise CoremillError(
            f"{name} has a side of more than {MAX_SIDE:,} pixels, which is the limit. Cut it up."
        )


def _on_backdrop(image: Image.Image) -> Image.Image:
    """Lay a picture with transparency on white, black or grey: whichever shows the edges of what is drawn."""
    rgba = image.convert("RGBA")
    alpha = rgba.getchannel("A")
    # A pixel counts as far as it is opaque and its neighbours are not. Faint ink has no other pixels.
    clearest = ImageChops.invert(alpha.filter(ImageFilter.BoxBlur(1))).point(lambda value: 255 * (value > 0))
    edges = ImageChops.darker(alpha, clearest).point(lambda value: 255 * (value > 31))
    levels = rgba.convert("L").histogram(edges)
    dark, light = sum(levels[:64]), sum(levels[192:])
    backdrop = "white" if light <= sum(levels) / 10 else "black" if dark <= sum(levels) / 10 else "grey"
    return Image.alpha_composite(Image.new("RGBA", image.size, backdrop), rgba)


def _page(image: Image.Image, name: str) -> Page:
    _check_size(image, name)
    if not image.width * image.height:
        raise CoremillError(f"{name} has no pixels. Give a picture.")
    image.load()  # first, as it already turns a TIFF upright
    tags, image = dict(getattr(image, "tag_v2", {})), ImageOps.exif_transpose(image)
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = _deep_grey(image, tags, name)
    if image.has_transparency_data:
        image = _on_backdrop(image)
    return Page(name, image.convert("RGB"))


def _page_frames(image: Image.Image) -> list[int]:
    """Return the frames that are pages. A camera's JPEG and a scanner's TIFF may also hold previews."""
    if image.format == "MPO":
        return [0]
    frames = []
    for frame in count():
        try:
            image.seek(frame)
        except EOFError:
            break
        if not getattr(image, "tag_v2", {}).get(_TIFF_SUBFILE_TYPE, 0) & 1:
            frames.append(frame)
    return frames or [0]


def _read_file(file: BinaryIO, label: str) -> Iterator[Page]:
    start = file.read(1024)
    file.seek(0)
    refuse_lfs_pointer(start, label)
    is_heif = bool(_HEIF.match(start))
    if is_heif:
        with needing_extra("media", f"{label} is HEIC, and reading that"):
            import pi_heif
        pi_heif.register_heif_opener()
    with _decoding(label):
        try:
            image = Image.open(file, formats=["HEIF"] if is_heif else _FORMATS)
        except UnidentifiedImageError:
            if b"%PDF" not in start:  # readers take its header anywhere in the first kilobyte
                raise
            image = None
    if image is None:
        with needing_extra("media", f"{label} is a PDF, and reading that"):
            from coremill.media.pdf import draw_pages
        yield from (_page(picture, name) for name, picture in draw_pages(label, file, MAX_PIXELS))
        return
    with _decoding(label):
        _check_size(image, label)  # seeking through an animation would decode it
        frames = _page_frames(image)
    for number, frame in enumerate(frames, 1):
        name = f"{label}, page {number}" if len(frames) > 1 else label
        with _decoding(name):
            image.seek(frame)
            page = _page(image, name)
        yield page


def read_pages(source: ImageSource) -> Iterator[Page]:
    """Yield every page of a file or of its bytes, or the current frame of a Pillow image."""
    if isinstance(source, Image.Image):
        with _decoding("The image"):
            page = _page(source, "The image")
        yield page
    elif isinstance(source, bytes):
        yield from _read_file(io.BytesIO(source), "The image")
    elif isinstance(source, str | os.PathLike):
        path = user_path(source)
        with open_input(path) as file:
            yield from _read_file(file if file.seekable() else io.BytesIO(file.read()), str(path))
    else:
        raise CoremillError(f"An image is a Pillow image or a file's path, not a {type(source).__name__}.")


def read_page(source: ImageSource) -> Page:
    """Read an image that must have exactly one page."""
    pages = read_pages(source)
    first = next(pages)
    if next(pages, None):
        name = "The image" if isinstance(source, bytes) else source
        raise CoremillError(f"{name} has several pages, and one is needed here. Save a page on its own.")
    return first


def page_of(part: Mapping[str, Any]) -> Page:
    """Read the image in a message's part. An error names the part's field."""
    try:
        if "base64" in part:
            return read_page(base64.b64decode("".join(part["base64"].split()), validate=True))
        return read_page(part["image"])
    except ValueError:
        raise OptionError(f"`{part['field']}` is not valid base64.", part["field"]) from None
    except CoremillError as error:
        raise OptionError(str(error), part["field"]) from None
