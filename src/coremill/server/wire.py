"""JSON on its way out."""

from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.responses import Response

LAST_EVENT = b"data: [DONE]\n\n"


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def encoded(value: Any) -> msgspec.Raw:
    """Encode part of an answer now, as JSON takes a fraction of the memory that its objects do."""
    return msgspec.Raw(msgspec.json.encode(value))


def event(value: Any) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"
