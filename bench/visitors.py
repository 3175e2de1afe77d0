"""The clients of a soak: what they ask, and what they must get."""

import asyncio
import json
import random
import statistics
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import aiohttp

Json = dict[str, Any]
Visit = Callable[[random.Random, list[int]], Awaitable[None]]

STEMS = 6  # Many requests begin with one of so many prompts.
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
        self.session = session
        self.prompt = prompt
        self.reply = reply
        self.patience = patience
        self.outcomes: Counter[str] = Counter()
        self.problems: Counter[str] = Counter()
        self.faults = 0
        self.drift = 0.0
        self.stopping = False
        self.has_saved = False

    async def prepare(self) -> None:
        async with self.session.get("/v1/models") as response:
            (model,) = (await response.json())["data"]
        self.vocab = range(model["meta"]["n_vocab"])
        self.context = model["meta"]["n_ctx"]
        self.prompt = min(self.prompt, self.context - self.reply)
        rng = random.Random(-1)
        self.stems = [rng.choices(self.vocab, k=self.prompt * (1 + each) // (2 * STEMS)) for each in range(STEMS)]
        self.probes = [(stem, await self.likeliest(stem, cache_prompt=False)) for stem in self.stems]
        self.weights: dict[Visit, float] = {self.turn: 6, self.choices: 3, self.probe: 1, self.cancel: 3, self.bad: 2}
        self.weights |= {self.score: 1, self.document: 0.5, self.crowd: 1, self.bulk: 0.2, self.dawdle: 0.2}
        if model["capabilities"]["tools"]:  # It has a chat template.
            self.weights |= {self.chat: 3, self.reason: 1}
        async with self.session.post("/slots/0?action=erase") as response:
            if response.status != 501:
                self.weights[self.slot] = 0.5
        self.first_scores = await self.prompt_logprobs(self.stems[0])

    async def visit(self, seed: int) -> None:
        rng = random.Random(seed)
        history = list[int]()
        while not self.stopping:
            (ask,) = rng.choices(list(self.weights), list(self.weights.values()))
            faults = self.faults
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
        now = await self.likeliest(prompt)
        best = max(first, key=first.__getitem__)
        self.drift = max(self.drift, abs(first[best] - now.get(best, -100)))

    async def turn(self, rng: random.Random, history: list[int]) -> None:
        """Take a turn in a conversation that grows until it is full."""
        history += self.noise(rng, self.prompt // 8)
        if len(history) > self.prompt or rng.random() < 0.1:
            history[:] = self.fresh_prompt(rng)
        count = rng.randint(1, self.reply)
        answer = await self.post("/completion", prompt=history, n_predict=count, ignore_eos=True, return_tokens=True)
        expect((len(answer["tokens"]), answer["tokens_evaluated"]) == (count, len(history)), "wrong token counts")
        history += answer["tokens"]

    async def choices(self, rng: random.Random, _: list[int]) -> None:
        n = rng.choice([1, 1, 3])
        count = rng.randint(0, self.reply)
        extra = rng.choice([{}, {"logprobs": 2}, {"temperature": 0}, {"repeat_penalty": 1.2, "top_p": 0.9}])
        body = {"prompt": self.fresh_prompt(rng), "n": n, "max_tokens": count, "ignore_eos": True, **extra}
        *_, last, _ = await self.stream("/v1/completions", **body, stream_options={"include_usage": True})
        expect(last["usage"]["completion_tokens"] == n * count, "wrong token counts")

    async def chat(self, rng: random.Random, _: list[int]) -> None:
        messages = [{"role": "user", "content": " ".join(rng.choices(WORDS, k=rng.randint(1, self.prompt // 16)))}]
        body = {"model": "any", "messages": messages}
        count = rng.randint(1, self.reply)
        route, body = rng.choice(
            [
                ("/v1/chat/completions", body | {"max_tokens": count, "stop": "e"}),
                ("/v1/chat/completions", body | {"max_tokens": count, "response_format": SCHEMA}),
                ("/v1/messages", body | {"max_tokens": count}),
                ("/v1/responses", {"input": messages, "max_output_tokens": count}),
            ]
        )
        await self.stream(route, **body)

    async def prompt_logprobs(self, prompt: list[int]) -> list[float]:
        answer = await self.post("/v1/completions", prompt=prompt, max_tokens=0, echo=True, logprobs=1)
        first, *others = answer["choices"][0]["logprobs"]["token_logprobs"]
        expect(first is None and len(others) == len(prompt) - 1, "wrong log-probabilities of a prompt")
        return others

    async def score(self, rng: random.Random, _: list[int]) -> None:
        """Score a prompt again. The median counts, since rounding may swap two experts for a single token."""
        scores = await self.prompt_logprobs(self.stems[0])
        moves = [abs(first - now) for first, now in zip(self.first_scores, scores, strict=True)]
        self.drift = max(self.drift, statistics.median(moves or [0]))

    async def document(self, rng: random.Random, _: list[int]) -> None:
        """Send the longest prompt there is, which all others overtake."""
        await self.post("/completion", prompt=rng.choices(self.vocab, k=self.prompt), n_predict=1)

    async def reason(self, rng: random.Random, _: list[int]) -> None:
        """If the model reasons, its turn changes phase at the budget."""
        count = rng.randint(1, self.reply)
        body = {"messages": [{"role": "user", "content": rng.choice(WORDS)}], "max_tokens": count}
        body |= {"thinking_budget_tokens": rng.randint(1, count), "cache_prompt": rng.random() < 0.5}
        body |= rng.choice([{"ignore_eos": True}, {"response_format": SCHEMA}])
        written = (await self.post("/v1/chat/completions", **body))["usage"]["completion_tokens"]
        expect(written == count if "ignore_eos" in body else 0 < written <= count, "wrong token counts")

    async def crowd(self, rng: random.Random, _: list[int]) -> None:
        """Ask for many choices, and give them up as soon as they are in the queue."""
        body = {"prompt": self.fresh_prompt(rng), "n": 32, "stream": True}
        async with self.session.post("/v1/completions", json=body) as response:
            expect(response.status in (200, 429), f"status {response.status}")
            response.close()

    async def bulk(self, rng: random.Random, _: list[int]) -> None:
        """Send a large request or ask for a large reply, which must not hold up the event loop."""
        if rng.random() < 0.5:
            tokens = (await self.post("/tokenize", content="1," * 40_000))["tokens"]
            text = (await self.post("/detokenize", tokens=tokens))["content"]
            expect(text.strip() == "1," * 40_000, "a long text did not survive its tokens")
        else:
            body = {"prompt": self.noise(rng, 8), "n": 4, "max_tokens": self.reply, "ignore_eos": True, "logprobs": 20}
            choices = (await self.post("/v1/completions", **body))["choices"]
            expect(all(len(each["logprobs"]["tokens"]) <= self.reply for each in choices), "wrong token counts")

    async def dawdle(self, rng: random.Random, _: list[int]) -> None:
        """A slow reader still gets the whole stream."""
        body = {"prompt": self.noise(rng, 8), "max_tokens": self.reply, "logprobs": 20, "stream": True}
        received = b""
        async with self.session.post("/v1/completions", json=body, read_bufsize=1024) as response:
            while data := await response.content.read(1024):
                received += data
                await asyncio.sleep(0.05)
        expect(received.endswith(b"data: [DONE]\n\n"), f"a slow stream ended with {received[-150:]!r}")

    async def slot(self, rng: random.Random, _: list[int]) -> None:
        """A slot's sequence may have left the cache, and the runner may be starting. A saved file always opens."""
        action = rng.choice(["save", "erase", *["restore"] * self.has_saved])
        async with self.session.post(f"/slots/0?action={action}", json={"filename": "soak.slot"}) as response:
            expect(response.status in (200, 409, 503), f"{action}: {response.status} {await response.text()}")
            self.has_saved |= (action, response.status) == ("save", 200)

    async def cancel(self, rng: random.Random, _: list[int]) -> None:
        """Leave in the queue, in the prompt or in the reply."""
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
                ("/v1/completions", json.dumps({"prompt": ["1," * self.context] * 16}), 400),
                ("/v1/chat/completions", '{"messages": ' + "[" * 5000, 400),
                ("/v1/messages", '{"messages": "none"}', 400),
                ("/v1/nothing", "{}", 404),
            ]
        )
        async with self.session.post(route, data=body) as response:
            expect(response.status == status, f"{response.status} for {body:.40}")
            expect((await response.json())["error"]["message"], "an error without a message")
