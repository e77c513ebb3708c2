"""GET /health"""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from coremill.server.service import Service
from coremill.server.wire import json_response


async def _health(request: Request) -> Response:
    return json_response({"status": "ok", "requests": Service.of(request).requests})


ROUTES = [Route("/health", _health)]
