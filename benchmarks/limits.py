"""The server's memory under the largest bodies, and how long input past each limit takes to refuse."""

import http.client
import io
import json
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from PIL import Image

import coremill
from benchmarks.support.figures import Figure
from coremill.media.images import read_page
from coremill.utils.files import read_text
from tests.support.chats import convert_tool_model, user
from tests.support.d1a import save_d1a
from tests.support.embedders import save_embedder
from tests.support.plapre import save_plapre
from tests.support.servers import serving

CLIENTS, LARGEST = 64, 16_000_000


def _post(url: str, route: str, body: bytes) -> int:
    """Return the status, or 0 if the server refused the body and closed before it was all sent."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=600)
    with suppress(ConnectionError):
        connection.request("POST", f"/v1/{route}", body)
        return connection.getresponse().status
    return 0


def _mib(pid: int, key: str) -> float:
    return int(re.findall(rf"{key}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def _largest_bodies() -> Iterator[tuple[str, str, bytes]]:
    """Yield those that grow the most when they are parsed."""
    part = {"type": "text", "text": "a"}
    for name, route, fields in (
        ("one long text", "completions", {"prompt": "a b " * (LARGEST // 4 - 50)}),
        ("token ids", "completions", {"prompt": [300] * (LARGEST // 4 - 50)}),
        ("text parts", "chat/completions", {"messages": [user([part] * (LARGEST // 27 - 50))]}),
        ("empty objects", "chat/completions", {"messages": [{}] * 990_000, "pad": "a" * 13_000_000}),
        ("short texts", "chat/completions", {"messages": [user("a") | {"x": ["ab"] * (LARGEST // 5 - 50)}]}),
    ):
        body = json.dumps({"model": "tools", "max_tokens": 1, **fields}, separators=(",", ":")).encode()
        assert LARGEST * 0.95 < len(body) <= LARGEST
        yield name, route, body


def _flood(path: Path) -> Iterator[Figure]:
    small = json.dumps({"model": "tools", "prompt": "a", "max_tokens": 1}).encode()
    for name, route, body in _largest_bodies():
        with serving(path) as (url, process), ThreadPoolExecutor(CLIENTS) as pool:
            _post(url, "completions", small)
            idle = _mib(process.pid, "VmRSS")
            flood = [pool.submit(_post, url, route, body) for _ in range(CLIENTS)]
            waits = []
            while not waits or not all(each.done() for each in flood):
                started = time.perf_counter()
                assert _post(url, "completions", small) == 200
                waits.append(time.perf_counter() - started)
            assert all(each.result() < 500 for each in flood)
            grown = _mib(process.pid, "VmHWM") - idle
        yield Figure(f"{CLIENTS} largest bodies of {name}: peak above idle", grown, "MiB", at_most=1430)
        yield Figure("    The longest wait of a small request meanwhile", max(waits), "s")


def _nested(depth: int) -> dict[str, Any]:
    return {"items": _nested(depth - 1)} if depth else {}


def _past_the_limits(scratch: Path, path: Path) -> dict[str, Callable[[], object]]:
    for name in ("d1a", "plapre"):
        (scratch / name).mkdir()
    save_embedder(scratch / "bert", "bert")
    save_plapre(scratch / "plapre")
    sources = scratch / "bert", scratch / "plapre", save_d1a(scratch / "d1a").folder
    embedder, speaker, decider = (coremill.load(coremill.convert(s, f"{s}-bundle").path) for s in sources)
    text = coremill.load(path)
    chain = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(20_000)} | {"20000": {}}
    schemas = {
        "a chain of references": {"$ref": "#/$defs/0", "$defs": chain},
        "a deep schema": _nested(101),
        "a schema of many parts": {"properties": {str(n): {} for n in range(20_001)}},
        "a long schema": {"const": "a" * 1_000_001},
        "a schema of many values": {"enum": list(range(100_001))},
        "a long pattern": {"pattern": "a" * 2001},
        "a pattern's repeats": {"pattern": "(a{101}){100}"},
        "many patterns": {"properties": {str(n): {"pattern": f"a{n}"} for n in range(257)}},
        "a large multipleOf": {"multipleOf": 100_001},
    }
    with (scratch / "large.txt").open("wb") as file:
        file.truncate((128 << 20) + 1)
    Image.new("1", (100_001, 1)).save(picture := io.BytesIO(), "PNG")
    long, request = "a" * 1_000_001, {"state": "a " * 8_000_001, "questions": {"q": {"type": "noul"}}}
    return {
        **{name: lambda s=s: text.generate("Hi", json_schema=s, max_tokens=1) for name, s in schemas.items()},
        "many messages": lambda: text.generate([user("a")] * 16_385),
        "a long text to embed": lambda: embedder.embed(long),
        "a long text to speak": lambda: speaker.speak(long),
        "a long request to decide": lambda: decider.decide(request),
        "a large text file": lambda: read_text(scratch / "large.txt"),
        "a long picture": lambda: read_page(picture.getvalue()),
    }


def run(scratch: Path) -> Iterator[Figure]:
    path = convert_tool_model(scratch)[0]
    yield from _flood(path)
    for name, ask in _past_the_limits(scratch, path).items():
        started = time.perf_counter()
        try:
            ask()
        except coremill.CoremillError:
            yield Figure(f"Refusing {name}", time.perf_counter() - started, "s", at_most=1)
        else:
            raise AssertionError(f"{name} was not refused")
