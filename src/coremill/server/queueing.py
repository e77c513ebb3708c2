"""A route whose work waits its turn, runs off the event loop, and stops when its client leaves."""

import asyncio
import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from coremill import Bundle, on_progress
from coremill.server.bodies import Body, Reader
from coremill.server.responses import ApiError, Events, json_response
from coremill.server.service import SMALL_BODY, Client, Service

BODY_SECONDS = 120
QUIET_SECONDS = 480  # OpenAI's clients give up after 600 with no byte
_CHUNK_BYTES = 1 << 16


@dataclass(frozen=True)
class ByteStream:
    """A body that is sent as it is made. It has no way to carry an error, so one breaks the connection off."""

    media_type: str
    pieces: Iterator[bytes]


Result = Response | ByteStream | dict[str, Any] | Iterator[dict[str, Any]]  # an iterator is sent as events


@dataclass(frozen=True)
class _Head:
    status: int
    headers: list[tuple[bytes, bytes]]


# What an outbox holds: a head, pieces of the body, and None for the end. An error may come at any point.
Outgoing = _Head | bytes | ApiError | None
_EVENTS = _Head(
    200, [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
)
_JSON = _Head(200, [(b"content-type", b"application/json")])


def _whole(response: Response) -> list[Outgoing]:
    return [_Head(response.status_code, response.raw_headers), bytes(response.body), None]


async def _send_outbox(client: Client, send: Send, events: Events) -> None:
    head, following = None, list[Outgoing]()
    while (item := following.pop(0) if following else await client.outbox.get()) is not None:
        if isinstance(item, _Head):
            if head is None:  # `_keep_alive` may have sent one
                head = item
                await send({"type": "http.response.start", "status": head.status, "headers": head.headers})
        elif isinstance(item, bytes):
            for start in range(0, len(item), _CHUNK_BYTES):  # so that a reader who stalls is noticed
                body = item[start : start + _CHUNK_BYTES]
                await send({"type": "http.response.body", "body": body, "more_body": True})
            client.unsent_bytes -= len(item)
        elif head in (None, _EVENTS):
            following = [events.failure(item), None] if head else _whole(item.response())
        else:
            logging.getLogger("uvicorn.error").error("A stream was broken off: %s", item)
            return
    await send({"type": "http.response.body"})


async def _wait_for_leaving(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


@dataclass(frozen=True)
class _Queued(Generic[Body]):
    read: Reader[Body]
    answer: Callable[[Body, Bundle, Client], Result]
    field: str
    streams: Callable[[Body], bool | None] | None
    events: type[Events]

    async def _keep_alive(self, parse: Callable[[], Body], client: Client) -> None:
        """Start a late answer with newlines, which JSON and events both allow, so that its client waits on."""
        with suppress(ApiError):  # a bad body is refused in its turn
            while self.streams:
                await asyncio.sleep(QUIET_SECONDS)
                client.post(_EVENTS if self.streams(parse()) else _JSON)
                client.post(b"\n")

    def _work(
        self, body: Body, service: Service, client: Client, post: Callable[[Outgoing], None], events: Events
    ) -> list[Outgoing]:
        """Answer on the worker's thread. The end is returned, to be sent once the place in the queue is free."""
        bundle = service.bundle(body.model)
        try:
            with on_progress(client.check), ExitStack() as ending:
                result = self.answer(body, bundle, client)
                if isinstance(result, dict | Response):
                    return _whole(result if isinstance(result, Response) else json_response(result))
                if isinstance(
                    result, Generator
                ):  # or its KV cache is held for as long as an error's traceback
                    ending.callback(result.close)
                if isinstance(result, ByteStream):
                    head = _Head(200, [(b"content-type", result.media_type.encode())])
                    pieces = result.pieces
                else:
                    head, pieces = _EVENTS, map(events.encode, result)
                first = next(pieces, b"")  # an error up to here still gets its own status
                post(head)
                for piece in chain([first], pieces):
                    post(piece)
                return [events.ending, None] if head is _EVENTS else [None]
        except Exception as error:
            # Not raised: a traceback would hold the parsed body until the garbage collector ran.
            return [
                None if client.has_left else ApiError.of(error, self.field).without(bundle.folder, body.model)
            ]

    async def _serve(
        self, request: Request, service: Service, client: Client, events: Events
    ) -> list[Outgoing]:
        loop = asyncio.get_running_loop()

        def post(item: Outgoing) -> None:
            client.check()
            loop.call_soon_threadsafe(client.post, item)

        with service.room_for(request) as counted:
            try:
                async with asyncio.timeout(BODY_SECONDS):
                    parse = await self.read(counted)
            except TimeoutError:
                raise ApiError(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
            if int(request.headers.get("content-length", SMALL_BODY)) < SMALL_BODY:
                service.bundle(parse().model)  # so that a slip is refused without waiting
            work = asyncio.create_task(
                service.run(lambda: self._work(parse(), service, client, post, events))
            )
            leaving = asyncio.create_task(_wait_for_leaving(request.receive))
            keeping_alive = asyncio.create_task(self._keep_alive(parse, client))
            try:
                await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
                return work.result() if work.done() else [None]
            finally:
                leaving.cancel()
                keeping_alive.cancel()
                if not work.cancel():
                    work.exception()  # or asyncio logs one that came as the client left

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        service = Service.of(request)
        events = self.events()

        async def serve(client: Client) -> None:
            try:
                ending = await self._serve(request, service, client, events)
            except ClientDisconnect:
                ending = [None]
            except Exception as error:
                ending = [ApiError.of(error, self.field)]
            for item in ending:
                client.post(item)

        with service.client() as client:
            serving = asyncio.create_task(serve(client))
            try:
                await _send_outbox(client, send, events)
            finally:
                serving.cancel()


def queued_route(
    path: str,
    read: Reader[Body],
    answer: Callable[[Body, Bundle, Client], Result],
    field: str,
    streams: Callable[[Body], bool | None] | None = None,
    events: type[Events] = Events,
) -> Route:
    """Make a POST route. `field` is the request's input, which errors that name no other field blame.

    With `streams`, which says whether a body asks for events in place of JSON, a long wait is kept alive.
    """
    return Route(path, _Queued(read, answer, field, streams, events), methods=["POST"])
