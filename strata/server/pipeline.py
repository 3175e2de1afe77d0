"""The runner processes of a layer split, which the engine sees as one runner."""

import asyncio
import logging
import socket
from collections import deque
from contextlib import ExitStack

from msgspec.structs import replace

from strata.errors import RunnerError
from strata.messages import (
    LoadProgress,
    Progress,
    Ready,
    Result,
    RunnerOptions,
    StageResult,
    Step,
    Transfer,
    Transferred,
)
from strata.scheduler.expert_totals import add_up
from strata.server.devices import card_index, showing_only
from strata.server.process import CLOSING_SECONDS, RunnerProcess

log = logging.getLogger(__name__)

Answer = Result | Transferred | Progress


async def spawn_runner(options: RunnerOptions) -> "RunnerProcess | Pipeline":
    """Start the process or the processes that run the model. They begin to load it at once."""
    return await (Pipeline if options.stages else RunnerProcess).spawn(options)


def options_of_stage(options: RunnerOptions, index: int) -> RunnerOptions:
    """Return the options of one stage, whose process sees no other card than its own."""
    stage = options.stages[index]
    if stage.device == "cpu":
        return replace(options, stage=index, device="cpu")
    margins = options.vram_margins
    if len(margins) > 1:
        margins = margins[card_index(stage.device) :][:1]
    return replace(options, stage=index, device="cuda:0", vram=stage.vram, vram_margins=margins)


def join_ready(stages: list[Ready]) -> Ready:
    """Return what the stages offer together. They have agreed on the pages, checkpoints and rows among themselves."""
    first = stages[0]
    base_pages = [each.base_pages for each in stages if each.base_pages is not None]
    return replace(
        stages[-1],  # It samples, drafts, and completes the files on disk.
        device=" + ".join(dict.fromkeys(each.device for each in stages)),
        recurrent=any(each.recurrent for each in stages),
        base_pages=min(base_pages, default=None),
        min_chunk_rows=max(each.min_chunk_rows for each in stages),
        vram_bytes=sum(each.vram_bytes for each in stages),
        images=first.images,
        image_tokens=first.image_tokens,
        image_stages=first.image_stages,
        launch_seconds=sum(each.launch_seconds for each in stages),
        stages=[info for each in stages for info in each.stages],
    )


def join_results(results: list[Result]) -> Result:
    return replace(
        results[-1],
        seconds=sum(each.seconds for each in results),
        idle_seconds=0.0,  # While one stage idles, another is busy.
        experts=add_up([each.experts for each in results]),
        stages=[StageResult(each.seconds, each.experts) for each in results],
    )


def join_transferred(answers: list[Transferred]) -> Transferred:
    return Transferred(
        answers[0].number,
        failed=list(dict.fromkeys(name for each in answers for name in each.failed)),
        missing=list(dict.fromkeys(name for each in answers for name in each.missing)),
        stalled=any(each.stalled for each in answers),
    )


class Pipeline:
    """Sends every Step to all stages, and answers once all of them have."""

    def __init__(self, options: RunnerOptions, stages: list[RunnerProcess]) -> None:
        self.options = options
        self.stages = stages
        self._readers: list[asyncio.Task] = []
        self._answers: asyncio.Queue[Answer | RunnerError] = asyncio.Queue()
        self._results: list[deque[Result]] = [deque() for _ in stages]  # These wait for those of slower stages.
        self._transferred: dict[int, list[Transferred]] = {}  # By the transfer's number.
        # The last stage completes the files of a write, so it gets the transfer once the others have done their shares.
        self._held_writes: dict[int, Transfer] = {}
        self._is_own_step: deque[bool] = deque()  # The last stage owes a result for each. A held write goes in its own.

    @classmethod
    async def spawn(cls, options: RunnerOptions) -> "Pipeline":
        stages: list[RunnerProcess] = []
        try:
            with ExitStack() as sockets:  # Only the stages keep them, so that each notices if a neighbour ends.
                pairs = [socket.socketpair() for _ in options.stages[1:]]
                to_next = [sockets.enter_context(pair[0]) for pair in pairs]
                to_previous = [sockets.enter_context(pair[1]) for pair in pairs]
                for index, neighbours in enumerate(zip([None, *to_previous], [*to_next, None], strict=True)):
                    environment = showing_only(options.stages[index].device)
                    stages.append(await RunnerProcess.spawn(options_of_stage(options, index), neighbours, environment))
        except BaseException:
            await cls(options, stages).close()
            raise
        return cls(options, stages)

    @property
    def load_progress(self) -> LoadProgress:
        """That of the stage which has reported last, since the stages take turns."""
        return max(self.stages, key=lambda stage: stage.progress_at).load_progress

    def pids(self) -> list[int | None]:
        return [pid for stage in self.stages for pid in stage.pids()]

    async def ready(self) -> Ready:
        """Wait until all stages are loaded, or raise the RunnerError of the first that fails."""
        loads = [asyncio.create_task(self._load(index)) for index in range(len(self.stages))]
        try:
            ready = join_ready(await asyncio.gather(*loads))
        finally:
            for load in loads:
                load.cancel()
        self._readers = [asyncio.create_task(self._read(index)) for index in range(len(self.stages))]
        return ready

    def send(self, step: Step) -> None:
        for stage in self.stages[:-1]:
            stage.send(step)
        self._held_writes |= {transfer.number: transfer for transfer in step.transfers if not transfer.load}
        self._is_own_step.append(False)
        self.stages[-1].send(replace(step, transfers=[transfer for transfer in step.transfers if transfer.load]))

    async def result(self) -> Answer:
        answer = await self._answers.get()
        if isinstance(answer, RunnerError):
            raise answer
        return answer

    async def close(self, seconds: float = CLOSING_SECONDS) -> None:
        for reader in self._readers:
            reader.cancel()
        await asyncio.gather(*(stage.close(seconds) for stage in self.stages))
        if self._is_own_step and any(stage.was_stuck for stage in self.stages):
            index = next(index for index, results in enumerate(self._results) if not results)
            log.warning("%s: it was the first stage not to answer its step", self._name_of(index))

    async def _load(self, index: int) -> Ready:
        try:
            return await self.stages[index].ready()
        except RunnerError as error:
            raise self._naming_stage(index, error) from None

    async def _read(self, index: int) -> None:
        try:
            while True:
                self._take(index, await self.stages[index].result())
        except RunnerError as error:
            self._answers.put_nowait(self._naming_stage(index, error))

    def _naming_stage(self, index: int, error: RunnerError) -> RunnerError:
        return RunnerError(f"{self._name_of(index)}: {error}")

    def _name_of(self, index: int) -> str:
        return f"stage {index} ({self.options.stages[index].device})"

    def _take(self, index: int, answer: Answer) -> None:
        if isinstance(answer, Progress):
            self._answers.put_nowait(answer)
        elif isinstance(answer, Transferred):
            self._take_transferred(answer)
        elif index < len(self.stages) - 1 or not self._is_own_step.popleft():
            self._results[index].append(answer)
            if all(self._results):
                self._answers.put_nowait(join_results([results.popleft() for results in self._results]))

    def _take_transferred(self, answer: Transferred) -> None:
        answers = self._transferred.setdefault(answer.number, [])
        answers.append(answer)
        if len(answers) == len(self.stages):
            self._answers.put_nowait(join_transferred(self._transferred.pop(answer.number)))
        elif len(answers) == len(self.stages) - 1 and answer.number in self._held_writes:
            self._is_own_step.append(True)
            self.stages[-1].send(Step([], [], [], transfers=[self._held_writes.pop(answer.number)]))
