"""A route whose work waits its turn, runs off the event loop, and stops when its client leaves."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from coremill import Bundle, on_progress
from coremill.server.bodies import Body, Reader, bounded
from coremill.server.errors import ApiError
from coremill.server.service import Service
from coremill.server.wire import LAST_EVENT, event, json_response

BODY_SECONDS = 120
_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


@dataclass(frozen=True)
class ByteStream:
    """A body that is sent as it is made. It has no way to carry an error, so one breaks the connection off."""

    media_type: str
    pieces: Iterator[bytes]


@dataclass(frozen=True)
class _Piece:
    media_type: str
    data: bytes  # the last is empty


Result = Response | ByteStream | dict[str, Any] | Iterator[dict[str, Any]]  # an iterator is sent as events
Outgoing = Response | ApiError | _Piece | bytes


class Client:
    has_left = False

    def check(self, *progress: object) -> None:
        """Call it between steps of long work. Work that reports its progress is checked already."""
        if self.has_left:
            raise ClientDisconnect


async def _send_pieces(first: _Piece, outbox: "asyncio.Queue[Outgoing]", send: Send) -> None:
    headers = [(b"content-type", first.media_type.encode())]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    item: Outgoing = first
    while isinstance(item, _Piece):
        await send({"type": "http.response.body", "body": item.data, "more_body": bool(item.data)})
        if not item.data:
            return
        item = await outbox.get()
    logging.getLogger("uvicorn.error").error("A stream was broken off: %s", item)


async def _send_all(outbox: "asyncio.Queue[Outgoing]", scope: Scope, receive: Receive, send: Send) -> None:
    item = await outbox.get()
    if isinstance(item, _Piece):
        return await _send_pieces(item, outbox, send)
    if not isinstance(item, bytes):
        return await (item.response() if isinstance(item, ApiError) else item)(scope, receive, send)
    await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
    while isinstance(item, bytes) and item != LAST_EVENT:
        await send({"type": "http.response.body", "body": item, "more_body": True})
        item = await outbox.get()
    await send(
        {"type": "http.response.body", "body": event(item.body()) if isinstance(item, ApiError) else item}
    )


async def _wait_for_leaving(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


@dataclass(frozen=True)
class _Queued(Generic[Body]):
    read: Reader[Body]
    answer: Callable[[Body, Bundle, Client], Result]
    field: str

    def _work(self, body: Body, bundle: Bundle, client: Client, put: Callable[[Outgoing], object]) -> None:
        try:
            with on_progress(client.check):
                result = self.answer(body, bundle, client)
                if isinstance(result, Iterator):
                    for value in result:
                        put(event(value))
                    put(LAST_EVENT)
                elif isinstance(result, ByteStream):
                    for data in chain(filter(None, result.pieces), [b""]):
                        put(_Piece(result.media_type, data))
                else:
                    put(result if isinstance(result, Response) else json_response(result))
        except Exception as error:
            if not client.has_left:
                put(ApiError.of(error, self.field))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = Service.of(request := Request(scope, receive))
        with service.place(), suppress(ClientDisconnect):
            try:
                async with asyncio.timeout(BODY_SECONDS):
                    body = await self.read(bounded(request, service.max_body))
            except TimeoutError:
                raise ApiError(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
            bundle, client, loop = service.bundle(body.model), Client(), asyncio.get_running_loop()
            outbox = asyncio.Queue[Outgoing]()  # unbounded, so that a slow reader holds up nobody else

            def put(item: Outgoing) -> None:
                client.check()
                loop.call_soon_threadsafe(outbox.put_nowait, item)

            work = asyncio.create_task(service.run(lambda: self._work(body, bundle, client, put)))
            ends = [
                asyncio.create_task(_send_all(outbox, scope, receive, send)),
                asyncio.create_task(_wait_for_leaving(receive)),
            ]
            try:
                for task in (await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED))[0]:
                    task.result()
            finally:
                client.has_left = True
                for task in (work, *ends):
                    task.cancel()


def queued_route(
    path: str, read: Reader[Body], answer: Callable[[Body, Bundle, Client], Result], field: str
) -> Route:
    """`read` gets a request whose body is bounded. `field` is the input, for errors that name no other."""
    return Route(path, _Queued(read, answer, field), methods=["POST"])
