"""Drives /v1/completions in a closed loop, and notes when each chunk arrives."""

import asyncio
import random
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from strata.errors import StrataError
from strata.loadtest.report import Level, Trace, summarise

FALLBACK_VOCAB = 1000  # ids that every real model has
FRESH_TOKENS = 8  # at the start of a prompt; no seed repeats them, so no cache holds them
SILENCE_SECONDS = 600


class Server(Struct, frozen=True):
    url: str  # with or without /v1
    model: str | None = None  # None is the first that the server lists
    api_key: str | None = None
    vocab: int | None = None  # prompt ids stay below this; None asks the server


class Workload(Struct, frozen=True):
    prompt_tokens: int = 64
    max_tokens: int = 128
    temperature: float = 1.0
    seed: int = 0


class _Model(Struct):
    id: str
    meta: dict[str, Any] | None = None


class _Models(Struct):
    data: list[_Model]


class _Choice(Struct):
    text: str | None = None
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


async def measure(server: Server, workload: Workload, concurrency: int, requests: int, warm_up: bool = True) -> Level:
    """Sends `requests` requests from `concurrency` clients, each starting its next when its last has ended."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=SILENCE_SECONDS),
        headers={"Authorization": f"Bearer {server.api_key}"} if server.api_key else None,
    ) as session:
        base = server.url.rstrip("/").removesuffix("/v1") + "/v1"
        model, vocab = await _describe(session, base, server)

        async def run(workload: Workload, count: int) -> list[Trace]:
            bodies = iter(list(_bodies(model, vocab, workload, count)))  # built before the clock starts
            traces = []

            async def client() -> None:
                for body in bodies:
                    traces.append(await _send(session, f"{base}/completions", body))

            await asyncio.gather(*(client() for _ in range(concurrency)))
            return traces

        if warm_up:  # a lasting fault shows again in the measured requests
            await run(msgspec.structs.replace(workload, max_tokens=min(workload.max_tokens, 8)), concurrency)
        return summarise(concurrency, await run(workload, requests))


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


def _bodies(model: str, vocab: int, workload: Workload, count: int) -> Iterator[bytes]:
    seeded, fresh = random.Random(workload.seed), random.Random()
    for _ in range(count):
        prompt = fresh.choices(range(vocab), k=min(FRESH_TOKENS, workload.prompt_tokens))
        prompt += seeded.choices(range(vocab), k=workload.prompt_tokens - len(prompt))
        yield msgspec.json.encode(
            {
                "model": model,
                "prompt": prompt,
                "max_tokens": workload.max_tokens,
                "temperature": workload.temperature,
                "seed": seeded.getrandbits(31),
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
        )


async def _send(session: aiohttp.ClientSession, url: str, body: bytes) -> Trace:
    trace = Trace(sent=perf_counter())
    try:
        async with session.post(url, data=body, headers={"Content-Type": "application/json"}) as response:
            await _check_status(response)
            await _read_stream(response, trace)
    except (StrataError, aiohttp.ClientError, msgspec.DecodeError) as error:
        trace.error = _one_line(error)
    trace.ended = perf_counter()
    return trace


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise StrataError(f"HTTP {response.status}: {await response.text(errors='replace')}")


async def _read_stream(response: aiohttp.ClientResponse, trace: Trace) -> None:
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
            # Empty text can be a token (half a character), but beside a finish reason it only closes the stream.
            if chunk.choices and (chunk.choices[0].text or not chunk.choices[0].finish_reason):
                trace.chunks.append(now)
    if not done:
        raise StrataError("the stream ended without [DONE]")
    if usage is None or not usage.completion_tokens:
        raise StrataError("the stream's usage is missing, or counts no tokens")
    trace.chunks = trace.chunks or [now]  # no token had any text
    trace.prompt_tokens, trace.output_tokens = usage.prompt_tokens, usage.completion_tokens
    trace.cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens or 0


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
