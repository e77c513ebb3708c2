"""Read and parse a request's body."""

import codecs
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request

from coremill.server.responses import ApiError


class ModelRequest(msgspec.Struct, kw_only=True):
    """The base of every queued request, which names a model."""

    model: str


Body = TypeVar("Body", bound=ModelRequest)
Shaped = TypeVar("Shaped")
# A reader returns a parser, so that a waiting body stays bytes. Parsed, it can take over twenty times as much.
Reader = Callable[[Request], Awaitable[Callable[[], Body]]]

MOST_BRACKETS = 1_000_000


def _refusal(error: msgspec.ValidationError) -> ApiError:
    inner = re.findall(r"required field `(\w+)`", str(error))
    field = ".".join(re.findall(r"at `\$\.([^`]+)`$", str(error)) + inner)
    return ApiError(400, f"{error}.".replace("`$.", "`"), field or None)


def converted(value: Any, shape: type[Shaped], field: str) -> Shaped:
    """Return the part of a body that is at `field` in the given shape, or refuse the request."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        inner = _refusal(error)
        raise ApiError(400, f"In `{field}`: {inner}", ".".join(filter(None, [field, inner.param]))) from None


def json_body(shape: type[Body]) -> Reader[Body]:
    """Return the reader of a JSON body in the given shape."""

    def parse(data: bytes) -> Body:
        if data.count(b"{") + data.count(b"[") > MOST_BRACKETS:
            message = f"The body opens more than {MOST_BRACKETS:,} objects and lists, which is the limit."
            raise ApiError(413, message, code="request_too_large")
        try:
            return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=shape)
        except msgspec.ValidationError as error:
            raise _refusal(error) from None
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None

    async def read(request: Request) -> Callable[[], Body]:
        return partial(parse, await request.body())

    return read


def form_body(shape: type[Body]) -> Reader[Body]:
    """Return the reader of a multipart form. A file's field holds its bytes, and `name[]` fields make a list."""

    async def read(request: Request) -> Callable[[], Body]:
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise ApiError(400, "Send the file and the other fields as multipart/form-data.", "file")
        values: dict[str, Any] = {}
        async with request.form(max_files=1) as form:
            for key, value in form.multi_items():
                given = value if isinstance(value, str) else await value.read()
                values[key.removesuffix("[]")] = form.getlist(key) if key.endswith("[]") else given
        try:
            body = msgspec.convert(values, shape, strict=False, builtin_types=(bytes,))
        except msgspec.ValidationError as error:
            raise _refusal(error) from None
        return lambda: body

    return read
