"""Continuous batching: decides what each Step holds, and applies its Result."""

import logging
import time
from collections import deque
from dataclasses import dataclass
from itertools import islice

from strata.cache.prefix import Hit, PrefixCache
from strata.cache.tree import common_length
from strata.messages import Admission, Ready, Result, Span, Step, Token
from strata.scheduler.budget import Budget
from strata.scheduler.request import Generation
from strata.scheduler.sequence import END_MARGIN, NEARBY, Sequence

log = logging.getLogger(__name__)

WORTH_WAITING = 128  # tokens in common with a prompt that is being read


@dataclass(slots=True)
class Launched:
    sequence: Sequence
    span: Span
    prefill: bool
    checkpoint: int | None


class Scheduler:
    def __init__(self, ready: Ready) -> None:
        self.cache, self.budget = PrefixCache(ready), Budget(ready.max_rows, ready.least_rows)
        self.free_slots = list(reversed(range(ready.slots)))
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.in_flight: deque[list[Launched]] = deque()
        self.admissions: list[Admission] = []
        self.blocked: Sequence | None = None  # did not fit, and cannot until another leaves

    def add(self, generation: Generation) -> None:
        self.waiting.append(Sequence(generation))

    def schedule(self) -> Step | None:
        self._retire()
        self._admit()
        ready = [sequence for sequence in self.running if sequence.backlog and not sequence.leaving]
        launched = [self._launch(sequence, 1) for sequence in ready if sequence.decoding and self._grow(sequence)]
        room = self.budget.prefill_rows(len(launched))
        # Shortest first: a question need not wait behind a document.
        for sequence in sorted((each for each in ready if not each.decoding), key=lambda each: each.backlog):
            if room and not sequence.leaving:
                launched.append(self._launch(sequence, room))
                room -= launched[-1].span.count
        if not launched:
            return self.schedule() if any(each.leaving and not each.spans_in_flight for each in self.running) else None
        step = Step(self.admissions, self.cache.copies, [each.span for each in launched])
        self.admissions, self.cache.copies = [], []
        for each in launched:  # these copies go out with the next step, so they follow this one's spans
            if each.sequence.cuts and each.sequence.cuts[-1] == each.sequence.scheduled:
                each.sequence.saved_at = each.sequence.cuts.pop()
                each.checkpoint = self.cache.save_state(each.span.slot)
        self.in_flight.append(launched)
        return step

    def complete(self, result: Result) -> None:
        launched, tokens, now = self.in_flight.popleft(), iter(result.tokens), time.monotonic()
        self.budget.observe(sum(each.span.count for each in launched if each.prefill), result.seconds)
        for each in launched:
            sequence, token = each.sequence, next(tokens) if each.span.sample else None
            sequence.spans_in_flight -= 1
            if each.span.sample and token is None:
                continue
            sequence.computed += each.span.count
            if each.prefill:
                sequence.generation.processed = min(sequence.computed, len(sequence.request.prompt))
                self.cache.publish(sequence.tokens, sequence.computed, sequence.pages, each.checkpoint)
            if token is not None:
                self._accept(sequence, token, now)
            if sequence.computed == sequence.limit:
                sequence.generation.end("length")

    def _accept(self, sequence: Sequence, token: Token, now: float) -> None:
        sequence.tokens.append(token.id)  # even after the end: the step in flight computes it
        generation = sequence.generation
        if generation.finish is None:
            if len(sequence.tokens) == len(sequence.request.prompt) + 1:
                generation.first_token_at = now
            generation.last_token_at = now
            generation.push(token)
            if token.id in sequence.request.stop_tokens:
                generation.end("stop")

    def _launch(self, sequence: Sequence, room: int) -> Launched:
        start, prefill = sequence.scheduled, not sequence.decoding
        end = min(start + min(room, sequence.backlog), sequence.cuts[-1] if sequence.cuts else sequence.limit)
        sample = end >= len(sequence.tokens) and sequence.request.max_tokens > 0
        span = Span(
            sequence.slot, start, end - start, sequence.tokens[start:end], sample, sequence.pages[sequence.pages_sent :]
        )
        sequence.scheduled, sequence.pages_sent = end, len(sequence.pages)
        sequence.spans_in_flight += 1
        return Launched(sequence, span, prefill, None)

    def _grow(self, sequence: Sequence) -> bool:
        """Finds room for one more token. If there is none, the youngest sequence makes way."""
        if sequence.preempted:
            return False
        if len(sequence.pages) < self.cache.pages_for(sequence.scheduled + 1):
            if not self.cache.available:
                if not any(each.leaving for each in self.running):
                    self.running[-1].preempted = True
                return False
            sequence.pages.append(self.cache.take())
        return True

    def _retire(self) -> None:
        """Nothing is freed while a step that uses it is in flight."""
        for sequence in [each for each in self.running if each.leaving and not each.spans_in_flight]:
            unsaved = self.cache.recurrent and sequence.computed > sequence.saved_at + NEARBY
            saved = self.cache.save_state(sequence.slot) if unsaved else None
            self.cache.publish(sequence.tokens, sequence.computed, sequence.pages, saved)
            self.cache.release(sequence.pages)
            self.running.remove(sequence)
            self.free_slots.append(sequence.slot)
            self.admissions = [each for each in self.admissions if each.slot != sequence.slot]
            self.blocked = None
            if sequence.generation.finish is None:
                self.waiting.appendleft(sequence)

    def _admit(self) -> None:
        """In order of arrival, except that those waiting for a prefix hold nobody up."""
        for sequence in list(islice(self.waiting, 2 * (len(self.free_slots) + len(self.running)))):
            if sequence.generation.finish is not None:
                self.waiting.remove(sequence)
            elif not self.free_slots or sequence is self.blocked:
                return
            elif not self._following(sequence):
                reuse = sequence.request.reuse or sequence.preempted
                hit = self.cache.lookup(sequence.tokens, len(sequence.tokens) - 1 if reuse else 0)
                if not (reuse and self._follow(sequence, hit)) and not self._start(sequence, hit):
                    self.blocked = sequence
                    return
        if self.waiting and not self.running:  # all that were looked at had been cancelled
            self._admit()

    def _following(self, sequence: Sequence) -> bool:
        if sequence.leader is not None:
            leader, shared = sequence.leader
            if leader.computed < shared and leader in self.running:
                return True
        sequence.leader = None
        return False

    def _follow(self, sequence: Sequence, hit: Hit) -> bool:
        """Prompts that arrive together compute their common prefix once."""
        for leader in self.running:
            if leader.computed >= len(leader.request.prompt) or leader.leaving:
                continue
            shared = min(common_length(leader.request.prompt, sequence.tokens), len(sequence.tokens) - 1)
            if self.cache.recurrent:
                shared = min(shared, len(leader.request.prompt) - END_MARGIN)
                if leader.scheduled < shared >= hit.length + WORTH_WAITING:
                    leader.cuts = sorted({*leader.cuts, shared}, reverse=True)
                shared = max((cut for cut in (*leader.cuts, leader.saved_at) if cut <= shared), default=0)
            if leader.computed < shared >= hit.length + WORTH_WAITING:
                sequence.leader = leader, shared
                return True
        return False

    def _start(self, sequence: Sequence, hit: Hit) -> bool:
        # A page to spare for each running sequence, or admitting would soon mean preempting.
        pages = self.cache.acquire(hit, len(sequence.tokens), self.free_slots[-1], headroom=len(self.running))
        if pages is None:
            return False
        request, generation = sequence.request, sequence.generation
        if not sequence.preempted:
            generation.cached, generation.admitted_at = hit.length, time.monotonic()
            if hit.matched > hit.length + 2 * NEARBY:
                log.info(
                    "a prompt diverges at token %d, and resumes from the checkpoint at %d", hit.matched, hit.length
                )
        sequence.slot, sequence.pages, sequence.pages_sent = self.free_slots.pop(), pages, 0
        sequence.scheduled = sequence.computed = sequence.saved_at = hit.length
        sequence.preempted = False
        if self.cache.recurrent:
            sequence.plan_cuts(hit.matched)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        prompt, reply = (
            (request.prompt, sequence.tokens[len(request.prompt) :]) if request.sampling.penalised else ([], [])
        )
        self.admissions.append(Admission(sequence.slot, request.sampling, sorted(request.stop_tokens), prompt, reply))
        return True
