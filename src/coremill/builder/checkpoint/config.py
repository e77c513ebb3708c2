"""A JSON config whose values are checked as they are read."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from coremill.errors import CoremillError, UnsupportedError
from coremill.utils.files import read_json_object

MAX_LAYERS = 1024


@dataclass(frozen=True)
class Config:
    """A JSON config with typed getters. An absent or null key gives the default, or an error if there is none."""

    values: Mapping[str, Any]
    file: Path
    prefix: str = ""

    @staticmethod
    def read(file: Path) -> Config:
        """Read a config file."""
        return Config(read_json_object(file), file)

    def has(self, key: str) -> bool:
        """Return whether `key` is present and not null."""
        return self.values.get(key) is not None

    def with_defaults(self, **defaults: Any) -> Config:
        """Return the config with a family's defaults. They fill absent keys only, as null can mean "off"."""
        return replace(self, values={**defaults, **self.values})

    def with_values(self, /, **values: Any) -> Config:
        """Return the config with these keys overridden."""
        return replace(self, values={**self.values, **values})

    def describe(self, key: str) -> str:
        """Return a key's file and full path, for messages."""
        return f"{self.file}: {self.prefix}{key}"

    def _get(self, key: str, default: Any, wanted: str, fits: Callable[[Any], bool]) -> Any:
        value = self.values.get(key)
        if value is None and default is None:
            raise CoremillError(f"{self.describe(key)} is missing. Restore the model's own config.")
        if value is not None and not fits(value):
            raise CoremillError(f"{self.describe(key)} must be {wanted}, not {value!r}.")
        return default if value is None else value

    def integer(self, key: str, default: int | None = None, least: int = 0) -> int:
        """Return an integer of at least `least`."""

        def fits(value: Any) -> bool:
            return _is_number(value) and value == int(value) and value >= least

        return int(self._get(key, default, f"a whole number of at least {least}", fits))

    def size(self, key: str, default: int | None = None) -> int:
        """Return a positive integer."""
        return self.integer(key, default, least=1)

    def number(self, key: str, default: float | None = None) -> float:
        """Return a positive float."""
        return float(self._get(key, default, "a positive number", lambda v: _is_number(v) and v > 0))

    def flag(self, key: str, default: bool = False) -> bool:
        """Return a bool."""
        return bool(self._get(key, default, "true or false", lambda value: value in (True, False)))

    def text(self, key: str, default: str | None = None) -> str:
        """Return a string."""
        return str(self._get(key, default, "text", lambda value: isinstance(value, str)))

    def choice(self, key: str, supported: Collection[str], default: str | None = None) -> str:
        """Return a string that must be one of `supported`."""
        value = self.text(key, default)
        if value not in supported:
            raise UnsupportedError(f"{self.describe(key)} is {value!r}. Supported: {', '.join(supported)}.")
        return value

    def numbers(self, key: str, default: list[Any] | None = None) -> list[Any]:
        """Return a list of numbers."""

        def fits(value: Any) -> bool:
            return isinstance(value, list) and all(_is_number(v) or isinstance(v, bool) for v in value)

        return list(self._get(key, default, "a list of numbers", fits))

    def section(self, key: str, default: Mapping[str, Any] | None = None) -> Config:
        """Return a nested object as a config."""
        values = self._get(key, default, "an object", lambda value: isinstance(value, dict))
        return Config(values, self.file, f"{self.prefix}{key}.")

    def text_section(self) -> Config:
        """Return the decoder's settings, nested or not. An outer `tie_word_embeddings` wins."""
        if not self.has("text_config"):
            return self
        section = self.section("text_config")
        outer = {key: self.values[key] for key in ["tie_word_embeddings"] if self.has(key)}
        return replace(section, values={**section.values, **outer})

    def layer_count(self, key: str = "num_hidden_layers") -> int:
        """Return the number of layers, which must be at most `MAX_LAYERS`."""
        if (count := self.size(key)) > MAX_LAYERS:
            raise UnsupportedError(f"{self.describe(key)} is {count}, and the limit is {MAX_LAYERS} layers.")
        return count

    def layer_types(self, supported: Collection[str], default: Callable[[int], str]) -> list[str]:
        """Return each layer's type, from `layer_types` or else from `default(layer)`."""
        count = self.layer_count()
        implied = [default(layer) for layer in range(count)]
        wanted = f"a list with one entry for each of the {count} layers"
        types = self._get("layer_types", implied, wanted, lambda v: isinstance(v, list) and len(v) == count)
        for kind in types:
            if not isinstance(kind, str) or kind not in supported:
                raise UnsupportedError(
                    f"{self.describe('layer_types')} has {kind!r}. Supported: {', '.join(supported)}."
                )
        return list(types)

    def refuse(self, key: str, feature: str) -> None:
        """Raise if `key` turns on a `feature` that coremill does not support."""
        if self.values.get(key):
            raise UnsupportedError(f"{self.describe(key)} asks for {feature}, which coremill does not build.")


def _is_number(value: Any) -> bool:
    return (type(value) is int and abs(value) < 1 << 63) or (type(value) is float and math.isfinite(value))
