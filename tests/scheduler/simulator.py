"""A runner made of lists. It keeps tokens where the real one keeps tensors, and checks all that it reads."""

import zlib
from collections import Counter, deque

from strata.messages import Move, Ready, Result, Token
from strata.scheduler.request import Generation
from strata.scheduler.scheduler import Scheduler

VOCAB = 7


def next_token(history, seed):
    return zlib.crc32(bytes([seed, *history])) % VOCAB


def expected_reply(request):
    reply = []
    while len(reply) < request.max_tokens and not (reply and reply[-1] in request.stop_tokens):
        reply.append(next_token(request.prompt + reply, request.sampling.seed))
    return reply


class Device:
    def __init__(self, ready):
        self.ready = ready
        # A cell holds a hash of all the tokens up to its own, as real keys and values depend on them all.
        self.pages = [[None] * ready.page_tokens for _ in range(ready.pages)]
        self.spare = [None] * ready.spare_pages
        self.states, self.checkpoints = [None] * ready.slots, [None] * ready.checkpoints
        self.slots = {}

    def run(self, step):
        for admission in step.admissions:
            self.slots[admission.slot] = {"admission": admission, "pages": [], "last": None}
        routes = {
            Move.COPY_PAGE: (self.pages, self.pages),
            Move.SPILL_PAGE: (self.pages, self.spare),
            Move.FETCH_PAGE: (self.spare, self.pages),
            Move.SAVE_STATE: (self.states, self.checkpoints),
            Move.RESTORE_STATE: (self.checkpoints, self.states),
            Move.CLEAR_STATE: ([[]], self.states),
        }
        for copy in step.copies:
            source, target = routes[copy.move]
            target[copy.target] = list(source[copy.source])
        assert 0 < sum(span.count for span in step.spans) <= self.ready.max_rows
        assert len({span.slot for span in step.spans}) == len(step.spans)
        tokens = [(span, self.span(span)) for span in step.spans]
        return Result([token for span, token in tokens if span.sample], 1e-3)

    def span(self, span):
        slot, size = self.slots[span.slot], self.ready.page_tokens
        slot["pages"] += span.new_pages
        if not span.tokens and slot["last"] in slot["admission"].stop_tokens:
            return None
        history, digest = [], 0
        for position in range(span.start + span.count):
            page = self.pages[slot["pages"][position // size]]
            new = position >= span.start
            token = (span.tokens or [slot["last"]])[position - span.start] if new else page[position % size][0]
            history.append(token)
            digest = hash((digest, token))
            if new:
                page[position % size] = token, digest
            assert page[position % size] == (token, digest), "a page from another prefix"
        if self.ready.recurrent:
            assert self.states[span.slot] == history[: span.start], "state from another prefix"
            self.states[span.slot] = history
        if span.sample:
            slot["last"] = next_token(history, slot["admission"].sampling.seed)
            return Token(slot["last"])


class Simulation:
    def __init__(self, pages=64, page_tokens=4, slots=3, max_rows=40, **more):
        self.ready = Ready("lists", VOCAB, 10**6, pages * page_tokens, slots, page_tokens, pages, max_rows, **more)
        self.scheduler, self.device = Scheduler(self.ready), Device(self.ready)
        self.sent, self.steps = deque(), []

    def submit(self, request):
        generation = Generation(request)
        self.scheduler.add(generation)
        return generation

    def tick(self):
        """Sends up to two steps, and completes the older. False when idle."""
        while len(self.sent) < 2 and (step := self.scheduler.schedule()):
            self.sent.append(step)
            self.steps.append(step)
            self.check()
        busy = bool(self.sent)
        if busy:
            self.scheduler.complete(self.device.run(self.sent.popleft()))
        self.check()
        return busy

    def run(self, *requests):
        generations = [self.submit(request) for request in requests]
        while self.tick():
            pass
        return generations

    def rows(self):
        return sum(span.count for step in self.steps for span in step.spans)

    def check(self):
        """Every page, checkpoint and slot is free or has exactly the owners that its count says."""
        scheduler, cache = self.scheduler, self.scheduler.cache
        nodes, flying = list(cache.root.subtree()), [each for step in scheduler.in_flight for each in step]
        held = Counter(page for sequence in scheduler.running for page in sequence.pages)
        saved = [each.number for node in nodes for each in node.checkpoints.values()]
        assert held == cache.held and sorted(saved) == sorted(cache.checkpoints)
        assert all((node.page is None) != (node.spare_page is None) for node in nodes[1:])
        assert all(each.sequence in scheduler.running for each in flying)
        for pool, owners in [
            (cache.pages, held + Counter(node.page for node in nodes)),
            (cache.spare_pages, Counter(node.spare_page for node in nodes)),
            (cache.checkpoint_pool, Counter(saved + [each.checkpoint for each in flying])),
        ]:
            assert pool.references == [owners[number] for number in range(len(pool.references))]
            assert sorted(pool.free) == [number for number, count in enumerate(pool.references) if not count]
        assert sorted(scheduler.free_slots + [each.slot for each in scheduler.running]) == list(range(self.ready.slots))


def reply(generation):
    return [token.id for token in generation._unread]
