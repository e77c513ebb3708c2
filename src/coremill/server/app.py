"""Build the ASGI app, and serve it with uvicorn."""

import importlib
import pkgutil
import socket
from contextlib import suppress

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from uvicorn.protocols.http.h11_impl import H11Protocol

from coremill import CoremillError, WrongTaskError
from coremill.server import routes
from coremill.server.access import Access, AccessMiddleware
from coremill.server.responses import ApiError
from coremill.server.service import CLOSING_SECONDS, Service


async def _refuse(request: Request, error: Exception) -> Response:
    return ApiError.of(error).response()


def make_app(service: Service, access: Access) -> Starlette:
    """Build the app, with every route behind the access rules."""
    names = (module.name for module in pkgutil.iter_modules(routes.__path__, f"{routes.__name__}."))
    origins = list(access.allowed_origins)
    cors = Middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    app = Starlette(
        routes=[route for name in names for route in importlib.import_module(name).ROUTES],
        middleware=[*([cors] if origins else []), Middleware(AccessMiddleware, access)],
        exception_handlers=dict.fromkeys((ApiError, HTTPException, CoremillError), _refuse),
    )
    app.state.service = service
    return app


def listen(host: str, port: int) -> socket.socket:
    """Open a listening TCP socket."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise CoremillError(
            f"Cannot listen on {host}, port {port}: {cause}. Change `host` or `port`."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a small answer waits 40 ms
    return listener


def warm_up(service: Service) -> None:
    """Load each model now, so that a broken one stops the start, and the first request does not wait."""
    for bundle in service.bundles.values():
        with suppress(WrongTaskError):
            bundle.generate([0, 0], max_tokens=1)
        with suppress(WrongTaskError):
            bundle.embed("")
        with suppress(WrongTaskError):
            bundle.rerank("", "", truncate=True)
        with suppress(WrongTaskError):
            bundle.decide({"state": "", "questions": {"": {"type": "score", "criteria": [""]}}})


def serve(service: Service, access: Access, listener: socket.socket) -> None:
    """Answer requests on `listener` until the process is told to stop."""

    class Connection(H11Protocol):
        """Tells the service when its client stops reading, which ASGI has no message for."""

        def pause_writing(self) -> None:
            super().pause_writing()
            service.stall(self.transport)

        def resume_writing(self) -> None:
            super().resume_writing()
            service.resume(self.transport)

        def connection_lost(self, exc: Exception | None) -> None:
            service.resume(self.transport)
            super().connection_lost(exc)

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            service.close()
            await super().shutdown(sockets)

    config = uvicorn.Config(
        make_app(service, access),
        http=Connection,
        lifespan="off",
        ws="none",
        log_level="warning",
        timeout_keep_alive=75,  # longer than clients keep a connection, so none is closed as it is reused
        timeout_graceful_shutdown=2 * CLOSING_SECONDS,
    )
    Server(config).run([listener])
