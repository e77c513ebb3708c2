"""Access control: the Host and Origin checks that keep web pages out, and the API key."""

import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from coremill import OptionError
from coremill.server.responses import ApiError


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    return name == "localhost" or bool((address := _address(name)) and address.is_loopback)


@dataclass(frozen=True)
class Access:
    """The rules on who may call the server. Any address but loopback needs an API key."""

    host: str
    api_key: str | None = None
    allowed_hosts: Collection[str] = ()
    allowed_origins: Collection[str] = ()

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise OptionError("`api_key` must be ASCII with no spaces, and not empty.", "api_key")
        if self.api_key is None and not _is_loopback(self.host):
            raise OptionError(f"Other machines could reach {self.host!r}, so give `api_key` too.", "api_key")

    def _knows(self, name: str) -> bool:
        """Whether a Host header may name this server. DNS rebinding can forge a name, but not an address."""
        if _is_loopback(name) or name in map(str.lower, (self.host, *self.allowed_hosts)):
            return True
        return _address(name) is not None and not _is_loopback(self.host)

    def refusal(self, path: str, headers: Headers) -> ApiError | None:
        """Return the error for a request that is not allowed, or else None."""
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._knows(re.sub(r":\d+$", "", host).strip("[]").lower()):
            return ApiError(403, f"The Host {host!r} is not allowed.", code="host_not_allowed")
        if origin is not None and not {origin, "*"} & {f"http://{host}", *self.allowed_origins}:
            return ApiError(403, f"The Origin {origin!r} is not allowed.", code="origin_not_allowed")
        if self.api_key is None or path == "/health":
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode(), self.api_key.encode()):
            return None
        return ApiError(401, "Send the server's key as Authorization: Bearer KEY.", code="invalid_api_key")


@dataclass(frozen=True)
class AccessMiddleware:
    """ASGI middleware that refuses the requests that `access` does not allow."""

    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self.access.refusal(scope["path"], Headers(scope=scope))
        await (refusal.response() if refusal else self.app)(scope, receive, send)
