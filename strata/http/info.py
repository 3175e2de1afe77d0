"""Routes that never wait for the engine: health, the model's description and its tokenizer."""

from datetime import UTC, datetime
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta, Struct

from strata.http.body import json_response, read
from strata.http.service import Service, service_of

MAX_TOKENIZE_CHARS = 4_000_000


class TokenizeBody(Struct):
    content: Annotated[str, Meta(max_length=MAX_TOKENIZE_CHARS)]
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Struct):
    tokens: list[int]


async def health(request: web.Request) -> web.Response:
    service_of(request)
    return json_response({"status": "ok"})


def _describe(service: Service) -> dict[str, Any]:
    """One entry for OpenAI's, Anthropic's, vLLM's and llama-server's clients, who each read their own keys."""
    ready = service.engine.ready
    return {
        "id": service.name,
        "object": "model",
        "created": service.created,
        "owned_by": "strata",
        "type": "model",
        "display_name": service.name,
        "created_at": datetime.fromtimestamp(service.created, UTC),
        "lifecycle": "active",
        "max_input_tokens": ready.context,
        "max_model_len": ready.context,
        "context_length": ready.context,
        "meta": {"n_ctx": ready.context, "n_ctx_train": ready.trained_context, "n_vocab": ready.vocab},
    }


async def models(request: web.Request) -> web.Response:
    service = service_of(request)
    name, context = service.name, service.engine.ready.context
    page = {"object": "list", "data": [_describe(service)], "has_more": False, "first_id": name, "last_id": name}
    for_codex = {"models": [{"slug": name, "display_name": name, "context_window": context}]}
    return json_response(page | for_codex)


async def model(request: web.Request) -> web.Response:
    """Any name means the loaded model, as it does in a request."""
    return json_response(_describe(service_of(request)))


async def tokenize(request: web.Request) -> web.Response:
    tokenizer = service_of(request).tokenizer

    def piece(token: int) -> str | list[int]:
        try:
            return tokenizer.piece(token).decode()
        except UnicodeDecodeError:
            return list(tokenizer.piece(token))

    def encode(body: TokenizeBody) -> list[Any]:
        ids = tokenizer.encode(body.content, add_special=body.add_special, parse_special=body.parse_special)
        return [{"id": token, "piece": piece(token)} for token in ids] if body.with_pieces else ids

    _, tokens = await read(request, TokenizeBody, encode)
    return json_response({"tokens": tokens})


async def detokenize(request: web.Request) -> web.Response:
    service = service_of(request)

    def decode(body: DetokenizeBody) -> str:
        service.check_ids(body.tokens, "tokens")
        return service.tokenizer.decode(body.tokens)

    _, content = await read(request, DetokenizeBody, decode)
    return json_response({"content": content})
