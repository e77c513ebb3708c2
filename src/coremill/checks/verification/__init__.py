"""Compare a saved bundle with transformers. Nothing here uses the code that built the bundle."""

from coremill.errors import needing_extra

with needing_extra("verify", "Comparing with a checkpoint"):
    import torch  # noqa: F401
    import transformers  # noqa: F401
