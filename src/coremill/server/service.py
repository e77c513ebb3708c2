"""What the routes share: the models, the limits, and the one thread that does the work."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from starlette.requests import Request

from coremill import Bundle
from coremill.server.errors import ApiError


class Service:
    """Requests run one at a time, in order, as one already fills the machine."""

    def __init__(self, bundles: Mapping[str, Bundle], max_body: int, max_queue: int) -> None:
        self.bundles, self.max_body, self.started = bundles, max_body, int(time.time())
        self.requests, self._max_queue = 0, max_queue
        self._turn, self._worker = asyncio.Lock(), ThreadPoolExecutor(1)

    @staticmethod
    def of(request: Request) -> "Service":
        service: Service = request.app.state.service
        return service

    def bundle(self, name: str) -> Bundle:
        if name not in self.bundles:
            message = f"There is no model {name[:200]!r}. Choose from: {', '.join(self.bundles)}."
            raise ApiError(404, message, "model", "model_not_found")
        return self.bundles[name]

    @contextmanager
    def place(self) -> Iterator[None]:
        """Held from before a body is read until the answer is sent, so that memory is bounded too."""
        if self.requests > self._max_queue:
            message = f"The queue is full, with {self._max_queue} waiting. Try again soon."
            raise ApiError(429, message, code="queue_full")
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    async def run(self, work: Callable[[], None]) -> None:
        async with self._turn:  # waiting here, and not in the executor, lets a cancelled request go at once
            await asyncio.get_running_loop().run_in_executor(self._worker, work)
