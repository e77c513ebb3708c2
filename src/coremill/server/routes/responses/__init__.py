"""POST /v1/responses"""

from collections import deque
from collections.abc import Iterator
from typing import Any

from coremill import Bundle
from coremill.server.bodies import json_body
from coremill.server.chatting import chat_replies
from coremill.server.generating import Usage
from coremill.server.queueing import Result, queued_route
from coremill.server.routes.responses.output import NamedEvents, ResponseWriter
from coremill.server.routes.responses.request import ResponseRequest, as_chat
from coremill.server.service import Client


def _events(body: ResponseRequest, bundle: Bundle, client: Client) -> Iterator[dict[str, Any]]:
    chat, fields = as_chat(body)
    usage, writer = Usage(), ResponseWriter(body)
    for reply in chat_replies(chat, bundle, client, usage, fields):
        yield from writer.start()
        for delta in reply:
            yield from writer.add(delta)
    yield from writer.finish(usage)


def _answer(body: ResponseRequest, bundle: Bundle, client: Client) -> Result:
    events = _events(body, bundle, client)
    return events if body.stream else dict(deque(events, maxlen=1)[0]["response"])


ROUTES = [
    queued_route(
        "/v1/responses", json_body(ResponseRequest), _answer, "input", lambda body: body.stream, NamedEvents
    )
]
