"""Read a request's body, up to a limit."""

import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.types import Message

from coremill.server.errors import ApiError


class ModelRequest(msgspec.Struct, kw_only=True):
    """What every queued request has."""

    model: str


Body = TypeVar("Body", bound=ModelRequest)
Reader = Callable[[Request], Awaitable[Body]]


def bounded(request: Request, limit: int) -> Request:
    """The same request, whose body is refused as soon as it is known to pass `limit` bytes."""
    received = 0

    def check(size: int) -> None:
        if size > limit:
            raise ApiError(413, f"The body is larger than {limit:,} bytes.", code="request_too_large")

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        check(received := received + len(message.get("body", b"")))
        return message

    check(int(request.headers.get("content-length", 0)))
    return Request(request.scope, receive)


def _refusal(error: msgspec.ValidationError) -> ApiError:
    inner = re.findall(r"required field `(\w+)`", str(error))
    field = ".".join(re.findall(r"at `\$\.([^`]+)`$", str(error)) + inner)
    return ApiError(400, f"{error}.".replace("`$.", "`"), field or None)


def json_body(shape: type[Body]) -> Reader[Body]:
    async def read(request: Request) -> Body:
        data = (await request.body()).removeprefix(b"\xef\xbb\xbf")
        try:
            return msgspec.json.decode(data, type=shape)
        except msgspec.ValidationError as error:
            raise _refusal(error) from None
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None

    return read


def form_body(shape: type[Body]) -> Reader[Body]:
    """A multipart form. A file's field holds its bytes, and the fields called `name[]` make a list."""

    async def read(request: Request) -> Body:
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise ApiError(400, "Send the file and the other fields as multipart/form-data.", "file")
        values: dict[str, Any] = {}
        async with request.form(max_files=1) as form:
            for key, value in form.multi_items():
                given = value if isinstance(value, str) else await value.read()
                values[key.removesuffix("[]")] = form.getlist(key) if key.endswith("[]") else given
        try:
            return msgspec.convert(values, shape, strict=False, builtin_types=(bytes,))
        except msgspec.ValidationError as error:
            raise _refusal(error) from None

    return read
