"""One spelling for tensor names, whichever class or library saved them."""

import re

_WRAPPERS = re.compile(r"^(?:(?:base_model|model|thinker|language_model|text_model)\.)+")


def plain_name(stored: str) -> str:
    """`model.language_model.layers.0.x` and `language_model.model.layers.0.x` are both `layers.0.x`."""
    return _WRAPPERS.sub("", stored)
