"""A request in flight: the text of its choices as it comes, and what it cost."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec import Struct

from strata.chat.reply import Piece, Reply, StopString
from strata.chat.tokenizer import Tokenizer
from strata.errors import StrataError
from strata.scheduler.request import Generation, Request

Sink = Callable[[int, Piece], Awaitable[None]]  # takes the index of a choice, and its next piece


@dataclass(frozen=True)
class Job:
    """Checked work: `n` consecutive requests for each prompt."""

    requests: list[Request]
    n: int
    stops: list[StopString]


class Timings(Struct):
    """llama-server's names. A prompt counts once, however many choices share it."""

    cache_n: int
    prompt_n: int  # computed, so without those cached
    prompt_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_second: float
    draft_n: int = 0
    draft_n_accepted: int = 0


class Answer:
    def __init__(self, job: Job, generations: list[Generation], tokenizer: Tokenizer) -> None:
        self.job = job
        self.generations = generations
        self.replies = [Reply(tokenizer, request.stop_tokens, job.stops) for request in job.requests]
        self.finishes: list[str] = []  # in the order that choices ended

    @property
    def done(self) -> bool:
        return len(self.finishes) == len(self.generations)

    async def stream(self, sink: Sink) -> None:
        """Calls `sink` whenever a choice has new tokens, and with its finish. Raises the engine's StrataError."""
        if len(self.generations) == 1:
            return await self._follow(0, sink)
        tasks = [asyncio.create_task(self._follow(index, sink)) for index in range(len(self.generations))]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def collect(self) -> list[Piece]:
        """Each choice in one piece: the stream, joined."""
        choices: list[list[Piece]] = [[] for _ in self.generations]

        async def keep(index: int, piece: Piece) -> None:
            choices[index].append(piece)

        await self.stream(keep)
        return [
            Piece("".join(p.text for p in pieces), [token for p in pieces for token in p.tokens], pieces[-1].finish)
            for pieces in choices
        ]

    async def _follow(self, index: int, sink: Sink) -> None:
        generation, reply = self.generations[index], self.replies[index]
        async for tokens in generation:
            piece = reply.push(tokens)
            if piece.finish:
                generation.cancel()
                break
            await sink(index, piece)
        else:
            piece = reply.end("length" if generation.finish == "length" else "stop")
        self.finishes.append(str(piece.finish))
        await sink(index, piece)

    def cancel(self, error: StrataError | None = None) -> None:
        for generation in self.generations:
            generation.end("cancelled", error)

    def timings(self) -> Timings:
        firsts = self.generations[:: self.job.n]
        cached = sum(generation.cached for generation in firsts)
        computed = sum(len(generation.request.prompt) for generation in firsts) - cached
        prefill = _span([(generation.admitted_at, generation.first_token_at) for generation in firsts])
        started = [generation for generation, reply in zip(self.generations, self.replies, strict=True) if reply.count]
        decode = _span([(generation.first_token_at, generation.last_token_at) for generation in started])
        predicted = sum(reply.count for reply in self.replies)
        decoded = predicted - len(started)  # a first token comes out of the prefill
        return Timings(
            cache_n=cached,
            prompt_n=computed,
            prompt_ms=1000 * prefill,
            prompt_per_second=computed / prefill if prefill else 0.0,
            predicted_n=predicted,
            predicted_ms=1000 * decode,
            predicted_per_second=decoded / decode if decode else 0.0,
            draft_n=sum(generation.drafted for generation in self.generations),
            draft_n_accepted=sum(generation.drafts_accepted for generation in self.generations),
        )


def _span(intervals: list[tuple[float, float]]) -> float:
    """Seconds from the first start to the last end, or 0 while nothing has ended."""
    if not intervals:
        return 0.0
    starts, ends = zip(*intervals, strict=True)
    return max(0.0, max(ends) - min(starts))
