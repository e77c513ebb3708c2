"""GET /v1/models and /health"""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from coremill.server.responses import json_response
from coremill.server.service import Service


async def _health(request: Request) -> Response:
    return json_response({"status": "ok", "requests": Service.of(request).requests})


def _described(service: Service, name: str) -> dict[str, Any]:
    bundle = service.bundle(name)
    extras = {"context_length": bundle.context, "engine": bundle.engine}
    return {"id": name, "object": "model", "created": service.started, "owned_by": "coremill", **extras}


async def _all(request: Request) -> Response:
    service = Service.of(request)
    return json_response({"object": "list", "data": [_described(service, name) for name in service.bundles]})


async def _one(request: Request) -> Response:
    return json_response(_described(Service.of(request), request.path_params["name"]))


ROUTES = [Route("/health", _health), Route("/v1/models", _all), Route("/v1/models/{name:path}", _one)]
