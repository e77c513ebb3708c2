"""Responses in OpenAI's shapes: JSON, server-sent events and errors."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from coremill import BundleChangedError, ContextFullError, CoremillError, OptionError, WrongTaskError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Return a value as a JSON response."""
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def encoded(value: Any) -> msgspec.Raw:
    """Encode part of an answer now, as JSON takes a fraction of the memory that its objects do."""
    return msgspec.Raw(msgspec.json.encode(value))


class ApiError(Exception):
    """An error with its HTTP status. `param` is the request's field that is at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @staticmethod
    def of(error: Exception, field: str | None = None) -> "ApiError":
        """Return the API error for any exception. `field` is blamed for bad input that names no option."""
        match error:
            case ApiError():
                return error
            case HTTPException():
                return ApiError(error.status_code, f"{error.detail}.")
            case BundleChangedError():
                logging.getLogger("uvicorn.error").error("%s", error)
                message = "The model's files have changed. The server must be started again."
                return ApiError(503, message, code="model_changed")
            case OptionError():
                return ApiError(400, str(error), error.option)
            case ContextFullError():
                return ApiError(400, str(error), field, "context_length_exceeded")
            case WrongTaskError():
                return ApiError(400, str(error), "model")
            case CoremillError():
                return ApiError(400, str(error), field)
        logging.getLogger("uvicorn.error").error("A request failed.", exc_info=error)
        return ApiError(500, "The server failed on this request. Its log has the cause.")

    @staticmethod
    def renamed(error: OptionError, fields: Mapping[str, str]) -> "ApiError":
        """Return a 400 error in which the option has the name that `fields` gives it in the request."""
        field = fields.get(error.option or "", error.option)
        return ApiError(400, str(error).replace(f"`{error.option}`", f"`{field}`"), field)

    def without(self, path: Path, name: str) -> "ApiError":
        """Return the error with `name` in the place of a path that clients should not see."""
        return ApiError(self.status, str(self).replace(str(path), name), self.param, self.code)

    def body(self) -> dict[str, Any]:
        """Return the error as JSON in OpenAI's shape."""
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        message = str(self).encode(errors="backslashreplace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        """Return the error as an HTTP response."""
        return json_response(self.body(), self.status, _HEADERS.get(self.status))


class Events:
    """Encodes the server-sent events of one stream, as chat completions have them."""

    ending = b"data: [DONE]\n\n"

    def encode(self, value: dict[str, Any]) -> bytes:
        """Encode the next event."""
        return b"data: " + msgspec.json.encode(value) + b"\n\n"

    def failure(self, error: ApiError) -> bytes:
        """Encode the event that ends a stream which has failed."""
        return self.encode(error.body())
