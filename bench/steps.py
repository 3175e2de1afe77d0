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
import timeit
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

from torch.profiler import ProfilerActivity, profile

from strata.kernels.types import PAGE_TOKENS
from strata.messages import Admission, RunnerOptions, Sampling, Span, Step
from strata.runner.build import build
from strata.runner.devices import open_device
from strata.runner.memory.vram import dense_bytes
from strata.runner.runner import Runner
from strata.runner.warmup import compile_kernels, warm_up
from strata.server.process import ALLOCATOR
from strata.util.flags import log_to_stdout
from strata.weights.reader import open_model

PAGES = 64  # Each sequence gets so many.
PROMPT = 8
LONG_PROMPT = 4096
SETTLING_STEPS = 60
TIMED_STEPS = 120
TIMED_PROMPTS = 5
PROFILED_STEPS = 8


def prefill(runner: Runner, streams: int, tokens: int, drafts: int) -> None:
    """Start so many sequences with random prompts, and make their first drafts."""
    admissions = []
    spans = []
    for slot in range(streams):
        sampling = Sampling(top_k=20, top_p=0.95, seed=random.randrange(2**32))
        admissions.append(Admission(slot, sampling, [], [], []))
        prompt = random.choices(range(runner.ready.vocab), k=tokens)
        pages = list(range(slot * PAGES, (slot + 1) * PAGES))
        spans.append(Span(slot, 0, tokens, prompt, True, pages, num_lookahead=drafts))
    runner.launch(Step(admissions, [], spans, page_limit=streams * PAGES)).outcomes()


def decode(runner: Runner, streams: int, drafts: int) -> tuple[float, Step]:
    """Return the median seconds of a step, and that step."""
    prefill(runner, streams, PROMPT, drafts)
    step = Step([], [], [Span(slot, 0, 1 + drafts, [], True, [], drafts, drafts) for slot in range(streams)])
    ends = run_steps(runner, step, SETTLING_STEPS + TIMED_STEPS)
    return statistics.median(end - start for start, end in pairwise(ends[SETTLING_STEPS:])), step


def run_steps(runner: Runner, step: Step, count: int) -> list[float]:
    """Run so many steps and one more, with two in flight as in the server. Return when each but the last ended."""
    ends = []
    earlier = runner.launch(step)
    for _ in range(count):
        later = runner.launch(step)
        earlier.outcomes()
        ends.append(time.perf_counter())
        earlier = later
    earlier.outcomes()
    return ends


def break_down(run: Callable[[], object], steps: int = 1) -> None:
    """Print each kernel's mean time in the last `steps` that `run` launches. Those after the sampler come apart."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        run()
    kernels = [each for each in trace.events() if each.device_type.name == "CUDA"]
    kernels.sort(key=lambda each: each.time_range.end)
    names = [each.name for each in kernels]
    # The drafter feeds tokens too, so a step starts at the last feed before its sampler.
    landmarks = [index for index, name in enumerate(names) if name in ("feed_tokens", "accept_tokens")]
    step_starts = [index for index, after in pairwise(landmarks) if names[after] == "accept_tokens"]
    first = step_starts[-steps]
    times = defaultdict(list)
    reached = kernels[first].time_range.start
    part = ""
    for index, kernel in enumerate(kernels[first:], first):
        if index in step_starts:
            part = ""
        name = f"{kernel.name} after {names[index - 1]}" if kernel.name in ("matvec", "gemm") else kernel.name
        times[(part + name)[:44]].append(kernel.time_range.end - reached)
        reached = kernel.time_range.end
        if kernel.name == "accept_tokens":
            part = "then "
    for name, each in sorted(times.items(), key=lambda item: -sum(item[1])):
        print(f"  {name:44} {len(each) / steps:4.0f} x {statistics.mean(each):7.1f} = {sum(each) / steps:7.0f} µs")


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
        break_down(partial(run_steps, runner, step, PROFILED_STEPS), PROFILED_STEPS)
    return seconds


def report_prompt(runner: Runner, tokens: int, detailed: bool) -> None:
    read_prompt = partial(prefill, runner, 1, tokens, 0)
    seconds = statistics.median(timeit.repeat(read_prompt, number=1, repeat=TIMED_PROMPTS))
    print(f"a prompt of {tokens} tokens: {1000 * seconds:.1f} ms")
    if detailed:
        break_down(read_prompt)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--drafts", type=int, nargs="*", default=[0, 1, 3, 7])
    parser.add_argument("--kernels", action="store_true", help="break down plain steps, those of 3 drafts and prefill")
    parser.add_argument("--prompt", type=int, metavar="N", help=f"time a step of N prompt tokens, up to {LONG_PROMPT}")
    parser.add_argument("--device", default="cuda", help="with cpu, --kernels cannot be used")
    parser.add_argument("--vram", type=float)
    parser.add_argument("-t", "--threads", type=int)
    args = parser.parse_args()
    os.environ.update(ALLOCATOR)
    log_to_stdout()
    logging.getLogger("strata").setLevel(logging.DEBUG)
    slots = max(args.streams)
    options = RunnerOptions(
        args.model,
        context=slots * PAGES * PAGE_TOKENS,
        slots=slots,
        threads=args.threads,
        cache_ram=0,
        vram=args.vram,
        expert_profile_save="none",
    )
    runner = build(options, open_device(args.device, args.threads))
    compile_kernels(runner)
    warm_up(runner)
    for streams in args.streams:
        # These make it run as with --mtp 0.
        with patch.multiple(runner.forward, mtp=None, uses_prompt_lookup=False), patch.object(runner, "graphs", {}):
            plain = report(runner, streams, 0, "plain", None, args.kernels)
        if streams == 1:
            gigabytes = weight_bytes_per_token(runner, Path(args.model)) / 1e9
            print(f"a token reads {gigabytes:.2f} GB of weights, at {gigabytes / plain:.0f} GB/s")
        for drafts in args.drafts:
            if runner.forward.mtp and streams * (1 + drafts) <= runner.ready.max_decode_rows:
                report(runner, streams, drafts, f"{drafts} drafts", plain, args.kernels and drafts == 3)
    if args.kernels or args.prompt:
        report_prompt(runner, args.prompt or LONG_PROMPT, args.kernels)
    runner.experts.save(closing=True)


if __name__ == "__main__":
    main()
