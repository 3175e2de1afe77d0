"""Continuous batching: decides what each Step holds, and applies its Result."""

import logging
import math
import time
from collections import deque
from functools import partial
from itertools import islice

from strata.cache.disk.offloader import DiskOffloader
from strata.cache.growth import GrowingCache
from strata.cache.prefix import Hit, PrefixCache
from strata.errors import StrataError
from strata.messages import Admission, Outcome, Ready, Result, Segment, Span, Step, Token, Transferred
from strata.scheduler.budget import PrefillBudget
from strata.scheduler.decode_share import DecodeShare
from strata.scheduler.depth import DepthPolicy
from strata.scheduler.images import EncodedImages
from strata.scheduler.in_flight import ScheduledSpan, StepInFlight
from strata.scheduler.layerwise import LayerwisePlanner
from strata.scheduler.order import PromptOrder
from strata.scheduler.request import Generation
from strata.scheduler.sequence import MIN_CHECKPOINT_GAP, Sequence, Status
from strata.scheduler.sharing import follow, is_following
from strata.scheduler.waiting import WaitingQueue

log = logging.getLogger(__name__)

MAX_FAULTS = 2  # A request gets a second try, since its first fault may have been caused by another request.


class Scheduler:
    """`schedule` makes the next Step, and `complete` applies the Result of the oldest one in flight."""

    def __init__(self, ready: Ready) -> None:
        self.ready = ready
        self.cache = PrefixCache(ready) if ready.base_pages is None else GrowingCache(ready, ready.base_pages)
        self.offloader = DiskOffloader(ready, ready.disk, self.cache) if ready.disk else None
        self.budget = PrefillBudget(ready.max_rows, ready.min_chunk_rows, ready.launch_seconds, ready.prompts_alone)
        self.decode_share = DecodeShare(self.budget)
        self.depth_policy = DepthPolicy(ready)
        self.order = PromptOrder()
        self.images = EncodedImages(ready, self.budget)
        schedule_chunk = partial(self._schedule_span, drafts=0, num_lookahead=0)
        self.layerwise = LayerwisePlanner(ready.layerwise, ready.max_rows, self.cache, schedule_chunk)

        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []  # These hold a slot, and the oldest is first.
        self.free_slots = list(reversed(range(ready.slots)))
        self.in_flight: deque[StepInFlight] = deque()
        self.admissions: list[Admission] = []  # These go out with the next step.
        # These sequences need new masks. Each comes with the tokens that its grammar has not seen yet.
        self.awaiting_masks: list[tuple[Sequence, list[int]]] = []
        self.prefill_turn = False  # If prefill and decode may not share a step, they take turns.

    def add(self, generation: Generation) -> None:
        sequence = Sequence(generation)
        self._enqueue(sequence)
        if sequence.grammar.masks is None:
            self.awaiting_masks.append((sequence, []))

    def successor(self, ready: Ready) -> "Scheduler":
        """Return a scheduler for a new runner. Its cache is empty, and the sequences go on there as if preempted."""
        for in_flight in self.in_flight:
            for scheduled in in_flight.spans:
                scheduled.restore_mask()
        for sequence in self.running:
            sequence.lose_runner()
            if sequence.faults.crashes == MAX_FAULTS:
                sequence.generation.end("cancelled", StrataError("The model failed twice during this request."))
        successor = Scheduler(ready)
        successor.awaiting_masks = self.awaiting_masks
        if self.offloader and successor.offloader:
            successor.offloader.last_in_slot = self.offloader.last_in_slot
        for sequence in [*self.running, *self.waiting]:
            sequence.leader = None
            successor._enqueue(sequence)
        return successor

    def schedule(self) -> Step | None:
        """Return the next Step, or None if there is nothing to do until a result comes back or a request arrives."""
        self._change_phases()
        self._retire()
        self._admit_waiting()
        spans = self._schedule_spans()
        encodings = self.images.take_encodings()
        abandoned = self.layerwise.abandon_if_due()
        segment, completed = (None, []) if spans or encodings or abandoned else self._schedule_segment()
        transfers = self.offloader.take_transfers(headroom=len(self.running)) if self.offloader else []
        page_limit = self._move_page_limit(spans)
        if not (spans or encodings or abandoned or segment or transfers) and page_limit is None:
            # A sequence that was preempted just now frees pages, with which others may go on.
            return self.schedule() if self._ready_to_retire() else None

        step = Step(
            admissions=self.admissions,
            copies=self.cache.copies,
            spans=[each.span for each in spans],
            encodings=encodings,
            transfers=transfers,
            page_limit=page_limit,
            segment=segment,
            abandons=bool(abandoned),
        )
        self.admissions = []
        self.cache.copies = []
        # These copies go out with the next step, so they follow this one's spans.
        for scheduled in spans:
            sequence = scheduled.sequence
            if sequence.checkpoints.advance_past(sequence.num_scheduled_tokens):
                scheduled.checkpoint = self.cache.save_state(sequence.seq_slot)
        self.in_flight.append(StepInFlight(step, spans + completed, abandoned))
        return step

    def heartbeat(self) -> Step:
        """Return an empty Step, whose result only shows that the runner is alive."""
        step = Step([], [], [])
        self.in_flight.append(StepInFlight(step, []))
        return step

    def complete(self, result: Result) -> None:
        """Apply the result of the oldest step in flight."""
        in_flight = self.in_flight.popleft()
        outcomes = iter(result.outcomes)
        now = time.monotonic()
        self._observe_time(in_flight, result.seconds, result.idle_seconds)
        for scheduled in in_flight.abandoned:
            scheduled.sequence.spans_in_flight -= 1
            self._drop_checkpoint(scheduled)
        for scheduled in in_flight.spans:
            sequence = scheduled.sequence
            span = scheduled.span
            outcome = next(outcomes) if span.sample else None
            sequence.spans_in_flight -= 1
            if sequence.corrupted or span.seq_slot in result.nan_slots:
                self._discard_span(scheduled)
                continue
            if outcome and not outcome.tokens:  # The device had seen a stop token, so the span was only padding.
                continue
            rejected = 1 + span.num_drafts - len(outcome.tokens) if outcome else 0
            sequence.num_computed_tokens += span.count - rejected
            sequence.num_scheduled_tokens -= rejected
            if span.targets:
                sequence.generation.push_prompt_logprobs(span.start + 1, result.prompt_logprobs[span.seq_slot])
            if scheduled.prefill:
                self._publish(sequence, scheduled.checkpoint)
            if outcome and not sequence.grammar.changing_phase:
                self._observe_drafts(scheduled, outcome)
                self._accept_tokens(sequence, outcome.tokens, now)
            if sequence.request.max_tokens == 0 and sequence.num_computed_tokens == sequence.max_length:
                sequence.generation.first_token_at = now  # No token will come, so this ends the prompt's time.
                sequence.generation.last_token_at = now
                sequence.generation.end("length")

    def complete_transfer(self, done: Transferred) -> None:
        """Apply the result of a read from disk or a write to it."""
        assert self.offloader
        self.offloader.complete(done)
        sequence = next((each for each in self.running if each.pending_load == done.number), None)
        if sequence is None:  # It was a write, whose pages can now be evicted.
            self.waiting.blocked = None
        elif done.failed:
            sequence.fail_load(done.stalled)
        else:
            sequence.complete_load()
            self._count_cached(sequence)
            checkpoint = self.cache.save_state(sequence.seq_slot) if self.cache.recurrent else None
            self._publish(sequence, checkpoint)

    # Sequences take slots, and give them back.

    def _enqueue(self, sequence: Sequence) -> None:
        sequence.fit_reply(self.ready.context)  # The request may have been checked against an earlier runner.
        if sequence.max_length > self.ready.context:
            sequence.generation.end("cancelled", StrataError("The model was restarted with less memory."))
        self.waiting.add(sequence)

    def _admit_waiting(self) -> None:
        """Admit sequences in order of arrival, except that one which waits for a shared prefix holds nobody up."""
        max_candidates = 2 * (len(self.free_slots) + len(self.running))
        for sequence in list(islice(self.waiting, max_candidates)):
            if not self.free_slots or sequence is self.waiting.blocked:
                return
            if is_following(sequence, self.running):
                continue
            reuse = sequence.request.reuse or sequence.status is Status.PREEMPTED
            hit = self.cache.lookup(sequence.tokens, sequence.max_cached_tokens if reuse else 0)
            may_follow = reuse and not self.layerwise.is_quicker_alone(len(sequence.tokens) - hit.length)
            if may_follow and follow(sequence, self.running, hit.length, self.cache.recurrent):
                continue
            if not self._admit(sequence, hit):
                self.waiting.blocked = sequence
                return

    def _admit(self, sequence: Sequence, hit: Hit) -> bool:
        """Give a sequence a slot and pages. Return False if there are too few pages."""
        # One page is left for each running sequence, or admitting would soon mean preempting.
        pages = self.cache.acquire(hit, len(sequence.tokens), self.free_slots[-1], headroom=len(self.running))
        if pages is None:
            return False
        is_new = sequence.status is Status.WAITING
        sequence.admit(self.free_slots.pop(), pages, hit.length)
        sequence.speculation.begin(self.depth_policy, self.ready.mtp)
        self._count_cached(sequence)
        self._load_from_disk(sequence)
        if is_new:
            sequence.generation.admitted_at = time.monotonic()
            resumes = sequence.num_scheduled_tokens
            if hit.matched > resumes + 2 * MIN_CHECKPOINT_GAP:
                log.info("a prompt diverges at token %d, and resumes from the checkpoint at %d", hit.matched, resumes)
        if self.cache.recurrent:
            sequence.plan_checkpoints(hit.matched)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self.admissions.append(sequence.admission())
        return True

    def _load_from_disk(self, sequence: Sequence) -> None:
        """Start a load if the disk has more of the sequence than it has just got from memory."""
        if not self.offloader or not sequence.request.reuse or sequence.faults.avoids_disk:
            return
        known = sequence.num_computed_tokens
        stored = self.offloader.index.lookup(sequence.tokens, sequence.max_cached_tokens, known)
        if stored.length > known:
            transfer_number = self.offloader.load(stored, known, sequence.pages, sequence.seq_slot)
            sequence.begin_load(transfer_number, stored.length)

    def _change_phases(self) -> None:
        """Admit each sequence that begins a phase again, with its new rules, to the slot and pages that it has.

        If its recurrent state has run past the change, or pages are short, it is preempted instead.
        """
        for sequence in self.running:
            valid_rows = sequence.grammar.valid_rows
            if valid_rows is None or sequence.has_work_in_flight or sequence.leaving:
                continue
            missing_pages = self.cache.pages_for(len(sequence.tokens)) - len(sequence.pages)
            overran = self.cache.recurrent and sequence.num_computed_tokens > valid_rows
            if overran or missing_pages > self.cache.available:
                sequence.preempt()
                continue
            sequence.resume_in_new_phase([self.cache.take() for _ in range(missing_pages)])
            self.admissions.append(sequence.admission())

    def _ready_to_retire(self) -> list[Sequence]:
        """Return the sequences that can give back their slots. Nothing is freed while work in flight uses it."""
        return [each for each in self.running if each.leaving and not each.has_work_in_flight]

    def _retire(self) -> None:
        """Free the slots and pages of ended and preempted sequences. The preempted go to the front of the queue."""
        for sequence in self._ready_to_retire():
            if sequence.corrupted:
                self.cache.clear(self._unfinished_pages(sequence))
            else:
                self._keep_in_cache(sequence)
            self.cache.release(sequence.pages)
            self.running.remove(sequence)
            self.free_slots.append(sequence.seq_slot)
            self.admissions = [each for each in self.admissions if each.seq_slot != sequence.seq_slot]
            self.waiting.blocked = None
            self.waiting.add(sequence, first=True)

    def _keep_in_cache(self, sequence: Sequence) -> None:
        """Hand what a leaving sequence has computed to the prefix cache, in memory and on disk."""
        length = sequence.num_reusable_tokens
        state_is_reusable = self.cache.recurrent and sequence.num_computed_tokens == length and not sequence.interrupted
        worth_saving = length > sequence.checkpoints.last_position + MIN_CHECKPOINT_GAP
        checkpoint = self.cache.save_state(sequence.seq_slot) if state_is_reusable and worth_saving else None
        self.cache.publish(sequence.tokens, length, sequence.pages, checkpoint)
        if self.offloader:
            tokens = sequence.tokens[:length]
            self.offloader.last_in_slot[sequence.seq_slot] = tokens
            if sequence.request.reuse:
                self.offloader.save_later(tokens, len(sequence.request.prompt))

    def _unfinished_pages(self, sequence: Sequence) -> list[int]:
        """Return the pages of a sequence that are not full of computed tokens."""
        return sequence.pages[sequence.num_computed_tokens // self.cache.page_tokens :]

    # A step is filled with spans.

    def _schedule_spans(self) -> list[ScheduledSpan]:
        """Schedule all decoding sequences, and then as many prompt tokens as the budget allows."""
        running = self.layerwise.without_own(self.running)
        prefilling = [each for each in running if each.runnable and not each.decoding]
        decoding = [each for each in running if each.runnable and each.decoding]
        claimed = self.layerwise.claim(running)
        if (prefilling or self.layerwise.open) and self.decode_share.holds_prompts(running):
            prefilling = []
        elif claimed or self.layerwise.open:
            if not self.layerwise.give_others_turn():
                return []
            prefilling = [] if self.layerwise.holds_prompts else [each for each in prefilling if each not in claimed]
        if self.ready.prompts_alone and prefilling and decoding:
            self.prefill_turn = not self.prefill_turn
            if self.prefill_turn:
                decoding = []
            else:
                prefilling = []
        spans = self._schedule_decodes([each for each in decoding if self._make_room_for_token(each)])
        decode_rows = sum(each.span.count for each in spans)
        return spans + self._schedule_prefills(prefilling, self.budget.prefill_rows(decode_rows))

    def _schedule_segment(self) -> tuple[Segment | None, list[ScheduledSpan]]:
        """Return the next segment of a layerwise prefill, if one is due, and the spans that it completes."""
        running = self.layerwise.without_own(self.running)
        claimed = self.layerwise.claim(running)
        if not (claimed or self.layerwise.open):
            return None, []
        # With nothing in flight, decoding cannot use its time.
        if self.in_flight and self.decode_share.holds_prompts(running):
            return None, []
        return self.layerwise.next_segment(claimed)

    def _schedule_decodes(self, sequences: list[Sequence]) -> list[ScheduledSpan]:
        spans = []
        depths = self.depth_policy.choose([each.speculation.rate for each in sequences])
        for sequence, depth in zip(sequences, depths, strict=True):
            sequence.speculation.depth = depth
            drafts = min(depth, sequence.speculation.max_drafts)
            if sequence.grammar.masks:
                drafts = min(drafts, len(sequence.grammar.masks) - 1)
            first_draft = sequence.num_scheduled_tokens + 1
            drafts = self._reserve_drafts(sequence, first_draft, drafts)
            num_lookahead = depth if sequence.speculation.rate.mtp else 0
            if not depth and self.depth_policy.probing:
                num_lookahead = 1
            spans.append(self._schedule_span(sequence, first_draft + drafts, drafts, num_lookahead))
        return spans

    def _schedule_prefills(self, prefilling: list[Sequence], rows_left: int) -> list[ScheduledSpan]:
        spans = []
        candidates = self.order.arrange(prefilling)
        if self.ready.prompts_alone:
            candidates = candidates[:1]
        num_lookahead = self.ready.max_drafts if self.ready.always_draft else 0
        for sequence in candidates:
            if not rows_left or sequence.leaving:
                continue
            end = self.images.reach(sequence, sequence.span_end(rows_left), rows_left)
            if end is None:  # The rest of the step's time goes to encoding its images.
                break
            rows_left -= end - sequence.num_scheduled_tokens
            spans.append(self._schedule_span(sequence, end, 0, num_lookahead))
        self.order.note(prefilling, [each.sequence for each in spans])
        return spans

    def _schedule_span(self, sequence: Sequence, end: int, drafts: int, num_lookahead: int) -> ScheduledSpan:
        """Schedule a sequence up to `end`, in a span that verifies `drafts` drafts and makes `num_lookahead` more."""
        start = sequence.num_scheduled_tokens
        prefill = not sequence.decoding
        sample = end >= len(sequence.tokens) and sequence.request.max_tokens > 0
        num_lookahead = self._reserve_drafts(sequence, end, num_lookahead) if sample and self.ready.mtp else 0
        span = Span(
            seq_slot=sequence.seq_slot,
            start=start,
            count=end - start,
            tokens=[] if drafts else sequence.input_ids(start, end),
            sample=sample,
            new_pages=sequence.pages[sequence.pages_sent :],
            num_drafts=drafts,
            num_lookahead=num_lookahead,
        )
        if sequence.generation.scoring:
            span.targets = sequence.request.prompt[start + 1 : end + 1]
            span.alternatives = sequence.request.prompt_logprobs or 0
        speculation = sequence.speculation
        if sample:
            uses_mtp = num_lookahead or speculation.rate.mtp
            speculation.max_drafts = num_lookahead if uses_mtp else self.ready.max_drafts
            if sequence.grammar.masks:
                span.masks = sequence.grammar.masks[: 1 + drafts]
                sequence.grammar.masks = None
        sequence.num_scheduled_tokens = end
        sequence.pages_sent = len(sequence.pages)
        sequence.spans_in_flight += 1
        return ScheduledSpan(sequence, span, prefill, speculation.rate, speculation.lookup_rate)

    def _reserve_drafts(self, sequence: Sequence, start: int, drafts: int) -> int:
        """Take pages for drafts from `start` on, and return how many fit. Drafts never cause a preemption."""
        drafts = min(drafts, sequence.schedule_limit - start)
        while len(sequence.pages) < self.cache.pages_for(start + drafts) and self.cache.available > len(self.running):
            sequence.pages.append(self.cache.take())
        return min(drafts, len(sequence.pages) * self.cache.page_tokens - start)

    def _make_room_for_token(self, sequence: Sequence) -> bool:
        """Return whether a sequence has room for one more token. If no page is left, the youngest is preempted."""
        if sequence.status is Status.PREEMPTED:
            return False
        if len(sequence.pages) >= self.cache.pages_for(sequence.num_scheduled_tokens + 1):
            return True
        if self.cache.available:
            sequence.pages.append(self.cache.take())
            return True
        if not any(each.leaving for each in self.running):
            self.running[-1].preempt()
        return False

    def _move_page_limit(self, spans: list[ScheduledSpan]) -> int | None:
        """Give back the borrowed pages that are due, and return the pool's limit if this step has to move it."""
        if not isinstance(self.cache, GrowingCache):
            return None
        if not self.running:
            self.cache.shrink()
        elif any(not each.prefill for each in spans) and self.cache.count_decode_step():
            self.cache.sweep(self.offloader.unsaved_since if self.offloader else math.inf)
        return self.cache.take_page_limit()

    # A result is applied.

    def _publish(self, sequence: Sequence, checkpoint: int | None) -> None:
        """Let other sequences reuse the part of the prompt that has been computed."""
        length = sequence.num_computed_tokens
        generation = sequence.generation
        generation.processed = max(generation.processed, min(length, len(sequence.request.prompt)))
        sequence.published = self.cache.publish(sequence.tokens, length, sequence.pages, checkpoint, sequence.published)

    def _count_cached(self, sequence: Sequence) -> None:
        """Report its tokens so far as cached, unless it computed some of them itself before a preemption."""
        if not sequence.generation.processed:
            sequence.generation.cached = max(sequence.generation.cached, sequence.num_computed_tokens)

    def _discard_span(self, scheduled: ScheduledSpan) -> None:
        """Throw away a span that gave NaN logits, or that followed one which did."""
        sequence = scheduled.sequence
        scheduled.restore_mask()
        self._drop_checkpoint(scheduled)
        if sequence.corrupted:
            return
        log.warning("NaN logits between tokens %d and %d", sequence.num_computed_tokens, sequence.num_scheduled_tokens)
        sequence.mark_corrupted()
        self.cache.withdraw(self._unfinished_pages(sequence))
        sequence.faults.avoids_disk = True
        sequence.faults.nan_results += 1
        if sequence.faults.nan_results == MAX_FAULTS:
            sequence.generation.end("cancelled", StrataError("The model's logits for this request are NaN."))

    def _drop_checkpoint(self, scheduled: ScheduledSpan) -> None:
        if scheduled.checkpoint is not None:
            self.cache.checkpoint_pool.drop(scheduled.checkpoint)

    def _observe_time(self, in_flight: StepInFlight, seconds: float, idle_seconds: float) -> None:
        """Tell the policies how long a step took."""
        if in_flight.step.page_limit is not None or in_flight.step.abandons:  # Much of its time went to moving experts.
            return
        spans = in_flight.spans
        prefill_rows = sum(each.span.count for each in spans if each.prefill)
        if prefill_rows or in_flight.step.segment or in_flight.step.encodings:
            self.layerwise.observe(in_flight.step.segment is not None, seconds)
        if in_flight.step.segment:
            self.decode_share.earn(seconds)
        elif in_flight.step.encodings:
            self.budget.observe_encodings(in_flight.step.encodings, prefill_rows, seconds)
        elif spans:
            self.budget.observe(prefill_rows, seconds)
            self.decode_share.observe(prefill_rows, seconds if prefill_rows else seconds + idle_seconds)
            if all(self._is_typical_decode(each) for each in spans):
                drafts = sum(each.span.num_drafts for each in spans)
                mtp = any(each.span.num_lookahead for each in spans)
                # An accepted draft also saves the time between two steps, such as the wait for a grammar's masks.
                self.depth_policy.observe(len(spans), drafts, mtp, seconds + idle_seconds)

    def _is_typical_decode(self, scheduled: ScheduledSpan) -> bool:
        """Return whether the span took as long as any that verifies so many drafts, and makes as many again."""
        span = scheduled.span
        sequence = scheduled.sequence
        if span.num_lookahead or scheduled.rate.mtp:
            steady = span.num_lookahead == span.num_drafts
        else:
            steady = span.num_drafts <= len(sequence.speculation.drafts)
        return steady and not scheduled.prefill and not sequence.leaving

    def _observe_drafts(self, scheduled: ScheduledSpan, outcome: Outcome) -> None:
        """Update the counts and the acceptance rates, and keep the new drafts."""
        sequence = scheduled.sequence
        speculation = sequence.speculation
        if not sequence.ended:
            sequence.generation.drafted += min(scheduled.span.num_drafts, len(speculation.drafts))
            sequence.generation.drafts_accepted += len(outcome.tokens) - 1
        if not scheduled.prefill:
            speculation.observe(outcome, scheduled.lookup_rate, self.depth_policy)
        speculation.keep_drafts(scheduled.span, outcome, self.depth_policy)

    def _accept_tokens(self, sequence: Sequence, tokens: list[Token], now: float) -> None:
        """Append sampled tokens to a sequence, and deliver them to its request."""
        generation = sequence.generation
        for_grammar = [token.id for token in tokens]
        for token in tokens:
            # A token is appended even after the end of the reply, since the step in flight computes it.
            sequence.tokens.append(token.id)
            if sequence.ended:
                continue
            if not generation.length:
                generation.first_token_at = now
            generation.last_token_at = now
            if phase := generation.accept(token):
                sequence.begin_phase(phase)
                for_grammar = []
                break
        if sequence.grammar.masks is None and not sequence.ended:
            self.awaiting_masks.append((sequence, for_grammar))
