"""Seeded texts that mix scripts, marks, controls and a tokenizer's own tokens."""

import json
import os
import random
from pathlib import Path

SCRIPTS = [
    (0x20, 0x7E),
    (0x61, 0x7A),
    (0xA0, 0x24F),  # Latin
    (0x370, 0x52F),  # Greek and Cyrillic
    (0x590, 0x6FF),  # Hebrew and Arabic
    (0x900, 0x9FF),  # Devanagari and Bengali
    (0xB80, 0xDFF),  # South India and Sri Lanka
    (0xE00, 0x109F),  # Thai to Myanmar
    (0x1100, 0x11FF),  # Hangul's letters
    (0x1E00, 0x1FFF),  # Vietnamese, and Greek with accents
    (0x2000, 0x24FF),  # punctuation, signs and numerals
    (0x3000, 0x33FF),  # kana and squared words
    (0x4E00, 0x9FFF),
    (0xAC00, 0xD7A3),
    (0xF900, 0xFFFF),  # ligatures, and full and half widths
    (0x1D400, 0x1D7FF),  # mathematical letters
    (0x1F100, 0x1F9FF),  # emoji
]
MARKS = [
    (0x300, 0x36F),
    (0x64B, 0x655),
    (0x93C, 0x94D),
    (0x3099, 0x309A),
    (0xFE00, 0xFE0F),
    (0x1F3FB, 0x1F3FF),
]
CONTROLS = [(0, 0x1F), (0x7F, 0xA0), (0xAD, 0xAD), (0x200B, 0x200F), (0x2028, 0x202F), (0xFEFF, 0xFEFF)]
ANY = [(0, 0xD7FF), (0xE000, 0x1FFFF), (0x20000, 0x10FFFF)]
SPACES = [" ", " ", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", " \n", "\u00a0", "\u3000", "\u2581"]
WORDS = [
    *(
        "the",
        "The",
        "don't",
        "I'M",
        "we'll",
        "it'ſ",
        " do not",
        " n't",
        "unbelievable",
        "camelCaseHTML",
        "x" * 101,
    ),
    *(
        "1",
        "2024",
        "3.14159",
        "1000000",
        "½",
        "...",
        "?!",
        "##",
        "://",
        "</",
        "<0x41>",
        "aaaaaaa",
        "ΟΔΟΣ",
        "İ",
    ),
    *(
        "Việt",
        "Vie\u0323\u0302t",
        "می\u200cخواهم",
        "क़िला",
        "\u0958",
        "বাংলায়",
        "한국어",
        "\u1112\u1161\u11ab",
        "ｶﾞ",
    ),
    *("日本語", "👩\u200d👩\u200d👧", "🇩🇰", "\ufffd", "\U0010fffe0"),
]


def random_texts(count, tokens=(), seed=0):
    """Each text has up to 12 parts. `tokens` are among them, whole or cut short."""
    draw = random.Random(seed)

    def scalars(ranges, most):
        low, high = draw.choice(ranges)
        return "".join(chr(draw.randint(low, high)) for _ in range(draw.randint(1, most)))

    def token():
        text = draw.choice(tokens or WORDS)
        return text if draw.random() < 0.8 else text[:-1]

    parts = [
        lambda: scalars(SCRIPTS, 6),
        lambda: scalars(MARKS, 3),
        lambda: scalars(CONTROLS, 2),
        lambda: scalars(ANY, 1),
        lambda: draw.choice(SPACES),
        lambda: draw.choice(WORDS),
        token,
    ]
    weights = [6, 2, 1, 1, 5, 4, 1]
    return [
        "".join(part() for part in draw.choices(parts, weights, k=draw.randint(0, 12))) for _ in range(count)
    ]


def outside_texts():
    """The texts of the JSON file that COREMILL_HARD_TEXTS names: a list of objects with a `text`."""
    path = os.environ.get("COREMILL_HARD_TEXTS")
    return [each["text"] for each in json.loads(Path(path).read_bytes())] if path else []
