"""What is sent. A conversation is a generator: it yields a request, and is given what came of it."""

import random
import secrets
from collections.abc import Generator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from strata.loadtest.report import Trace

FRESH_TOKENS = 8  # at the start of a prompt; no seed repeats them, so no cache holds them
SIDE_PROMPT_TOKENS, SIDE_REPLY_TOKENS = 128, 16
# After a space, each is one token in the vocabularies of real models.
WORDS = (  # noqa: SIM905
    "the of and to in is that for it as with was on be by at this have from or one had not but what all were when we "
    "there can an your which their said if do will each about how up out them then she many some so these would other "
    "into has more her two like him see time could no make than first been its who now people my made over did down "
    "only way find use may water long little very after words called just where most know get through back much before"
).split()


class Workload(Struct, frozen=True):
    prompt_tokens: int = 64  # that each turn adds
    max_tokens: int = 128
    temperature: float = 1.0
    seed: int = 0
    form: Literal["ids", "messages"] = "ids"
    spread: float = 0.0  # lengths vary evenly by this share, either way
    # From here on, only for messages.
    system_tokens: int = 0  # shared by all conversations
    turns: int = 1
    side_share: float = 0.0  # of turns that an unrelated short request precedes
    cancel_share: float = 0.0  # of turns that the client leaves in the first half of the reply


WORKLOADS = {
    "tokens": Workload(),
    "chat": Workload(64, 128, form="messages", spread=0.5, turns=4),
    "long": Workload(8192, 64, form="messages"),
    "agent": Workload(
        256, 64, form="messages", spread=0.5, system_tokens=2048, turns=8, side_share=0.2, cancel_share=0.1
    ),
}


class Ask(Struct):
    route: str
    body: bytes
    session: str | None = None  # names the conversation, for routers
    reusable_tokens: int = 0  # the server has already read at least this much of the prompt
    cancel_after: int | None = None  # chunks


Conversation = Generator[Ask, Trace, None]


class Traffic:
    """The conversations of one run. The seed fixes the nth, whatever the order in which requests end."""

    def __init__(self, workload: Workload, model: str, vocab: int) -> None:
        self._workload, self._model, self._vocab = workload, model, vocab
        self._seeds = random.Random(workload.seed)
        self._system = _text(self._seeds, workload.system_tokens, fresh=True)
        self._system_is_read = False

    def conversation(self) -> Conversation:
        rng = random.Random(self._seeds.getrandbits(64))
        return self._ids(rng) if self._workload.form == "ids" else self._messages(rng)

    def _ids(self, rng: random.Random) -> Conversation:
        count, ids = self._length(rng, self._workload.prompt_tokens), range(self._vocab)
        prompt = _draw(rng, ids, count, fresh=True)
        yield Ask("completions", self._body(rng, self._length(rng, self._workload.max_tokens), prompt=prompt))

    def _messages(self, rng: random.Random) -> Conversation:
        workload, session, read = self._workload, secrets.token_hex(8), 0
        messages = [{"role": "system", "content": self._system}] if self._system else []
        for _ in range(workload.turns):
            if rng.random() < workload.side_share:
                side = [{"role": "user", "content": _text(rng, SIDE_PROMPT_TOKENS, fresh=True)}]
                yield Ask("chat/completions", self._body(rng, SIDE_REPLY_TOKENS, messages=side), session)
            text = _text(rng, self._length(rng, workload.prompt_tokens), fresh=not messages)
            messages.append({"role": "user", "content": text})
            limit = self._length(rng, workload.max_tokens)
            cancel_after = rng.randint(1, max(1, limit // 2)) if rng.random() < workload.cancel_share else None
            reusable = max(read, workload.system_tokens * self._system_is_read)
            body = self._body(rng, limit, messages=messages)
            trace = yield Ask("chat/completions", body, session, reusable, cancel_after)
            if trace.error is not None:
                return
            read, self._system_is_read = max(read, trace.prompt_tokens), True
            messages.append({"role": "assistant", "content": "".join(trace.text)})
            if trace.reasoning:
                messages[-1]["reasoning_content"] = "".join(trace.reasoning)

    def _length(self, rng: random.Random, mean: int) -> int:
        return max(1, round(mean * (1 + self._workload.spread * rng.uniform(-1, 1))))

    def _body(self, rng: random.Random, max_tokens: int, **prompt: Any) -> bytes:
        return msgspec.json.encode(
            {
                "model": self._model,
                **prompt,
                "max_tokens": max_tokens,
                "temperature": self._workload.temperature,
                "seed": rng.getrandbits(31),
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
        )


def _draw(rng: random.Random, items: range | list[str], count: int, fresh: bool) -> list[Any]:
    start = random.SystemRandom().choices(items, k=min(FRESH_TOKENS * fresh, count))
    return start + rng.choices(items, k=count - len(start))


def _text(rng: random.Random, words: int, fresh: bool) -> str:
    return " ".join(_draw(rng, WORDS, words, fresh))
