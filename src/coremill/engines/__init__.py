"""Run saved programs: on our interpreter anywhere, and on Core ML on a Mac."""

ENGINE_NAMES = ("auto", "coreml", "portable", "fp16", "ane-sim")
COMPUTE_UNITS = ("all", "cpu-and-ne", "cpu-and-gpu", "cpu-only")
