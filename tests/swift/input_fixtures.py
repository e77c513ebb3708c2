"""Texts and pictures for the Swift tests, with what Python prepares from them before a model runs."""

from types import SimpleNamespace

import numpy as np
from PIL import Image, ImageDraw

from coremill.media.images import read_pages
from coremill.pipelines.plapre.recipe import PROMPT
from coremill.pipelines.plapre.run.text import utterances
from coremill.pipelines.vision.run.strips import cut_strips

DANISH = [
    " Der er  21\nhuse og 2,5 km ",
    "– Hej med dig. H. C. kom! - Ja? 3.5",
    "Det koster 1.500 kr. i alt. Eller 2.000.000,50 kr., f.eks. Hos fru. Berg…  Så 12\u00a0000 og 0,05.",
    "Den 3. maj kl. 14.30. Hr. Berg kommer 31. december 09:05:10, KL 8.15, i 1999. Han blev nr. 3. Ja.",
    "Kode 007, -5 grader (−2), 1.2.3 og 10-12, a\u030a ٣",
    "Hej -- og farvel\n\n---\n\n\n Slut",
    "og så gik vi hjem ad vejen, " * 30 + "og sov.",
    "ord " * 70 + "x" * 450,
    "1" * 40 + ",5",
]


def danish():
    random = np.random.default_rng(0)
    numbers = [*range(131), *(10**power + step for power in range(3, 15) for step in (0, 1, 100))]
    numbers += [int(random.integers(10**digits)) for digits in range(3, 16) for _ in range(8)]
    for text in [*DANISH, " ".join(map(str, numbers))]:
        for splits in (True, False):
            yield {"text": text, "splits": splits, "utterances": utterances(PROMPT, text, splits)}


def receipt():
    """Return a long picture: lines of text, then noise with no gap to cut in, then blank paper."""
    picture = Image.new("RGB", (60, 1100), "white")
    for top in range(4, 420, 34):
        ImageDraw.Draw(picture).text((3, top), f"Item {top}", "navy")
    picture.paste(
        Image.fromarray(np.random.default_rng(0).integers(256, size=(200, 60, 3), dtype=np.uint8)), (0, 430)
    )
    return picture


def _pixels(picture):
    return {"width": picture.width, "height": picture.height, "bytes": list(picture.tobytes())}


def strips():
    recipe = SimpleNamespace(split=False, tile=64)
    for picture in (receipt(), receipt().rotate(90, expand=True), receipt().crop((0, 0, 60, 341))):
        found = [[*strip.box, int(strip.overlaps)] for strip in cut_strips(picture, recipe)]
        yield {"picture": _pixels(picture), "strips": found}


def backdrops():
    """White, black, both and grey ink on a clear page, and a white card whose black text touches no clear pixel."""
    for inks in (["white"], ["black"], ["white", "black"], ["grey"], ["#ffffff60"], []):
        picture = Image.new("RGBA", (40, 30))
        draw = ImageDraw.Draw(picture)
        if not inks:
            draw.rectangle((1, 1, 38, 28), "white")
        for line, ink in enumerate(inks or ["black"]):
            draw.text((4, 3 + 12 * line), "Total", ink)
        yield {"picture": _pixels(picture), "rgb": list(next(iter(read_pages(picture))).picture.tobytes())}
