"""The engine runs the scheduler as a task on the event loop."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from strata.cache.disk import slots
from strata.cache.disk.offloader import DiskOffloader
from strata.errors import RunnerError, StrataError
from strata.messages import ExpertStats, Progress, Ready, Result, Step, Transferred
from strata.scheduler.expert_totals import ExpertTotals, StageTotals
from strata.scheduler.request import Generation, Request
from strata.scheduler.scheduler import Scheduler
from strata.scheduler.sequence import Sequence
from strata.scheduler.watchdog import Watchdog

STEPS_IN_FLIGHT = 2  # With a second step in flight, the device never waits for Python.
MASK_SECONDS = 0.001  # A step waits this long for grammar masks, while the one before it keeps the device busy.
OWED_MASK_SECONDS = 0.02  # It waits this long while time is owed to decoding, or a prompt would take that time.
MASK_THREADS = 4
TICK_SECONDS = 0.25
POLL_SECONDS = 0.01


class WakeError(StrataError):
    """The model was asleep, and could not be loaded again. The next request makes another try."""


class Link(Protocol):
    """The engine's connection to the runner."""

    def send(self, step: Step) -> None: ...

    async def result(self) -> Result | Transferred | Progress: ...


@dataclass(frozen=True)
class Stats:
    """The engine's load and the use of its KV pool, at one moment."""

    running: int
    waiting: int
    restarts: int
    pages: int  # The pool has this many now.
    pages_borrowed: int  # So many of them take VRAM from the expert slots.
    pages_used: int  # Running sequences hold these.
    pages_cached: int  # Only the prefix cache holds these.
    pages_free: int
    experts: ExpertStats | None


@dataclass(frozen=True)
class SlotStatus:
    """How far the sequence in a slot has come, at one moment."""

    generation: Generation
    prompt_tokens: int
    prompt_tokens_done: int  # These are cached or computed.
    reading_disk: bool

    @property
    def prefilling(self) -> bool:
        return self.prompt_tokens_done < self.prompt_tokens


