"""What the routes share: the models, the limits on what may wait, and the one thread that does the work."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from coremill import Bundle
from coremill.server.responses import ApiError

Done = TypeVar("Done")

SMALL_BODY = 1 << 20
WAITING_BYTES = 256 << 20  # of bodies. A quarter is kept for small ones
UNSENT_BYTES = 256 << 20  # of answers
STALL_SECONDS = 30
CLOSING_SECONDS = 1  # for clients to read their last message


class Client:
    """One request's caller, with what is still to be sent to it."""

    def __init__(self) -> None:
        self.outbox = asyncio.Queue[Any]()  # unbounded, so that a slow reader holds up nobody else
        self.unsent_bytes = 0
        self.has_left = False

    def post(self, item: Any) -> None:
        """Add to the outbox. Call it on the event loop."""
        self.unsent_bytes += len(item) if isinstance(item, bytes) else 0
        self.outbox.put_nowait(item)

    def check(self, *progress: object) -> None:
        """Stop the work if nobody waits for it. Work that reports its progress is checked already."""
        if self.has_left:
            raise ClientDisconnect


def _closing() -> ApiError:
    return ApiError(503, "The server is shutting down.", code="shutting_down")


class Service:
    """Runs requests one at a time, in order, as one already fills the machine."""

    def __init__(self, bundles: Mapping[str, Bundle], max_body: int, max_queue: int) -> None:
        self.bundles = bundles
        self.started = int(time.time())
        self.requests = 0  # running or waiting
        self._max_body = max_body
        self._max_queue = max_queue
        self._body_bytes = 0
        self._clients: set[Client] = set()
        self._stalled: dict[asyncio.Transport, asyncio.TimerHandle] = {}
        self._is_closing = False
        self._turn = asyncio.Lock()
        self._worker = ThreadPoolExecutor(1)

    @staticmethod
    def of(request: Request) -> "Service":
        """Return the service that `request` came to."""
        service: Service = request.app.state.service
        return service

    def bundle(self, name: str) -> Bundle:
        """Return the model of that name, or refuse the request."""
        if name not in self.bundles:
            message = f"There is no model {name[:200]!r}. Choose from: {', '.join(self.bundles)}."
            raise ApiError(404, message, "model", "model_not_found")
        return self.bundles[name]

    @contextmanager
    def client(self) -> Iterator[Client]:
        """Keep track of a caller until its answer is sent."""
        if self._is_closing:
            raise _closing()
        client = Client()
        self._clients.add(client)
        try:
            yield client
        finally:
            client.has_left = True
            self._clients.remove(client)

    @contextmanager
    def room_for(self, request: Request) -> Iterator[Request]:
        """Count a body against the limits while the block runs. Yields the request to read it from."""
        reserved = received = 0

        def reserve(size: int) -> None:
            nonlocal reserved
            if size > self._max_body:
                raise ApiError(
                    413, f"The body is larger than {self._max_body:,} bytes.", code="request_too_large"
                )
            limit = max(WAITING_BYTES, 2 * self._max_body)
            limit = limit if size <= SMALL_BODY else limit * 3 // 4
            if size > reserved:
                if self._body_bytes - reserved + size > limit:
                    raise ApiError(
                        429, "Too many large requests are waiting. Try again soon.", code="queue_full"
                    )
                self._body_bytes += size - reserved
                reserved = size

        async def receive() -> Message:
            nonlocal received
            message = await request.receive()
            received += len(message.get("body", b""))
            reserve(received)
            return message

        try:
            stated = int(request.headers.get("content-length", 0))
            reserve(stated if stated > SMALL_BODY else 0)  # a small one counts only as it arrives
            yield Request(request.scope, receive)
        finally:
            self._body_bytes -= reserved

    async def run(self, work: Callable[[], Done]) -> Done:
        """Take a place in the queue, and do `work` off the event loop when its turn comes."""
        if self.requests > self._max_queue:
            message = f"The queue is full, with {self._max_queue} waiting. Try again soon."
            raise ApiError(429, message, code="queue_full")
        self.requests += 1
        try:
            # Waiting here, and not in the executor, lets a cancelled request go at once.
            async with self._turn:
                if sum(client.unsent_bytes for client in self._clients) > UNSENT_BYTES:
                    self._drop_stalled()
                return await asyncio.get_running_loop().run_in_executor(self._worker, work)
        finally:
            self.requests -= 1

    def stall(self, connection: asyncio.Transport) -> None:
        """Note that a client is not reading. Its connection is dropped unless it resumes in time."""
        self._stalled[connection] = asyncio.get_running_loop().call_later(STALL_SECONDS, connection.abort)

    def resume(self, connection: asyncio.Transport) -> None:
        """Note that a client reads again, or has gone."""
        if timer := self._stalled.pop(connection, None):
            timer.cancel()

    def _drop_stalled(self) -> None:
        for connection in list(self._stalled):
            connection.abort()

    def close(self) -> None:
        """Stop all work, and tell each client that still waits for some."""
        self._is_closing = True
        for client in self._clients:
            client.has_left = True
            client.post(_closing())
        asyncio.get_running_loop().call_later(CLOSING_SECONDS, self._drop_stalled)
