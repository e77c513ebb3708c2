"""A picture gives the same pixels however it was saved."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import coremill
from coremill import CoremillError
from coremill.media.images import read_page, read_pages
from tests.support.vision import noise

PICTURE = noise(40, 24)
GREY = np.asarray(PICTURE.convert("L"))
ORIENTATION = 274


def read_back(image, path, **options):
    image.save(path, **options)
    return np.asarray(read_page(path).picture)


def as_rgb(grey):
    return np.stack([grey] * 3, axis=-1)


@pytest.mark.parametrize("suffix", ["png", "webp", "tiff", "jpg"])
@pytest.mark.parametrize(("orientation", "turn"), [(6, Image.ROTATE_90), (2, Image.FLIP_LEFT_RIGHT)])
def test_exif_orientation_is_undone(tmp_path, suffix, orientation, turn):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    upright = Image.new("RGB", (48, 32), "white")
    upright.paste("black", (0, 0, 16, 16))  # whole JPEG blocks, so that it too is exact
    ours = read_back(upright.transpose(turn), tmp_path / f"page.{suffix}", exif=exif, lossless=True)
    np.testing.assert_array_equal(ours, upright)


@pytest.mark.parametrize("suffix", ["png", "webp", "tiff"])
def test_transparency_goes_onto_white(tmp_path, suffix):
    image = Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 255], [0, 0, 0, 51]]], np.uint8))
    assert read_back(image, tmp_path / f"page.{suffix}", lossless=True)[0, :, 0].tolist() == [255, 0, 204]


@pytest.mark.parametrize("mode", ["P", "L", "I;16", "RGB"])
def test_a_transparent_colour_goes_onto_white(tmp_path, mode):
    clear = (0, 0, 0) if mode == "RGB" else 0
    assert read_back(Image.new(mode, (2, 2)), tmp_path / "page.png", transparency=clear).min() == 255


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.fromarray(GREY), as_rgb(GREY)),
        ("grey-alpha.png", Image.fromarray(GREY).convert("LA"), as_rgb(GREY)),
        ("bilevel.tiff", Image.fromarray(GREY > 127), as_rgb((GREY > 127) * 255)),
        ("palette.png", Image.fromarray(GREY).convert("P"), as_rgb(GREY)),
        ("cmyk.tiff", PICTURE.convert("CMYK"), PICTURE),
        ("cmyk.jpg", Image.new("CMYK", (8, 8), (255, 0, 0, 0)), Image.new("RGB", (8, 8), "cyan")),
        ("deep.png", Image.fromarray(GREY * np.uint16(257)), as_rgb(GREY)),
        ("deep.tiff", Image.fromarray((GREY * np.uint16(257)).astype(">u2")), as_rgb(GREY)),
        ("int32.tiff", Image.fromarray(GREY.astype(np.int32)), as_rgb(GREY)),
        ("float255.tiff", Image.fromarray(GREY.astype(np.float32)), as_rgb(GREY)),
        ("float.tiff", Image.fromarray(GREY / np.float32(255)), as_rgb(GREY)),
    ],
)
def test_colour_modes(tmp_path, name, image, expected):
    np.testing.assert_array_equal(read_back(image, tmp_path / name), expected)


def test_every_page_is_read_and_no_preview(tmp_path):
    pages = [PICTURE, noise(16, 30, seed=1)]
    pages[0].save(tmp_path / "scan.tiff", save_all=True, append_images=pages[1:])
    read = list(read_pages(tmp_path / "scan.tiff"))
    assert [page.name[-6:] for page in read] == ["page 1", "page 2"]
    assert [page.picture.tobytes() for page in read] == [page.tobytes() for page in pages]
    with pytest.raises(CoremillError, match="several pages"):
        read_page(tmp_path / "scan.tiff")
    pages[0].save(tmp_path / "photo.jpg", "MPO", save_all=True, append_images=pages[1:])
    assert read_page(tmp_path / "photo.jpg").picture.size == PICTURE.size


def test_what_is_no_image_is_refused_by_name(tmp_path):
    PICTURE.save(tmp_path / "whole.png")
    cases = {
        "words.png": (b"not a picture", "not an image"),
        "empty.jpg": (b"", "not an image"),
        "paper.pdf": (b"%PDF-1.7", "is a PDF"),
        "cut.png": ((tmp_path / "whole.png").read_bytes()[:900], "damaged"),
    }
    for name, (data, cause) in cases.items():
        (tmp_path / name).write_bytes(data)
        with pytest.raises(CoremillError, match=f"{name}.*{cause}"):
            read_page(tmp_path / name)
    with pytest.raises(CoremillError, match=r"Cannot read .*absent\.png"):
        read_page(tmp_path / "absent.png")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [9000, 10000, 14000])  # past our limit, Pillow's warning, and its error
def test_too_many_pixels_are_refused(tmp_path, side):
    Image.new("1", (side, side)).save(tmp_path / "huge.tiff", compression="packbits")
    with pytest.raises(CoremillError, match=r"huge\.tiff has more than 80,000,000 pixels"):
        read_page(tmp_path / "huge.tiff")


@pytest.mark.parametrize(
    ("inks", "backdrop"), [(["black"], 255), (["white"], 0), (["yellow"], 0), (["white", "black"], 128)]
)
def test_a_clear_background_contrasts_with_what_is_drawn(inks, backdrop):
    picture = Image.new("RGBA", (300, 120), (255, 255, 255, 0))
    for line, ink in enumerate(inks):
        ImageDraw.Draw(picture).text((10, 50 * line), "Invoice 123", ink, ImageFont.load_default(40))
    assert read_page(picture).picture.getpixel((0, 119)) == (backdrop,) * 3


def test_a_picture_with_an_endless_side_is_refused():
    with pytest.raises(coremill.CoremillError, match="side of more than 100,000"):
        read_page(Image.new("1", (1_000_000, 1)))
