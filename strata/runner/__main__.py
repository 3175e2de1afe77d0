"""The runner process. It answers Steps with Results until the server closes the socket.

Its arguments are the descriptor of that socket, the server's process id, and the descriptors of the sockets to the
stage before it and to the next. Each of those is -1 if there is no such stage.
"""

import ctypes
import faulthandler
import gc
import logging
import os
import select
import signal
import socket
import sys
import threading
from collections import deque
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import TypeVar

import torch
from msgspec import msgpack

from strata.errors import StrataError
from strata.experts.progress import REPORT_SHARE
from strata.messages import HEADER, Failed, LoadProgress, Progress, Result, RunnerOptions, Step, Transferred, frame
from strata.runner.build import allocate, connect, load, plan_memory
from strata.runner.devices import open_device
from strata.runner.heartbeat import start_heartbeat
from strata.runner.outputs import Moment, Outputs, now, seconds_between
from strata.runner.peers import ALONE, Peers
from strata.runner.runner import Runner
from strata.runner.warmup import compile_kernels, warm_up
from strata.util.flags import log_to_file, log_to_stdout, prefix_log

IDLE_SECONDS = 2.0
GRACE_SECONDS = 5.0
# While a step runs, the loop looks at it every tenth of the last step's time, within these bounds.
MIN_POLL_SECONDS = 5e-5
MAX_POLL_SECONDS = 1e-3
PR_SET_PDEATHSIG = 1
LOST = ConnectionError, EOFError  # The server or another stage has closed its socket.

Message = TypeVar("Message")


def read(link: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        piece = link.recv(size - len(data))
        if not piece:
            raise ConnectionResetError
        data += piece
    return data


def receive(link: socket.socket, type: type[Message]) -> Message:
    (size,) = HEADER.unpack(read(link, HEADER.size))
    return msgpack.decode(read(link, size), type=type)


def serve(link: socket.socket, runner: Runner) -> None:
    """Launch each Step as soon as it comes, even while the one before is running."""
    launched: deque[tuple[Outputs, Moment]] = deque()
    last_end = now(runner.kernels.device)
    poll_seconds = MIN_POLL_SECONDS
    sending = threading.Lock()

    def answer(message: Result | Transferred | Progress) -> None:
        with sending:
            link.sendall(frame(message))

    def has_message(timeout: float) -> bool:
        readable, _, _ = select.select([link], [], [], timeout)
        return bool(readable)

    def beat() -> None:
        with suppress(OSError):  # The main loop notices a closed socket.
            answer(Progress())

    start_heartbeat(runner.progress, beat)
    if runner.disk:
        runner.disk.report = answer
    while True:
        if launched and launched[0][0].arrived():
            outputs, began = launched.popleft()
            seconds = outputs.seconds_since(began)
            answer(outputs.result(seconds, runner.experts.stats(), idle_seconds=seconds_between(last_end, began)))
            last_end = outputs.end
            poll_seconds = min(max(seconds / 10, MIN_POLL_SECONDS), MAX_POLL_SECONDS)
        elif has_message(poll_seconds if launched else IDLE_SECONDS):
            step = receive(link, Step)
            began = now(runner.kernels.device)
            launched.append((runner.launch(step), began))
        elif not launched:
            runner.experts.save(closing=False)


def begin_activity(link: socket.socket, activity: str) -> None:
    """Tell the server that a part of the load begins, and from now on each percent of it that is done."""
    percent_sent = None

    def report_share(share: float) -> None:
        nonlocal percent_sent
        percent = int(100 * share)
        if percent != percent_sent:
            percent_sent = percent
            link.sendall(frame(LoadProgress(activity, percent / 100)))

    REPORT_SHARE.set(report_share)
    link.sendall(frame(LoadProgress(activity)))


def start_and_serve(link: socket.socket, peers: Peers) -> None:
    options = receive(link, RunnerOptions)
    if options.log_file:
        with suppress(OSError):  # If the file's folder has gone since the server started, stdout still has the log.
            log_to_file(options.log_file)
    if options.stages:
        prefix_log(f"stage {options.stage}: ")
    begin_activity(link, "loading weights")
    loaded = load(options, open_device(options.device, options.threads), peers)
    begin_activity(link, "planning memory")
    plan, ready = plan_memory(loaded, server_pid=os.getppid())
    if options.plan_only:
        link.sendall(frame(ready))
        return
    begin_activity(link, "loading experts")  # Those that never move are loaded now, and the others below.
    runner = allocate(loaded, plan, ready)
    # Each of these takes all cores, or times them, so the stages of a layer split take turns.
    for activity, work in (
        ("compiling kernels", partial(compile_kernels, runner)),
        ("loading experts", runner.experts.load),
        ("warming up", partial(warm_up, runner)),
    ):
        with peers.in_turn():
            begin_activity(link, activity)
            work()
    connect(runner, peers)
    gc.collect()  # Frozen garbage that held a tensor would keep the workspace lent for good.
    gc.freeze()  # A full collection over torch's objects would stall all requests.
    link.sendall(frame(runner.ready))
    with suppress(*LOST):
        serve(link, runner)
    runner.experts.save(closing=True)
    runner.log_block_hit_rate()


def wait_until_closed(link: socket.socket) -> None:
    """Wait a while for the server to end this process. If another stage has failed, it then hears of that one first."""
    link.settimeout(GRACE_SECONDS)
    with suppress(ConnectionError, TimeoutError):
        while link.recv(1 << 16):
            pass


def run(link: socket.socket, peers: Peers) -> None:
    try:
        with suppress(*LOST):
            start_and_serve(link, peers)
        wait_until_closed(link)
        os._exit(0)  # This is quicker than unpinning and unmapping tens of gigabytes.
    except StrataError as error:
        link.sendall(frame(Failed(str(error))))
    except torch.OutOfMemoryError:
        link.sendall(frame(Failed("the GPU is out of memory: if other programs use it too, set --vram")))
    except MemoryError:
        link.sendall(frame(Failed("there is not enough RAM: use a smaller file, or lower -c, -np or --cache-ram")))
    except Exception as error:  # It is most likely CUDA's, after which nothing in this process can be trusted.
        logging.getLogger("strata").exception("the runner process failed")
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        link.sendall(frame(Failed(f"the runner process failed with {cause}")))
        os._exit(1)


def die_with(server: int) -> None:
    """Have the kernel kill this process when the server ends, even while it is loading or hung."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != server:
        sys.exit()


def inherited_socket(descriptor: int) -> socket.socket:
    """Return the socket under a low number. A busy server passes one above 1,023, which `select` does not take."""
    with socket.socket(fileno=descriptor) as inherited:
        return inherited.dup()


def inherited_peers(descriptors: list[int]) -> Peers:
    connections = [Connection(descriptor) if descriptor >= 0 else None for descriptor in descriptors]
    return Peers(*connections) if any(connections) else ALONE


if __name__ == "__main__":
    die_with(int(sys.argv[2]))
    log_to_stdout()
    faulthandler.enable(sys.stdout)
    faulthandler.register(signal.SIGUSR1, sys.stdout)
    try:
        run(inherited_socket(int(sys.argv[1])), inherited_peers([int(word) for word in sys.argv[3:]]))
    except ConnectionError:
        sys.exit()