class Engine:
    """Sends the scheduler's steps to the runner, and hands it the results. The HTTP layer talks only to this class."""

    def __init__(self, link: Link, ready: Ready, step_timeout: float = 0, sleep_after: float | None = None) -> None:
        """With `sleep_after`, the engine falls asleep once it has been idle for so many seconds."""
        self.link = link
        self.ready = ready
        self.scheduler = Scheduler(ready)
        self.error: RunnerError | None = None  # This is set while a lost runner is being replaced.
        self.watchdog = Watchdog(step_timeout)
        self.restarts = 0
        self.experts = ExpertTotals()
        self.stage_totals = [StageTotals() for _ in ready.stages]
        # Masks have their own threads, or they would queue behind tokenizing.
        self.mask_threads = ThreadPoolExecutor(MASK_THREADS)
        self.masking: set[asyncio.Task] = set()

        self.sleep_after = sleep_after
        self.asleep = False  # This is set from the moment that the runner may be ended, until a new one is ready.
        self.failed_wakes = 0
        self._idle_seconds = 0.0
        self._work_arrived = asyncio.Event()
        # Each block of `awake` has one of these. It is done once the engine is awake, and holds any error of the wake.
        self._holds: set[asyncio.Future[WakeError | None]] = set()

    @property
    def waiting(self) -> int:
        return len(self.scheduler.waiting)

    @property
    def running(self) -> int:
        return len(self.scheduler.running)

    @property
    def stuck(self) -> bool:
        return self.error is not None or self.watchdog.late

    def slot_statuses(self) -> dict[int, SlotStatus]:
        """Return the status of each busy slot, by its number."""
        statuses = {}
        for sequence in self.scheduler.running:
            total = len(sequence.request.prompt)
            done = min(total, sequence.num_computed_tokens)
            statuses[sequence.seq_slot] = SlotStatus(
                sequence.generation, total, done, sequence.pending_load is not None
            )
        return statuses

    def stats(self) -> Stats:
        """Return the figures for /metrics. This walks the prefix tree, so it is too slow to call for each request."""
        cache = self.scheduler.cache
        base_pages = self.ready.pages if self.ready.base_pages is None else self.ready.base_pages
        return Stats(
            running=self.running,
            waiting=self.waiting,
            restarts=self.restarts,
            pages=cache.pages.limit,
            pages_borrowed=cache.pages.limit - base_pages,
            pages_used=self.ready.pages - cache.available,
            pages_cached=cache.count_idle(),
            pages_free=len(cache.pages.free),
            experts=self.experts.totals(),
        )

    def submit(self, request: Request) -> Generation:
        generation = Generation(request)
        self.scheduler.add(generation)
        self._note_work()
        self._start_masks()
        # The delay lets the request's other choices join the same step.
        asyncio.get_running_loop().call_soon(self._send_steps)
        return generation

    async def run(self) -> None:
        """Serve requests until the engine falls asleep, or raise RunnerError once the runner is gone.

        Either way, requests then wait for `resume`.
        """
        tasks = [asyncio.create_task(self._receive_results()), asyncio.create_task(self._watch())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.gather(*done)
        except RunnerError as error:
            if self.asleep:  # The runner was lost just as it was no longer needed.
                return
            self.error = error
            self.scheduler = self.scheduler.successor(self.ready)
            raise
        finally:
            for task in tasks:
                task.cancel()

    def resume(self, link: Link, ready: Ready) -> None:
        """Go on with a new runner, after a fault or a sleep. It may have found less memory."""
        if not self.asleep:
            self.restarts += 1
        self.link = link
        self.ready = ready
        self.error = None
        self.asleep = False
        self._idle_seconds = 0.0
        self._end_waits_for_wake(None)
        self._restart_totals()
        self.watchdog = Watchdog(self.watchdog.timeout)
        self.scheduler = self.scheduler.successor(ready)
        self._send_steps()

    async def wait_for_work(self) -> None:
        """Wait until something needs the sleeping engine to be woken."""
        while not self.waiting and all(hold.done() for hold in self._holds):
            self._work_arrived.clear()
            await self._work_arrived.wait()

    def fail_wake(self, error: WakeError) -> None:
        """End all that is waiting for the sleeping engine with this error. The engine stays asleep."""
        self.failed_wakes += 1
        for sequence in list(self.scheduler.waiting):
            sequence.generation.end("cancelled", error)
        self._end_waits_for_wake(error)

    @asynccontextmanager
    async def awake(self) -> AsyncIterator[None]:
        """Wake the engine if it is asleep, or raise WakeError. It stays awake for the length of the block."""
        hold: asyncio.Future[WakeError | None] = asyncio.get_running_loop().create_future()
        self._holds.add(hold)
        self._note_work()
        try:
            if self.asleep and (error := await hold):
                raise error
            yield
        finally:
            self._holds.remove(hold)

    async def until(self, done: Callable[[], bool]) -> None:
        """Keep the scheduler going until `done` returns True. Raise RunnerError if the runner is lost first."""
        scheduler = self.scheduler
        while not self.error and self.scheduler is scheduler:
            self._send_steps()
            if done():
                return
            await asyncio.sleep(POLL_SECONDS)
        raise RunnerError("The model is being restarted.")

    async def flush(self) -> None:
        """Wait for the running sequences to leave, and then write all that is waiting to go to disk."""
        offloader = self.scheduler.offloader
        if offloader and not self.asleep:
            await self.until(lambda: not self.running)
            offloader.hurry()
            await self.until(lambda: not offloader.busy)

    async def save_slot(self, slot: int, path: Path) -> slots.SlotSize:
        """Save the last sequence that ran in a slot to a file.

        All three slot actions need a cache on disk, and belong in a block of `awake`.
        """
        offloader = await self._settled_offloader(slot)
        return await slots.save(offloader, slot, path, self.until)

    async def restore_slot(self, slot: int, path: Path) -> slots.SlotSize:
        """Put a saved slot back into the cache on disk, where the next matching prompt finds it."""
        offloader = await self._settled_offloader(slot)
        unpacked = await slots.unpack(offloader, path)
        offloader = await self._settled_offloader(slot)  # The runner may have been replaced meanwhile.
        return slots.adopt(offloader, slot, unpacked)

    async def erase_slot(self, slot: int) -> int:
        """Erase the last sequence that ran in a slot from the caches, and return how many tokens it had."""
        offloader = await self._settled_offloader(slot)
        return await slots.erase(offloader, slot, self.until)

    async def _settled_offloader(self, slot: int) -> DiskOffloader:
        """Wait until a sequence that has ended in the slot has left it, and return the present runner's offloader."""
        await self.until(lambda: not any(each.leaving for each in self.scheduler.running if each.seq_slot == slot))
        assert self.scheduler.offloader
        return self.scheduler.offloader

    async def _receive_results(self) -> None:
        while True:
            result = await self.link.result()
            if isinstance(result, Progress):
                self.watchdog.progressed()
                continue
            if isinstance(result, Transferred):
                self.scheduler.complete_transfer(result)
            else:
                self.experts.update(result.experts)
                for totals, stage_result in zip(self.stage_totals, result.stages, strict=True):
                    totals.update(stage_result)
                self.watchdog.answered(self.scheduler.in_flight[0].step, result.seconds)
                self.scheduler.complete(result)
            if tasks := self._start_masks():
                is_owed = self.scheduler.decode_share.owed_seconds > 0
                await asyncio.wait(tasks, timeout=OWED_MASK_SECONDS if is_owed else MASK_SECONDS)
            self._send_steps()

    async def _watch(self) -> None:
        """Tick the watchdog while steps are in flight, and keep disk transfers going while none is.

        This returns when the engine has fallen asleep.
        """
        while not self.asleep:
            await asyncio.sleep(TICK_SECONDS)
            in_use = self.waiting or self.running or self._holds
            self._idle_seconds = 0.0 if in_use else self._idle_seconds + TICK_SECONDS
            if self.scheduler.in_flight:
                self.watchdog.tick(self.scheduler.in_flight[0].step, TICK_SECONDS)
                continue
            self._send_steps()  # A save to disk may have become due.
            offloader = self.scheduler.offloader
            if offloader and offloader.transferring and not self.scheduler.in_flight:
                # The runner looks for a hung disk at each step, and the watchdog for a hung runner.
                self.link.send(self.scheduler.heartbeat())
            if self.sleep_after is not None and self._idle_seconds > self.sleep_after:
                self._try_to_sleep()

    def _try_to_sleep(self) -> None:
        """Fall asleep if all has been written to disk, and hurry the writes otherwise.

        Nothing here waits, so a request comes either in time to keep the runner, or finds the engine asleep.
        """
        offloader = self.scheduler.offloader
        if offloader and offloader.busy:
            offloader.hurry()
        elif not self.scheduler.in_flight:
            self.asleep = True
            self._restart_totals()
            self.scheduler = self.scheduler.successor(self.ready)

    def _restart_totals(self) -> None:
        self.experts.restart()
        for totals in self.stage_totals:
            totals.experts.restart()

    def _note_work(self) -> None:
        self._idle_seconds = 0.0
        self._work_arrived.set()

    def _end_waits_for_wake(self, error: WakeError | None) -> None:
        for hold in self._holds:
            if not hold.done():
                hold.set_result(error)

    def _start_masks(self) -> list[asyncio.Task]:
        tasks = [asyncio.create_task(self._compute_masks(*each)) for each in self.scheduler.awaiting_masks]
        self.scheduler.awaiting_masks = []
        for task in tasks:
            self.masking.add(task)
            task.add_done_callback(self.masking.discard)
        return tasks

    async def _compute_masks(self, sequence: Sequence, taken: list[int]) -> None:
        """Compute a sequence's next grammar masks on a thread. It sits out the steps meanwhile, and others go on."""
        loop = asyncio.get_running_loop()
        constraint = sequence.generation.phase.constraint
        assert constraint is not None
        try:
            fixed_depth = self.ready.max_drafts if self.ready.always_draft else 0
            drafts = sequence.speculation.drafts[: sequence.speculation.depth or fixed_depth]
            masks = await loop.run_in_executor(self.mask_threads, constraint.advance, taken, drafts)
            sequence.grammar.masks = masks
        except Exception as error:  # Whatever the error is, the request must not wait for ever.
            sequence.generation.end("cancelled", error if isinstance(error, StrataError) else StrataError(repr(error)))
        if not self.scheduler.in_flight:
            self._send_steps()

    def _max_in_flight(self) -> int:
        """The chunks of a prompt overlap in a layer split, so there may be one for each stage."""
        if len(self.ready.stages) <= STEPS_IN_FLIGHT:
            return STEPS_IN_FLIGHT
        samples = any(span.sample for each in self.scheduler.in_flight for span in each.step.spans)
        return STEPS_IN_FLIGHT if samples else len(self.ready.stages)

    def _send_steps(self) -> None:
        while not (self.error or self.asleep) and len(self.scheduler.in_flight) < self._max_in_flight():
            step = self.scheduler.schedule()
            if step is None:
                return
            self.link.send(step)
