"""POST /v1/embeddings"""

import base64
from typing import Annotated, Any, Literal

import msgspec

from coremill import Bundle
from coremill.server.bodies import ModelRequest, json_body
from coremill.server.queueing import Result, queued_route
from coremill.server.responses import ApiError
from coremill.server.service import Client

MOST_TEXTS = 2048

_Id = Annotated[int, msgspec.Meta(ge=0, le=1 << 31)]


class EmbeddingRequest(ModelRequest, kw_only=True):
    """The body of an embedding request."""

    input: str | Annotated[list[str | _Id | list[_Id]], msgspec.Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate: bool = False


def _texts(body: EmbeddingRequest) -> list[Any]:
    is_one = isinstance(body.input, str) or all(isinstance(item, int) for item in body.input)
    texts: list[Any] = [body.input] if is_one else list(body.input)
    if any(isinstance(text, int) for text in texts):
        raise ApiError(400, "`input` mixes texts with bare ids. Put each text's ids in a list.", "input")
    if len(texts) > MOST_TEXTS:
        raise ApiError(400, f"`input` has {len(texts)} texts, and the limit is {MOST_TEXTS}.", "input")
    return texts


def _answer(body: EmbeddingRequest, bundle: Bundle, client: Client) -> Result:
    texts, name = _texts(body), body.prompt_name
    vectors = bundle.embed(texts, prompt_name=name, dimensions=body.dimensions, truncate=body.truncate)
    tokens = sum(
        len(bundle.encode(text, prompt_name=name, truncate=body.truncate) if isinstance(text, str) else text)
        for text in texts
    )

    def encoded(vector: Any) -> Any:
        if body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    return {
        "object": "list",
        "model": body.model,
        "data": [
            {"object": "embedding", "index": index, "embedding": encoded(vector)}
            for index, vector in enumerate(vectors)
        ],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


ROUTES = [queued_route("/v1/embeddings", json_body(EmbeddingRequest), _answer, "input")]
