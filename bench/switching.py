"""What it costs a card to switch between two stages of a layer split: python bench/switching.py [--device cuda:0]

Two processes pass a residual back and forth through the rings that stages use, and each runs one small kernel on it.
The card must switch only if both are on it. So the switching is what a round trip takes then, beyond what each
process adds when it has the card alone. Take it off the time that split.py says a split on one card adds to a step.
"""

import argparse
import multiprocessing
import statistics
import time
from multiprocessing.connection import Connection

import torch

from strata.runner.handover import SharedRing

WARM_UP_TRIPS = 200
TRIPS = 2000


def read(ring: SharedRing, residual: torch.Tensor) -> None:
    ring.start_read(residual)
    ring.finish_read()


def stage(device_name: str, width: int, previous: Connection, following: Connection, report: Connection | None) -> None:
    """Take part in the round trips. The stage that has `report` begins each, and reports their median in ms."""
    torch.set_num_threads(1)
    device = torch.device(device_name)
    residual = torch.zeros(width, device=device)
    outgoing = SharedRing.create(following, device)
    incoming = SharedRing.accept(previous, device)
    seconds = []
    for _ in range(WARM_UP_TRIPS + TRIPS):
        began = time.perf_counter()
        if not report:
            read(incoming, residual)
        residual += 1
        outgoing.write(residual)
        if report:
            read(incoming, residual)
        seconds.append(time.perf_counter() - began)
    outgoing.wait_until_unread(0)
    if report:
        assert residual.eq(2 * len(seconds)).all(), "a stage missed a trip"
        report.send(1000 * statistics.median(seconds[WARM_UP_TRIPS:]))


def round_trip_ms(first: str, second: str, width: int) -> float:
    context = multiprocessing.get_context("spawn")
    to_second, from_first = context.Pipe()
    to_first, from_second = context.Pipe()
    result, report = context.Pipe()
    stages = [
        context.Process(target=stage, args=(first, width, from_second, to_second, report)),
        context.Process(target=stage, args=(second, width, from_first, to_first, None)),
    ]
    for process in stages:
        process.start()
    # With these closed, a stage that fails ends the other one and this wait.
    for connection in (to_second, from_first, to_first, from_second, report):
        connection.close()
    milliseconds = result.recv()
    for process in stages:
        process.join()
    return milliseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda:0", help="with cpu, there is no switching, and the noise shows")
    parser.add_argument("--width", type=int, default=16384, help="floats in the residual; the default is deepseek4's")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    cases = [("cpu", "cpu"), (args.device, "cpu"), (args.device, args.device)]
    rounds = [[round_trip_ms(first, second, args.width) for first, second in cases] for _ in range(args.rounds)]
    neither, one, both = map(statistics.median, zip(*rounds, strict=True))
    print(f"a round trip with neither process on {args.device}: {neither:.3f} ms, one: {one:.3f}, both: {both:.3f}")
    without_switching = neither + 2 * (one - neither)
    print(f"switching takes {both - without_switching:.3f} ms of it")


if __name__ == "__main__":
    main()
