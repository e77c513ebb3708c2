"""POST /v1/rerank, in the shape that llama.cpp and vLLM serve"""

import uuid
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from starlette.requests import Request

from coremill import Bundle, Scorer
from coremill.server.bodies import ModelRequest, json_body
from coremill.server.queueing import Result, queued_route
from coremill.server.responses import ApiError
from coremill.server.service import Client, Service

MOST_DOCUMENTS = 2048


class _Document(msgspec.Struct):
    text: str


class RerankRequest(ModelRequest, kw_only=True):
    """The body of a request to rerank."""

    model: str = ""
    query: str
    documents: Annotated[list[str | _Document], msgspec.Meta(max_length=MOST_DOCUMENTS)]
    top_n: Annotated[int, msgspec.Meta(ge=0)] | None = None  # 0 is all, as in vLLM
    return_documents: bool | None = None
    instruction: str | None = None
    truncate: bool = False


async def _read(request: Request) -> Callable[[], RerankRequest]:
    """Read a body. Both servers' clients may leave out `model`, which is then the one that gives scores."""
    parse = await json_body(RerankRequest)(request)
    scorers = [name for name, bundle in Service.of(request).bundles.items() if isinstance(bundle, Scorer)]

    def with_model() -> RerankRequest:
        body = parse()
        if not body.model and len(scorers) != 1:
            raise ApiError(
                400, f"Give `model`, as {len(scorers)} of those that are served give scores.", "model"
            )
        body.model = body.model or scorers[0]
        return body

    return with_model


def _answer(body: RerankRequest, bundle: Bundle, client: Client) -> Result:
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    options = {"prompt": body.instruction, "truncate": body.truncate}
    scores = bundle.rerank(body.query, texts, **options).tolist()
    tokens = bundle.count_tokens(body.query, texts, **options)

    def result(index: int) -> dict[str, Any]:
        document = {} if body.return_documents is False else {"document": {"text": texts[index]}}
        return {"index": index, "relevance_score": scores[index], **document}

    order = sorted(range(len(texts)), key=lambda index: -scores[index])
    return {
        "id": f"rerank-{uuid.uuid4().hex}",
        "object": "list",
        "model": body.model,
        "results": list(map(result, order[: body.top_n or None])),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


ROUTES = [queued_route("/v1/rerank", _read, _answer, "documents")]
