"""The runner process: Steps in, Results out, until the server closes the socket."""

import gc
import select
import socket
import sys
import time
from collections import deque
from typing import TypeVar

import torch
from msgspec import msgpack

from strata.errors import StrataError
from strata.messages import Failed, Result, RunnerOptions, Step
from strata.runner.devices import open_device
from strata.runner.outputs import Outputs
from strata.runner.runner import Runner
from strata.runner.wire import HEADER, frame

POLL_SECONDS = 5e-5
M = TypeVar("M")


def read(link: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        piece = link.recv(size - len(data))
        if not piece:
            raise ConnectionResetError
        data += piece
    return data


def receive(link: socket.socket, type: type[M]) -> M:
    return msgpack.decode(read(link, *HEADER.unpack(read(link, HEADER.size))), type=type)


def serve(link: socket.socket, runner: Runner) -> None:
    """Launches each Step as soon as it comes, even while the one before is running."""
    launched: deque[tuple[Outputs, float]] = deque()
    last_finish = 0.0
    while True:
        if launched and launched[0][0].arrived():
            outputs, began = launched.popleft()
            began, last_finish = max(began, last_finish), time.perf_counter()
            link.sendall(frame(Result(outputs.tokens(), last_finish - began)))
        elif not launched or select.select([link], [], [], POLL_SECONDS)[0]:
            step, began = receive(link, Step), time.perf_counter()
            launched.append((runner.launch(step), began))


def run(link: socket.socket) -> None:
    try:
        options = receive(link, RunnerOptions)
        runner = Runner(options, open_device(options.device, options.threads))
        runner.warm_up()
        gc.freeze()  # a full collection over torch's objects would stall the streams
        link.sendall(frame(runner.ready))
        serve(link, runner)
    except StrataError as error:
        link.sendall(frame(Failed(str(error))))
    except torch.OutOfMemoryError:
        link.sendall(frame(Failed("the GPU is out of memory: use a smaller file, lower -c or -np, or --device cpu")))
    except MemoryError:
        link.sendall(frame(Failed("there is not enough RAM: use a smaller file, or lower -c, -np or --cache-ram")))


if __name__ == "__main__":
    try:
        run(socket.socket(fileno=int(sys.argv[1])))
    except ConnectionError:
        sys.exit()
