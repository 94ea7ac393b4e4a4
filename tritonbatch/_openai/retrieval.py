"""The routes for embeddings and for reranking."""

import base64
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response

from .._spec.config import ModelConfig
from . import bodies
from .catalog import Kind
from .replies import ApiError, json_reply

router = APIRouter()

_RERANKER = Kind("reranking", ("query", "passages"), ("scores",))
_PASSAGES_IN_A_REQUEST = 256


@router.post("/v1/embeddings")
async def embed(request: Request) -> Response:
    body = bodies.Embedding.read(await request.body())
    texts = [body.input] if isinstance(body.input, str) else body.input
    if not all(type(each) is str for each in texts):
        raise ApiError(
            f"the field 'input' has {body.input!r:.80}, expected texts, since token ids would be "
            "another tokenizer's. With LangChain, set check_embedding_ctx_length=False",
            "input",
        )
    inputs = {"text": texts}
    if body.prompt_name is not None:
        inputs["prompt_name"] = [body.prompt_name] * len(texts)
    kind = Kind("embeddings", inputs, ("embedding",))
    model = await request.app.state.catalog.find(body.model, kind)
    if not model.config.max_batch_size:
        rows: Any = [{name: each[n] for name, each in inputs.items()} for n in range(len(texts))]
    else:
        rows = [inputs]
    answers = await model.client.infer(rows, model.level(body.priority, request))
    vectors = _joined(answers, "embedding").reshape(len(texts), -1).astype("<f4", copy=False)
    vectors = _shortened(vectors, body.dimensions) if body.dimensions else vectors
    is_text = body.encoding_format == "base64"
    data = [
        {
            "object": "embedding",
            "index": number,
            "embedding": base64.b64encode(each).decode() if is_text else each,
        }
        for number, each in enumerate(vectors)
    ]
    return json_reply({"object": "list", "model": model.name, "data": data} | _usage(answers))


@router.post("/rerank")
@router.post("/v1/rerank")
async def rerank(request: Request) -> Response:
    body = bodies.Rerank.read(await request.body())
    if (body.documents is None) == (body.texts is None):
        raise ApiError("expected either the field 'documents' or 'texts'", "documents")
    texts = [
        each if isinstance(each, str) else each.text for each in body.texts or body.documents or ()
    ]
    model = await request.app.state.catalog.find(body.model, _RERANKER)
    starts = range(0, len(texts), _PASSAGES_IN_A_REQUEST)
    parts = [texts[first : first + _PASSAGES_IN_A_REQUEST] for first in starts]
    rows = [
        {"query": body.query, "passages": [part] if model.config.max_batch_size else part}
        for part in parts
    ]
    answers = await model.client.infer(rows, model.level(body.priority, request))
    scores = _rescaled(_joined(answers, "scores"), body.raw_scores, model.config).tolist()
    best = sorted(range(len(texts)), key=lambda number: -scores[number])[: body.top_n or None]
    asked = (each for each in (body.return_documents, body.return_text) if each is not None)
    quotes = next(asked, body.texts is None)
    if body.texts is not None:
        shown = {n: {"text": texts[n]} if quotes else {} for n in best}
        return json_reply([{"index": n, "score": scores[n]} | shown[n] for n in best])
    quoted = {n: {"document": {"text": texts[n]}} if quotes else {} for n in best}
    results = [{"index": n, "relevance_score": scores[n]} | quoted[n] for n in best]
    head = {"id": f"rerank-{uuid.uuid4().hex}", "model": model.name}
    return json_reply(head | {"results": results} | _usage(answers))


def _joined(answers: Sequence[Mapping[str, Any]], name: str) -> Any:
    return np.concatenate([each[name].ravel() for each in answers] or [[]])


def _rescaled(scores: Any, wants_logits: bool | None, config: ModelConfig) -> Any:
    """Unless the client chooses, the scores stay the model's own."""
    if wants_logits is None:
        return scores
    if (scale := config.parameters.get("scores")) not in ("logits", "probabilities"):
        problem = "got 'raw_scores', but the model's config does not say what its scores are"
        raise ApiError(problem, "raw_scores")
    if wants_logits == (scale == "logits"):
        return scores
    if wants_logits:
        scores = scores.astype(float).clip(1e-38, 1 - 1e-8)  # At 0 or 1 there is no logit.
        return np.log(scores / (1 - scores))
    return np.exp(-np.logaddexp(0, -scores))


def _usage(answers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """It is null for a model that does not count its tokens."""
    if not all("num_input_tokens" in each for each in answers):
        return {"usage": None}
    tokens = int(_joined(answers, "num_input_tokens").sum())
    return {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}}


def _shortened(vectors: Any, size: int) -> Any:
    """Keeps the first values. A vector that had a length of 1 gets it again."""
    if size > vectors.shape[1]:
        problem = f"the field 'dimensions' has {size}, expected at most {vectors.shape[1]}"
        raise ApiError(problem, "dimensions")
    before, after = (np.linalg.norm(v, axis=1, keepdims=True) for v in (vectors, vectors[:, :size]))
    return vectors[:, :size] / np.where((abs(before - 1) < 0.01) & (after > 0), after, 1)
