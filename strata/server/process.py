"""The server's end of the runner process. This module imports no torch."""

import asyncio
import os
import signal
import socket
import sys
import time
from contextlib import suppress

from msgspec import msgpack

from strata.errors import RunnerError
from strata.messages import (
    HEADER,
    Failed,
    LoadProgress,
    Progress,
    Ready,
    Result,
    RunnerOptions,
    Step,
    Transferred,
    frame,
)

CLOSING_SECONDS = 5  # A runner has this long to exit by itself.
STACK_SECONDS = 0.2  # A stuck runner has this long to log its stack before it is killed.
# Otherwise torch's buffers fragment, and take far more VRAM than the plan gives them.
ALLOCATOR = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
DECODER = msgpack.Decoder(LoadProgress | Ready | Result | Transferred | Progress | Failed)

# A stage's sockets to the stage before it and to the next.
Neighbours = tuple[socket.socket | None, socket.socket | None]


class RunnerProcess:
    """A child process that runs the model, and the socket over which it gets steps and returns results."""

    def __init__(
        self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.process = process
        self._reader = reader
        self._writer = writer
        self._started = False
        self.was_stuck = False  # `close` had to kill it.
        self.load_progress = LoadProgress("starting")  # `ready` keeps this up to date.
        self.progress_at = 0.0  # It came at this time.

    @classmethod
    async def spawn(
        cls, options: RunnerOptions, neighbours: Neighbours = (None, None), environment: dict[str, str] | None = None
    ) -> "RunnerProcess":
        """Start a runner, which begins to load the model at once."""
        starting = asyncio.create_task(cls._start(options, neighbours, environment or {}))
        try:
            return await asyncio.shield(starting)
        # The child may exist already, and must be reaped.
        except asyncio.CancelledError:
            runner = await starting
            await runner.close()
            raise
        except OSError as error:
            raise RunnerError(f"the runner process could not be started: {error.strerror}") from None

    @classmethod
    async def _start(
        cls, options: RunnerOptions, neighbours: Neighbours, environment: dict[str, str]
    ) -> "RunnerProcess":
        server_end, runner_end = socket.socketpair()
        with runner_end:
            reader, writer = await asyncio.open_connection(sock=server_end)
            # -P keeps a checkout in the working directory from shadowing the installed package.
            # The runner has a session of its own, so that Ctrl-C goes to the server, which then ends the runner.
            descriptors = [each.fileno() if each else -1 for each in neighbours]
            arguments = map(str, [runner_end.fileno(), os.getpid(), *descriptors])
            command = sys.executable, "-P", "-m", "strata.runner", *arguments
            process = await asyncio.create_subprocess_exec(
                *command,
                pass_fds=[each.fileno() for each in (runner_end, *neighbours) if each],
                start_new_session=True,
                env=ALLOCATOR | dict(os.environ) | environment,
            )
        writer.write(frame(options))
        return cls(process, reader, writer)

    def pids(self) -> list[int | None]:
        """Return the process's id, or None in its place once it has ended and the id may be another program's."""
        return [self.process.pid if self.process.returncode is None else None]

    async def ready(self) -> Ready:
        """Wait until the model is loaded, or raise RunnerError."""
        message = await self._receive()
        while isinstance(message, LoadProgress | Progress):  # The steps of the warm-up may be slow too.
            if isinstance(message, LoadProgress):
                self.load_progress = message
                self.progress_at = time.monotonic()
            message = await self._receive()
        assert isinstance(message, Ready)
        self._started = True
        return message

    def send(self, step: Step) -> None:
        # If it is closing, `result` is about to tell why.
        if not self._writer.is_closing():
            self._writer.write(frame(step))

    async def result(self) -> Result | Transferred | Progress:
        """Wait for the next result of a step or a disk transfer, or for a sign of progress, or raise RunnerError."""
        message = await self._receive()
        assert not isinstance(message, LoadProgress | Ready)
        return message

    async def close(self, seconds: float = CLOSING_SECONDS) -> None:
        """End the runner, and kill it if it does not exit within `seconds`."""
        self._writer.transport.abort()
        # A runner that has served saves its expert profile first.
        with suppress(TimeoutError):
            await asyncio.wait_for(self.process.wait(), seconds if self._started else 0)
        with suppress(ProcessLookupError):
            if self._started:
                self.process.send_signal(signal.SIGUSR1)  # It logs where it is stuck.
                self.was_stuck = True
                await asyncio.sleep(STACK_SECONDS)
            self.process.kill()
        await self.process.wait()

    async def _receive(self) -> LoadProgress | Ready | Result | Transferred | Progress:
        try:
            (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            message = DECODER.decode(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            status = await self.process.wait()
            cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            if status == -signal.SIGKILL:
                cause += ", as happens when the machine runs out of RAM"
            raise RunnerError(f"the runner process {cause}") from None
        if isinstance(message, Failed):
            raise RunnerError(message.reason)
        return message
