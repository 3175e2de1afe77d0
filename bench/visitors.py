"""The clients of a soak: what they ask, and what they must get."""

import asyncio
import json
import random
from collections import Counter
from contextlib import suppress
from typing import Any

import aiohttp

Json = dict[str, Any]

STEMS = 6  # prompts that many requests begin with
WORDS = "the user asks and another server streams its story to all readers of weather".split()  # noqa: SIM905
LAST_EVENTS = {"/v1/messages": ["message_stop"], "/v1/responses": ["response.completed", "response.incomplete"]}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "digits", "schema": {"type": "integer"}}}
LOST_TWICE = "failed twice"


class Wrong(Exception):
    pass


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise Wrong(problem)


class Visitors:
    def __init__(self, session: aiohttp.ClientSession, prompt: int, reply: int, patience: float) -> None:
        self.session, self.prompt, self.reply, self.patience = session, prompt, reply, patience
        self.outcomes: Counter[str] = Counter()
        self.problems: Counter[str] = Counter()
        self.faults, self.drift, self.stopping = 0, 0.0, False

    async def prepare(self) -> None:
        async with self.session.get("/v1/models") as response:
            (model,) = (await response.json())["data"]
        self.vocab, self.context = range(model["meta"]["n_vocab"]), model["meta"]["n_ctx"]
        self.prompt, rng = min(self.prompt, self.context - self.reply), random.Random(-1)
        self.stems = [rng.choices(self.vocab, k=self.prompt * (1 + each) // (2 * STEMS)) for each in range(STEMS)]
        self.probes = [(stem, await self.likeliest(stem, cache_prompt=False)) for stem in self.stems]
        self.weights = {self.turn: 6, self.choices: 3, self.probe: 1, self.cancel: 3, self.bad: 2}
        if model["capabilities"]["tools"]:  # it has a chat template
            self.weights[self.chat] = 3

    async def visit(self, seed: int) -> None:
        rng, history = random.Random(seed), list[int]()
        while not self.stopping:
            (ask,), faults = rng.choices(list(self.weights), list(self.weights.values())), self.faults
            try:
                async with asyncio.timeout(self.patience):
                    await ask(rng, history)
                self.outcomes[ask.__name__] += 1
            except (Wrong, aiohttp.ClientError, TimeoutError, LookupError, ValueError) as error:
                if LOST_TWICE in str(error) and self.faults > faults and self.faults >= 2:
                    self.outcomes["told of two lost runners"] += 1
                else:
                    self.problems[f"{ask.__name__}: {error!r:.200}"] += 1
                    await asyncio.sleep(0.1)

    async def post(self, route: str, **body: object) -> Json:
        async with self.session.post(route, json=body) as response:
            expect(response.status == 200, f"{response.status} {await response.text()}")
            return await response.json()

    async def stream(self, route: str, leave_after: int | None = None, **body: object) -> list[Json]:
        events: list[Json] = []
        async with self.session.post(route, json=body | {"stream": True}) as response:
            expect(response.status == 200, f"status {response.status}")
            rest = b""
            async for data in response.content.iter_any():
                *lines, rest = (rest + data).split(b"\n")
                for line in (line[6:] for line in lines if line.startswith(b"data: ")):
                    events.append({"type": "[DONE]"} if line == b"[DONE]" else json.loads(line))
                    failure = events[-1].get("response", events[-1]).get("error")
                    expect(not failure, f"in the stream: {failure}")
                if leave_after is not None and len(events) >= leave_after:
                    response.close()
                    return events
        expect(events[-1].get("type") in LAST_EVENTS.get(route, ["[DONE]"]), f"{route} was cut short")
        return events

    def fresh_prompt(self, rng: random.Random) -> list[int]:
        stem = rng.choice([[], *self.stems])
        return stem[: rng.choice([None, rng.randint(0, len(stem))])] + self.noise(rng, self.prompt // 4)

    def noise(self, rng: random.Random, most: int) -> list[int]:
        return rng.choices(self.vocab, k=1 + int(most * rng.random() ** 2))

    async def likeliest(self, prompt: list[int], **more: object) -> dict[int, float]:
        answer = await self.post("/completion", prompt=prompt, n_predict=1, n_probs=20, ignore_eos=True, **more)
        return {each["id"]: each["logprob"] for each in answer["completion_probabilities"][0]["top_logprobs"]}

    async def probe(self, rng: random.Random, _: list[int]) -> None:
        """State or pages from another sequence would change what an idle server first answered."""
        prompt, first = rng.choice(self.probes)
        now, best = await self.likeliest(prompt), max(first, key=first.__getitem__)
        self.drift = max(self.drift, abs(first[best] - now.get(best, -100)))

    async def turn(self, rng: random.Random, history: list[int]) -> None:
        """Of a conversation that grows until it is full."""
        history += self.noise(rng, self.prompt // 8)
        if len(history) > self.prompt or rng.random() < 0.1:
            history[:] = self.fresh_prompt(rng)
        count = rng.randint(1, self.reply)
        answer = await self.post("/completion", prompt=history, n_predict=count, ignore_eos=True, return_tokens=True)
        expect((len(answer["tokens"]), answer["tokens_evaluated"]) == (count, len(history)), "wrong token counts")
        history += answer["tokens"]

    async def choices(self, rng: random.Random, _: list[int]) -> None:
        n, count = rng.choice([1, 1, 3]), rng.randint(0, self.reply)
        extra = rng.choice([{}, {"logprobs": 2}, {"temperature": 0}, {"repeat_penalty": 1.2, "top_p": 0.9}])
        body = {"prompt": self.fresh_prompt(rng), "n": n, "max_tokens": count, "ignore_eos": True, **extra}
        *_, last, _ = await self.stream("/v1/completions", **body, stream_options={"include_usage": True})
        expect(last["usage"]["completion_tokens"] == n * count, "wrong token counts")

    async def chat(self, rng: random.Random, _: list[int]) -> None:
        messages = [{"role": "user", "content": " ".join(rng.choices(WORDS, k=rng.randint(1, self.prompt // 16)))}]
        body, count = {"model": "any", "messages": messages}, rng.randint(1, self.reply)
        route, body = rng.choice(
            [
                ("/v1/chat/completions", body | {"max_tokens": count, "stop": "e"}),
                ("/v1/chat/completions", body | {"max_tokens": count, "response_format": SCHEMA}),
                ("/v1/messages", body | {"max_tokens": count}),
                ("/v1/responses", {"input": messages, "max_output_tokens": count}),
            ]
        )
        await self.stream(route, **body)

    async def cancel(self, rng: random.Random, _: list[int]) -> None:
        """In the queue, in the prompt or in the reply."""
        body = {"prompt": self.fresh_prompt(rng), "max_tokens": self.reply, "ignore_eos": True, "n": rng.choice([1, 2])}
        with suppress(TimeoutError):
            async with asyncio.timeout(rng.choice([None, 2 * rng.random() ** 3])):
                await self.stream("/v1/completions", rng.randint(1, 8), **body)

    async def bad(self, rng: random.Random, _: list[int]) -> None:
        route, body, status = rng.choice(
            [
                ("/v1/completions", '{"prompt": [1, 2', 400),
                ("/v1/completions", '{"prompt": [1], "temperature": -1}', 400),
                ("/v1/completions", f'{{"prompt": [{len(self.vocab)}]}}', 400),
                ("/v1/completions", f'{{"prompt": [1{",1" * self.context}]}}', 400),
                ("/v1/chat/completions", '{"messages": ' + "[" * 5000, 400),
                ("/v1/messages", '{"messages": "none"}', 400),
                ("/v1/nothing", "{}", 404),
            ]
        )
        async with self.session.post(route, data=body) as response:
            expect(response.status == status, f"{response.status} for {body:.40}")
            expect((await response.json())["error"]["message"], "an error without a message")
