"""A hub model with only the headers of its safetensors files, which is all that a dry run needs."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from coremill.utils.files import inside
from coremill.utils.hub import Location, ask_hub


def _write_header_only(path: Path, tensors: dict[str, Any]) -> None:
    """Write a sparse safetensors file: the header, and a hole where the data would be."""
    entries = {
        name: {"dtype": each.dtype, "shape": each.shape, "data_offsets": each.data_offsets}
        for name, each in tensors.items()
    }
    header = json.dumps(entries).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + max((each.data_offsets[1] for each in tensors.values()), default=0))


@dataclass(frozen=True, kw_only=True)
class _HeadersOnly(Location):
    real: Location

    def fetch(self, patterns: Sequence[str]) -> None:
        if all((self.folder / pattern).exists() for pattern in patterns if "*" not in pattern):
            return
        for name in self.files_on_hub:
            if any(fnmatchcase(name, pattern) for pattern in patterns):
                self._stand_in(name, inside(self.folder, name, self.name))

    def _stand_in(self, name: str, path: Path) -> None:
        import huggingface_hub

        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            return
        if name.endswith(".safetensors"):
            read = huggingface_hub.parse_safetensors_file_metadata
            found = ask_hub(read, str(self.hub_id), self.revision, filename=self.prefix + name)
            _write_header_only(path, found.tensors)
        else:  # no other format has a header that can be had alone
            self.real.fetch([name])
            path.symlink_to(self.real.folder / name)


@contextmanager
def without_weights(location: Location) -> Iterator[Location]:
    """Yield a location that fetches only the headers of weight files. Files that are already here are used."""
    if location.hub_id is None:
        yield location
        return
    with TemporaryDirectory(prefix="coremill-") as scratch:
        for path in location.folder.iterdir():
            if path.is_file():
                Path(scratch, path.name).symlink_to(path)
        yield _HeadersOnly(Path(scratch), location.hub_id, location.revision, location.prefix, real=location)
