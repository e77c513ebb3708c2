"""Caption sound as it arrives: `arecord -t raw -f S16_LE -r 48000 | python live_captions.py 48000`.

It reads 16-bit samples of one channel from standard input. The argument is their rate.
"""

import sys
from pathlib import Path

import numpy as np

import coremill

CLEAR = "\r\x1b[K"  # the line

if not Path("whisper").exists():
    coremill.convert("openai/whisper-tiny", "whisper")


def show(segment):
    print(CLEAR, end="", file=sys.stderr, flush=True)
    print(f"[{segment.start:5.1f}] {segment.text.strip()}", flush=True)


rate = int(sys.argv[1])
live = coremill.load("whisper").listen(sample_rate=rate, language="en")
shown = 0
while piece := sys.stdin.buffer.read(2 * (rate // 10)):
    for segment in live.feed(np.frombuffer(piece, "<i2")):
        show(segment)
        shown += 1
    print(CLEAR + live.partial[-70:], end="", file=sys.stderr, flush=True)  # it may still change
for segment in live.finish().segments[shown:]:
    show(segment)
