"""Plans layerwise prefills, in which one upload of a layer's experts serves many chunks of long prompts.

The chunks are those that ordinary steps would have had. They run as a row of segments, between which other steps take
turns. A prompt's last rows are left to an ordinary step, which samples.
"""

from collections.abc import Callable
from dataclasses import dataclass

from strata.cache.prefix import PrefixCache
from strata.messages import CHUNK_PADDING_ROWS, Chunk, Copy, Layerwise, Move, Segment
from strata.scheduler.in_flight import ScheduledSpan
from strata.scheduler.order import PromptOrder
from strata.scheduler.sequence import Sequence, Status

LONG_SHARE = 4  # A prompt is long if it has this share of a chunk's rows left. Shorter ones gain from the CPU's help.
TAIL_SHARE = 64  # Rows that are fewer than this share of a chunk's are not worth one of their own.


def rows_within_reach(sequence: Sequence) -> int:
    """Return how many of a sequence's next rows could run layerwise. Images and scored rows need ordinary steps."""
    if sequence.generation.scoring:
        return 0
    start = sequence.num_scheduled_tokens
    end = min(len(sequence.tokens), sequence.schedule_limit) - 1
    if end > start and (images := sequence.images_within(start, end)):
        end = images[0][0]
    return max(0, end - start)


@dataclass
class OpenPrefill:
    spans: list[ScheduledSpan]
    page_limit: int  # Any more pages would take the VRAM of its buffers.
    segments_left: int
    others_lead: float = 0.0  # Since it began, other prompts have had so many seconds more than it has.


class LayerwisePlanner:
    def __init__(
        self,
        offer: Layerwise,
        chunk_rows: int,
        cache: PrefixCache,
        schedule_span: Callable[[Sequence, int], ScheduledSpan],
    ) -> None:
        """`schedule_span` schedules a sequence up to a position."""
        self.offer = offer
        self.chunk_rows = chunk_rows
        self.long_rows = max(1, chunk_rows // LONG_SHARE)
        self.cache = cache
        self.order = PromptOrder()  # Ordinary steps have their own, since they do not see the prompts that wait here.
        self.schedule_span = schedule_span
        self.open: OpenPrefill | None = None
        self.others_had_turn = False  # An ordinary step has come since the last segment.

    def without_own(self, running: list[Sequence]) -> list[Sequence]:
        """Leave out the sequences that have spans in the open prefill. They can do nothing until it ends."""
        own = {each.sequence for each in self.open.spans} if self.open else set()
        return [each for each in running if each not in own]

    def claim(self, running: list[Sequence]) -> list[Sequence]:
        """Return those of the sequences that wait for a layerwise prefill, and so get no ordinary chunk.

        One pays if it saves an upload. It also pays beside decoding, which then never pauses for a whole chunk.
        """
        if not self.offer.room:
            return []
        long = [each for each in running if each.runnable and rows_within_reach(each) >= self.long_rows]
        beside_decoding = any(each.decoding and not each.leaving for each in running)
        rows = min(sum(map(rows_within_reach, long)), self.offer.max_rows, self._room() - CHUNK_PADDING_ROWS)
        pays = rows > self.chunk_rows or (beside_decoding and rows >= self.long_rows)
        return long if self.open or pays else []

    def give_others_turn(self) -> bool:
        """Return whether an ordinary step may come now. One may come between two segments."""
        is_their_turn = not self.others_had_turn
        self.others_had_turn = True
        return is_their_turn

    @property
    def holds_prompts(self) -> bool:
        """Whether other prompts have to wait. One of their steps can take as long as dozens of segments."""
        return self.open is not None and self.open.others_lead > 0

    def observe(self, is_segment: bool, seconds: float) -> None:
        """Note the time of a segment, or of an ordinary step that worked on a prompt."""
        if self.open:
            self.open.others_lead = max(0, self.open.others_lead + (-seconds if is_segment else seconds))

    def is_quicker_alone(self, rows: int) -> bool:
        """Return whether a prompt of so many rows is read between two layers, long before the open prefill ends."""
        return self.open is not None and rows < self.long_rows

    def next_segment(self, claimed: list[Sequence]) -> tuple[Segment, list[ScheduledSpan]]:
        """Go on with the open prefill, or begin one. The last segment comes with the spans that it completes."""
        chunks = [] if self.open else self._begin(claimed)
        prefill = self.open
        assert prefill
        self.others_had_turn = False
        prefill.segments_left -= 1
        if prefill.segments_left:
            return Segment(chunks), []
        self.open = None
        another_follows = any(rows_within_reach(each.sequence) > self.chunk_rows for each in prefill.spans)
        return Segment(chunks, seeds=not another_follows), prefill.spans

    def abandon_if_due(self) -> list[ScheduledSpan]:
        """Give up the open prefill if nobody wants it any more, or if KV needs its memory. Return its spans then."""
        if not self.open:
            return []
        spans = self.open.spans
        needs_buffers = self.cache.pages.limit > self.open.page_limit
        needs_pages = any(each.sequence.status is Status.PREEMPTED for each in spans)
        if not (needs_buffers or needs_pages or all(each.sequence.leaving for each in spans)):
            return []
        self.open = None
        for each in spans:
            each.sequence.interrupt()
        return spans

    def _room(self) -> int:
        """Return the rows, padding included, whose buffers fit beside the pages that there are now."""
        return max((rows for rows, limit in self.offer.room if limit >= self.cache.pages.limit), default=0)

    def _begin(self, claimed: list[Sequence]) -> list[Chunk]:
        room = self._room()
        chunks: list[Chunk] = []
        all_spans: list[ScheduledSpan] = []
        due: list[tuple[Chunk, ScheduledSpan]] = []  # These spans end where a checkpoint is wanted.
        rows = 0
        while True:
            padding = (len(chunks) + 1) * CHUNK_PADDING_ROWS
            spans = self._fill_chunk(claimed, min(self.chunk_rows, self.offer.max_rows - rows, room - padding - rows))
            if not spans:
                break
            chunks.append(Chunk([each.span for each in spans], []))
            for each in spans:
                if each.sequence.checkpoints.advance_past(each.sequence.num_scheduled_tokens):
                    due.append((chunks[-1], each))
            all_spans += spans
            rows += sum(each.span.count for each in spans)
        self._plan_saves(due)
        needed = rows + len(chunks) * CHUNK_PADDING_ROWS
        page_limit = max(limit for size, limit in self.offer.room if size >= needed)
        self.open = OpenPrefill(all_spans, page_limit, self.offer.num_segments)
        return chunks

    def _fill_chunk(self, claimed: list[Sequence], rows_left: int) -> list[ScheduledSpan]:
        min_rows = max(1, self.chunk_rows // TAIL_SHARE)
        unfinished = [each for each in claimed if rows_within_reach(each) >= min_rows]
        spans = []
        for sequence in self.order.arrange(unfinished):
            if rows_left < min_rows:
                break
            end = sequence.span_end(min(rows_left, rows_within_reach(sequence)))
            rows_left -= end - sequence.num_scheduled_tokens
            spans.append(self.schedule_span(sequence, end))
        self.order.note(unfinished, [each.sequence for each in spans])
        return spans

    def _plan_saves(self, due: list[tuple[Chunk, ScheduledSpan]]) -> None:
        """Take a checkpoint for each of these spans. If there are too few, the latest get them, being worth most."""
        for chunk, scheduled in reversed(due):
            scheduled.checkpoint = self.cache.take_checkpoint()
            if scheduled.checkpoint is not None:
                chunk.saves.append(Copy(Move.SAVE_STATE, scheduled.sequence.seq_slot, scheduled.checkpoint))
