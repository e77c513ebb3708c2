"""Silero's voice detector, which both speech pipelines build into their bundles, and its sizes."""

FRAME, CONTEXT = 512, 64  # samples. A frame is given with the end of the one before
FRAMES = 8  # in one call
BLOCK = FRAMES * FRAME
STATE_WIDTH = 128
