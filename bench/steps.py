"""Where a step's time goes on the GPU, kernel by kernel: python bench/steps.py MODEL.gguf

Kernels overlap, so each is charged the time from the end of the one before it to its own end.
"""

import argparse
import logging
import os
import random
from collections import defaultdict

from torch.profiler import ProfilerActivity, profile

from strata.flags import log_to_stdout
from strata.messages import Admission, RunnerOptions, Sampling, Span, Step
from strata.runner.devices import open_device
from strata.runner.process import ALLOCATOR
from strata.runner.runner import Runner

PAGES = 64  # for each sequence


def step(runner: Runner, streams: int, start: int, count: int, sampling: Sampling) -> None:
    admissions = [Admission(slot, sampling, [], [], []) for slot in range(streams)]
    spans = [
        Span(
            slot,
            start,
            count,
            random.choices(range(runner.ready.vocab), k=count),
            True,
            [*range(slot * PAGES, (slot + 1) * PAGES)],
        )
        for slot in range(streams)
    ]
    runner.launch(Step(admissions, [], spans)).tokens()


def report(runner: Runner, streams: int, start: int, count: int, sampling: Sampling) -> None:
    for _ in range(1 if count > 1 else 200 // streams):  # lets the expert slots settle
        step(runner, streams, start, count, sampling)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        step(runner, streams, start, count, sampling)
    kernels = sorted(
        (each for each in trace.events() if each.device_type.name == "CUDA"), key=lambda each: each.time_range.end
    )
    names = [each.name for each in kernels]
    kernels = kernels[names.index("feed") : names.index("commit") + 1]
    times, reached = defaultdict(list), kernels[0].time_range.start
    for before, kernel in zip(kernels[:1] + kernels, kernels, strict=False):
        name = f"{kernel.name} after {before.name}" if kernel.name in ("matvec", "gemm") else kernel.name
        times[name[:40]].append(kernel.time_range.end - reached)
        reached = kernel.time_range.end
    print(f"\n{streams} x {count} rows from {start}: {sum(map(sum, times.values())):.0f} µs")
    for name, each in sorted(times.items(), key=lambda item: -sum(item[1])):
        print(f"  {name:40} {len(each):4} x {sum(each) / len(each):7.1f} = {sum(each):7.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--vram", type=float)
    parser.add_argument("-t", "--threads", type=int)
    args = parser.parse_args()
    os.environ.update(ALLOCATOR)
    log_to_stdout()
    logging.getLogger("strata").setLevel(logging.DEBUG)
    slots = max(args.streams)
    options = RunnerOptions(
        args.model,
        context=slots * PAGES * 64,
        slots=slots,
        threads=args.threads,
        cache_ram=0,
        vram=args.vram,
        expert_profile_save="none",
    )
    runner = Runner(options, open_device("cuda", None))
    runner.warm_up()
    for streams in args.streams:
        report(runner, streams, 200, 1, Sampling(top_k=20, top_p=0.95))
    report(runner, 1, 0, 4096, Sampling())
    runner.save(closing=True)


if __name__ == "__main__":
    main()
