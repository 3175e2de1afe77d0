"""POST /v1/completions"""

import codecs
from typing import Annotated, Any, cast

from aiohttp import web
from msgspec import Meta

from strata.chat.marks import Prompt
from strata.chat.reply import Piece
from strata.chat.tokenizer import Tokenizer
from strata.http.answer import Job
from strata.http.body import read
from strata.http.errors import BadField
from strata.http.openai import Body, Format, Json, finite, respond
from strata.http.options import MAX_CHOICES
from strata.http.service import Service, service_of
from strata.messages import MAX_TOP_LOGPROBS, Token

# They stand before the prefix, before the suffix, and before the middle, which the model writes.
GAP_MARKERS = [
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
]


class CompletionBody(Body, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    echo: bool = False
    suffix: str = ""
    best_of: int = 1

    def unsupported(self) -> dict[str, Any]:
        return super().unsupported() | {"best_of": self.best_of > self.n}


def _prompts(prompt: str | list[int | str | list[int]]) -> list[str | list[int]]:
    if isinstance(prompt, str):
        return [prompt]
    ids = sum(isinstance(item, int) for item in prompt)
    if ids == len(prompt):
        return [cast(list[int], prompt)]
    if ids:
        raise BadField("prompt", "a list cannot mix token ids with texts or lists")
    if len(prompt) > MAX_CHOICES:
        raise BadField("prompt", f"a request can hold at most {MAX_CHOICES} prompts")
    return cast(list[str | list[int]], prompt)


def _around_gap(service: Service, prefixes: list[Prompt], suffix: str) -> list[Prompt]:
    markers = next((ids for names in GAP_MARKERS if len(ids := service.tokenizer.markers(*names)) == 3), None)
    if markers is None:
        raise BadField("suffix", "this model has no fill-in-the-middle tokens")
    bos, (before, after, gap) = service.encode("", "prompt"), markers
    rest = [after, *service.encode(suffix, "suffix")[len(bos) :], gap]
    return [Prompt([*bos, before, *ids[len(bos) * (ids[:1] == bos) :], *rest]) for ids, *_ in prefixes]


def _plan(service: Service, body: CompletionBody) -> tuple[Job, "TextFormat"]:
    body.refuse_unsupported()
    if body.echo and body.logprobs is not None:
        raise BadField("echo", "this server does not give `logprobs` for the prompt")
    tokenizer, given = service.tokenizer, _prompts(body.prompt)
    prompts = [Prompt(service.encode(prompt, "prompt") if isinstance(prompt, str) else prompt) for prompt in given]
    if body.suffix:
        prompts = _around_gap(service, prompts, body.suffix)
    job = service.plan(prompts, "prompt", body, body.logprobs)
    echoes = [prompt if isinstance(prompt, str) else tokenizer.decode(prompt) for prompt in given] if body.echo else []
    return job, TextFormat(tokenizer, job, echoes, body.logprobs is not None)


class Logprobs:
    """Those of one choice, whose offsets run on from chunk to chunk."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def next(self, tokens: list[Token]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            if not self._tokenizer.is_control(token.id):
                self._offset += len(self._decoder.decode(self._tokenizer.piece(token.id)))
        return {
            "tokens": [self._name(token.id) for token in tokens],
            "token_logprobs": [finite(token.logprob) for token in tokens],
            "top_logprobs": [{self._name(other): finite(value) for other, value in token.top} for token in tokens],
            "text_offset": offsets,
        }

    def _name(self, token: int) -> str:
        """Names are keys here, so parts of characters must not all become U+FFFD."""
        return self._tokenizer.piece(token).decode(errors="backslashreplace")


class TextFormat(Format):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, tokenizer: Tokenizer, job: Job, echoes: list[str], logprobs: bool) -> None:
        self._echoes = {index: echoes[index // job.n] for index in range(len(echoes) * job.n)}
        self._logprobs = [Logprobs(tokenizer) for _ in job.requests] if logprobs else None

    def delta(self, index: int, piece: Piece) -> Json:
        text = self._echoes.pop(index, "") + piece.text
        logprobs = self._logprobs[index].next(piece.tokens) if self._logprobs else None
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": piece.finish}

    def whole(self, index: int, piece: Piece) -> Json:
        return self.delta(index, piece)


async def completions(request: web.Request) -> web.StreamResponse:
    service = service_of(request)
    body, planned = await read(request, CompletionBody, lambda body: _plan(service, body))
    return await respond(request, service, body, *planned)
