"""A real `coremill serve` process and the official client: prefix reuse, overhead, and many clients at once."""

import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import openai

import coremill
from benchmarks.support.checkpoints import SMOLLM2_135M
from benchmarks.support.figures import Figure
from tests.support.chats import convert_tool_model
from tests.support.converting import convert_plain
from tests.support.servers import serving

CLIENTS, REQUESTS, ROUNDS = 32, 500, 61  # one round varies by more than the server adds


def _client(url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=url, api_key="unused", max_retries=0)


def _messages(system: str, question: str) -> Any:
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _prefix_reuse(client: openai.OpenAI, path: Path) -> Figure:
    bundle, ratios = coremill.load(path), []
    for topic in ("rivers", "trains", "bread"):
        rules = "".join(f"On {topic}, rule {number} is to be brief and exact. " for number in range(60))
        system = bundle.decode(bundle.encode(rules, raw=True)[:500])
        ask = partial(client.chat.completions.create, model=path.name, max_tokens=1)
        first = _seconds(partial(ask, messages=_messages(system, "What is the capital of France?")))
        ratios.append(first / _seconds(partial(ask, messages=_messages(system, "Name three long rivers."))))
    name = "First token after 500 system tokens, first request over second"
    return Figure(name, statistics.median(ratios), at_least=5)


def _overhead(client: openai.OpenAI, path: Path) -> Iterator[Figure]:
    bundle, messages = coremill.load(path, "portable"), _messages("Be thorough.", "Why is the sky blue?")
    ask = partial(client.chat.completions.create, model=path.name, messages=messages, max_tokens=32)
    calls = partial(bundle.generate, messages, max_tokens=32), ask, lambda: list(ask(stream=True))
    _, *rounds = [[_seconds(call) for call in calls] for _ in range(ROUNDS + 1)]
    for index, name in ((1, "a plain reply"), (2, "a streamed reply")):
        ratio = statistics.median(times[index] / times[0] for times in rounds)
        yield Figure(f"What the server and client add to {name}", 100 * (ratio - 1), "%", at_most=5)


def _resident_mib(process: subprocess.Popen[bytes]) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(process.pid)])) / 1024


def _crowd(path: Path, each: int, prompts: int) -> Iterator[Figure]:
    """Half of the prompts are sampled with a seed, and some are streamed."""
    asked = [
        (_messages(f"You are guide {n % 7}.", f"Name {n} things."), {"temperature": n % 2, "seed": n})
        for n in range(prompts)
    ]
    alone = coremill.load(path, "portable", prefix_caches=0)
    expected = [alone.generate(messages, max_tokens=3, **options).text for messages, options in asked]
    with serving(path, "--engine=portable") as (url, process), _client(url) as client:

        def is_right(number: int) -> bool:
            (messages, options), stream = asked[number % prompts], number % 5 == 0
            reply: Any = client.chat.completions.create(
                model=path.name, messages=messages, max_tokens=3, stream=stream, **options
            )
            said = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
            return "".join(part.content or "" for part in said) == expected[number % prompts]

        total = CLIENTS * each
        with ThreadPoolExecutor(CLIENTS) as pool:
            right, early = sum(pool.map(is_right, range(total // 4))), _resident_mib(process)
            right, late = right + sum(pool.map(is_right, range(total // 4, total))), _resident_mib(process)
    yield Figure(
        f"{path.name}: replies as when alone, of {total} to {CLIENTS} clients", right, at_least=total
    )
    yield Figure(f"{path.name}: memory at the end, over that after a quarter", late / early, at_most=1.05)


def run(scratch: Path) -> Iterator[Figure]:
    path = convert_plain(SMOLLM2_135M, scratch / "SmolLM2", context=1024).path
    with serving(path, "--engine=portable") as (url, _), _client(url) as client:
        yield _prefix_reuse(client, path)
        yield from _overhead(client, path)
    yield from _crowd(path, 2, 16)
    yield from _crowd(convert_tool_model(scratch, "small", context=64)[0], REQUESTS, 101)
