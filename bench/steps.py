"""What a step costs on the GPU, with and without drafts, and where its time goes: python bench/steps.py MODEL.gguf

A step with drafts verifies them and makes the next ones. Kernels overlap, so each is charged the time from the end of
the one before it to its own end.
"""

import argparse
import logging
import os
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

from torch.profiler import ProfilerActivity, profile

from strata.messages import Admission, RunnerOptions, Sampling, Span, Step
from strata.runner.build import build
from strata.runner.devices import open_device
from strata.runner.memory.vram import dense_bytes
from strata.runner.runner import Runner
from strata.runner.warmup import compile_kernels, warm_up
from strata.server.process import ALLOCATOR
from strata.util.flags import log_to_stdout
from strata.weights.reader import open_model

PAGES = 64  # for each sequence
PROMPT, SETTLING, STEPS = 8, 60, 120


def read(runner: Runner, streams: int, count: int, ahead: int) -> None:
    samplings = (Sampling(top_k=20, top_p=0.95, seed=random.randrange(2**32)) for _ in range(streams))
    admissions = [Admission(slot, sampling, [], [], []) for slot, sampling in enumerate(samplings)]
    prompts = [random.choices(range(runner.ready.vocab), k=count) for _ in range(streams)]
    pages = [[*range(slot * PAGES, (slot + 1) * PAGES)] for slot in range(streams)]
    spans = [Span(slot, 0, count, prompts[slot], True, pages[slot], num_lookahead=ahead) for slot in range(streams)]
    runner.launch(Step(admissions, [], spans)).outcomes()


def decode(runner: Runner, streams: int, drafts: int) -> tuple[float, Step]:
    """The median seconds of a step, with two in flight as in the server."""
    read(runner, streams, PROMPT, drafts)
    step = Step([], [], [Span(slot, 0, 1 + drafts, [], True, [], drafts, drafts) for slot in range(streams)])
    ends, earlier = [], runner.launch(step)
    for _ in range(SETTLING + STEPS):
        earlier, _ = runner.launch(step), earlier.outcomes()
        ends.append(time.perf_counter())
    earlier.outcomes()
    return statistics.median(b - a for a, b in zip(ends[SETTLING:], ends[SETTLING + 1 :], strict=False)), step


def break_down(run: Callable[[], object]) -> None:
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        run()
    kernels = [each for each in trace.events() if each.device_type.name == "CUDA"]
    kernels.sort(key=lambda each: each.time_range.end)
    kernels = kernels[[each.name for each in kernels].index("feed_tokens") :]
    times, reached, part = defaultdict(list), kernels[0].time_range.start, ""
    for before, kernel in zip(kernels[:1] + kernels, kernels, strict=False):
        name = f"{kernel.name} after {before.name}" if kernel.name in ("matvec", "gemm") else kernel.name
        times[(part + name)[:44]].append(kernel.time_range.end - reached)
        reached, part = kernel.time_range.end, "then " if kernel.name == "accept_tokens" else part
    for name, each in sorted(times.items(), key=lambda item: -sum(item[1])):
        print(f"  {name:44} {len(each):4} x {sum(each) / len(each):7.1f} = {sum(each):7.0f} µs")


def weight_bytes_per_token(runner: Runner, path: Path) -> int:
    """Return the bytes of the dense weights and of the chosen experts, without an MTP block."""
    model = runner.forward.model
    total = dense_bytes(open_model(path), model.blocks, len(model.blocks))
    for layer in model.experts:
        if not layer.in_mtp_block:
            total += layer.top_k * sum(stack.data[0].nbytes for stack in layer.stored)
    return total


def report(runner: Runner, streams: int, drafts: int, name: str, plain: float | None, detailed: bool) -> float:
    seconds, step = decode(runner, streams, drafts)
    print(f"{streams} streams, {name:12} {1000 * seconds:7.3f} ms, {seconds / (plain or seconds):5.3f} plain steps")
    if detailed:
        break_down(lambda: runner.launch(step).outcomes())
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--drafts", type=int, nargs="*", default=[0, 1, 3, 7])
    parser.add_argument("--kernels", action="store_true", help="break down plain steps, those of 3 drafts and prefill")
    parser.add_argument("--vram", type=float)
    parser.add_argument("-t", "--threads", type=int)
    args = parser.parse_args()
    os.environ.update(ALLOCATOR)
    log_to_stdout()
    logging.getLogger("strata").setLevel(logging.DEBUG)
    slots = max(args.streams)
    sizes = {"context": slots * PAGES * 64, "slots": slots, "threads": args.threads, "cache_ram": 0, "vram": args.vram}
    runner = build(RunnerOptions(args.model, **sizes, expert_profile_save="none"), open_device("cuda", None))
    compile_kernels(runner)
    warm_up(runner)
    for streams in args.streams:
        # These make it run as with --mtp 0.
        with patch.multiple(runner.forward, mtp=None, uses_prompt_lookup=False), patch.object(runner, "graphs", {}):
            plain = report(runner, streams, 0, "plain", None, args.kernels)
        if streams == 1:
            gigabytes = weight_bytes_per_token(runner, Path(args.model)) / 1e9
            print(f"a token reads {gigabytes:.2f} GB of weights, at {gigabytes / plain:.0f} GB/s")
        for drafts in (
            each for each in args.drafts if runner.forward.mtp and streams * (1 + each) <= runner.ready.max_decode_rows
        ):
            report(runner, streams, drafts, f"{drafts} drafts", plain, args.kernels and drafts == 3)
    if args.kernels:
        print("a prompt of 4096 tokens")
        break_down(partial(read, runner, 1, 4096, 0))
    runner.experts.save(closing=True)


if __name__ == "__main__":
    main()
