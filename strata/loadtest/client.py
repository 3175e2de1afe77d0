"""Sends one streamed request, and notes when each chunk arrives."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from strata.errors import StrataError
from strata.loadtest.report import Trace
from strata.loadtest.workloads import Ask, Traffic, Workload

FALLBACK_VOCAB = 1000  # ids that every real model has
SILENCE_SECONDS = 600


class Server(Struct, frozen=True):
    url: str  # with or without /v1
    model: str | None = None  # None is the first that the server lists
    api_key: str | None = None
    vocab: int | None = None  # prompt ids stay below this; None asks the server


class _Model(Struct):
    id: str
    meta: dict[str, Any] | None = None


class _Models(Struct):
    data: list[_Model]


class _Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None


class _Chunk(Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


@dataclass
class Client:
    session: aiohttp.ClientSession
    base: str
    model: str
    vocab: int

    def traffic(self, workload: Workload) -> Traffic:
        return Traffic(workload, self.model, self.vocab)

    async def send(self, ask: Ask, trace: Trace) -> None:
        """Fills `trace` as the reply comes."""
        trace.reusable_tokens = ask.reusable_tokens
        headers = {"Content-Type": "application/json"} | ({"X-Session-ID": ask.session} if ask.session else {})
        try:
            async with self.session.post(f"{self.base}/{ask.route}", data=ask.body, headers=headers) as response:
                await _check_status(response)
                await _read_stream(response, trace, ask.cancel_after)
        except (StrataError, aiohttp.ClientError, msgspec.DecodeError, UnicodeDecodeError) as error:
            trace.error = _one_line(error)
        trace.ended = perf_counter()


@asynccontextmanager
async def connect(server: Server) -> AsyncIterator[Client]:
    async with aiohttp.ClientSession(
        # llama-server closes a connection after a stream without saying so, which fails the next request on it.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=SILENCE_SECONDS),
        headers={"Authorization": f"Bearer {server.api_key}"} if server.api_key else None,
    ) as session:
        base = server.url.rstrip("/").removesuffix("/v1") + "/v1"
        yield Client(session, base, *await _describe(session, base, server))


async def _describe(session: aiohttp.ClientSession, base: str, server: Server) -> tuple[str, int]:
    if server.model and server.vocab:
        return server.model, server.vocab
    try:
        async with session.get(f"{base}/models") as response:
            await _check_status(response)
            models = msgspec.json.decode(await response.read(), type=_Models).data
        if not models:
            raise StrataError("the list is empty")
    except (StrataError, aiohttp.ClientError, msgspec.DecodeError) as error:
        raise StrataError(f"cannot list the models at {base}: {_one_line(error)}") from error
    listed = next((model for model in models if model.id == server.model), models[0])
    return server.model or listed.id, server.vocab or (listed.meta or {}).get("n_vocab") or FALLBACK_VOCAB


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise StrataError(f"HTTP {response.status}: {await response.text(errors='replace')}")


async def _read_stream(response: aiohttp.ClientResponse, trace: Trace, cancel_after: int | None) -> None:
    rest, done, usage = b"", False, None
    async for data in response.content.iter_any():
        now = perf_counter()
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            if line[5:].strip() == b"[DONE]":
                done = True
                continue
            chunk = _decode_chunk(line[5:])
            if chunk.error:
                raise StrataError(f"in mid-stream: {chunk.error}")
            usage = chunk.usage or usage
            if chunk.choices and _take(chunk.choices[0], trace):
                trace.chunks.append(now)
                if len(trace.chunks) == cancel_after:
                    trace.cancelled, trace.output_tokens = True, len(trace.chunks)
                    return response.close()
    if not done:
        raise StrataError("the stream ended without [DONE]")
    if usage is None or not usage.completion_tokens:
        raise StrataError("the stream's usage is missing, or counts no tokens")
    trace.chunks = trace.chunks or [now]  # no token had any text
    trace.prompt_tokens, trace.output_tokens = usage.prompt_tokens, usage.completion_tokens
    trace.cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens


def _take(choice: _Choice, trace: Trace) -> bool:
    """Keeps a chat's text for its next turn. Returns whether the chunk holds tokens."""
    if choice.delta is None:
        # Empty text can be a token (half a character), but beside a finish reason it only closes the stream.
        return bool(choice.text or not choice.finish_reason)
    # In a chat, a chunk without text may be the role or a keep-alive, which come before any token.
    if text := choice.delta.content:
        trace.text.append(text)
    if reasoning := choice.delta.reasoning_content or choice.delta.reasoning:
        trace.reasoning.append(reasoning)
    return bool(text or reasoning)


def _one_line(error: Exception) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in str(error)[:300]).split()) or type(error).__name__
