"""POST /v1/systemone, which D1A's clients use for closed questions"""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from coremill import Bundle, CoremillError, Decider
from coremill.server.bodies import ModelRequest, json_body
from coremill.server.queueing import Result, queued_route
from coremill.server.responses import ApiError
from coremill.server.service import Client, Service

_ANY_MODEL = "d1a-latest"


class _Named(ModelRequest, kw_only=True):
    model: str = _ANY_MODEL


class DecideRequest(ModelRequest, kw_only=True):
    """A request's JSON, which the bundle checks, and the name of the served model that answers it."""

    data: bytes


@contextmanager
def _as_unprocessable() -> Iterator[None]:
    """Give a bad request the status 422, as D1A's own server does."""
    try:
        yield
    except (ApiError, CoremillError) as error:
        refusal = ApiError.of(error)
        refusal.status = 422 if refusal.status == 400 else refusal.status
        raise refusal from None


def _served_name(service: Service, asked: str) -> str:
    """Return the model to use. D1A's server has one model and takes any name, so its clients send their own."""
    deciders = [name for name, bundle in service.bundles.items() if isinstance(bundle, Decider)]
    takes_first = len(deciders) == 1 or (deciders and asked == _ANY_MODEL)
    return deciders[0] if takes_first and asked not in service.bundles else asked


async def _read(request: Request) -> Callable[[], DecideRequest]:
    named, data = await json_body(_Named)(request), await request.body()

    def parse() -> DecideRequest:
        with _as_unprocessable():
            return DecideRequest(model=_served_name(Service.of(request), named().model), data=data)

    return parse


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object. A repeated key is refused, as it would silently drop a question or an option."""
    if len(value := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ApiError(422, f"The body has the key {key[:200]!r} twice in one object. Rename or remove one.")
    return value


def _answer(body: DecideRequest, bundle: Bundle, client: Client) -> Result:
    try:
        request = json.loads(body.data, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ApiError(422, f"The body is not valid JSON: {error}.") from None
    with _as_unprocessable():
        response: Result = bundle.decide(request)
        return response


async def _refuse_media(request: Request) -> Response:
    message = "Photo, voice and video are not supported. Post a document's text to /v1/systemone."
    raise ApiError(422, message, "media", "unsupported_parameter")


ROUTES = [
    queued_route("/v1/systemone", _read, _answer, "questions"),
    Route("/v1/systemone/media", _refuse_media, methods=["POST"]),
]
