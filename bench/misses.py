"""How fast the CPU computes the experts that the GPU lacks: python bench/misses.py --threads 6 16

This script plays the GPU by spinning on the mailbox, so it takes one core beside the threads.
"""

import argparse
import statistics
import time
from dataclasses import fields
from itertools import product

import gguf
import numpy as np
import torch

from strata.experts.dispatcher import Dispatcher, RoutedLayer
from strata.experts.division import PoolDivision
from strata.experts.placement import Placement
from strata.kernels.cpu import CpuKernels
from strata.kernels.cpu.memory import WeightMemory
from strata.kernels.mailbox import ROUTE, Mailbox
from strata.kernels.specs import RELU2, SWIGLU, ActivationSpec
from strata.kernels.types import ExpertWeights, Weight
from strata.weights.stored import QuantType

# A model is its experts, top_k, hidden size, inner size, activation and down type, and requests as (rows, misses).
MODELS = {
    "qwen36": (
        (256, 8, 2048, 512, SWIGLU, QuantType.Q5_K),
        [(1, 1), (1, 2), (1, 3), (8, 10), (8, 30), (1024, 128)],
    ),
    "nemotron": (
        (512, 22, 1024, 2688, RELU2, QuantType.Q5_0),
        [(1, 3), (1, 10), (8, 30), (8, 70), (1024, 256)],
    ),
}
PAUSE = 50e-6  # These seconds between requests stand for the rest of a layer.


def stack(type: QuantType, count: int, outputs: int, width: int) -> Weight:
    """Return random experts. Any two of their bytes are a small, normal float16."""
    values, size = gguf.GGML_QUANT_SIZES[type]
    one = np.random.default_rng(0).integers(0x08, 0x18, (outputs, width // values * size), np.uint8)
    data = WeightMemory().take(count * one.size).reshape(count, *one.shape)
    data[:] = one
    return Weight(type, width, torch.from_numpy(data))


def make_layer(count: int, width: int, inner: int, activation: ActivationSpec, down: QuantType) -> ExpertWeights:
    gate = stack(QuantType.Q4_K, count, inner, width) if activation.gated else None
    return ExpertWeights(gate, stack(QuantType.Q4_K, count, inner, width), stack(down, count, width, inner), activation)


def make_mailbox() -> Mailbox:
    size = 1024 * 2048
    ints = {field.name: torch.zeros(size, dtype=torch.int32) for field in fields(Mailbox)}
    return Mailbox(**ints | {name: torch.randn(size) for name in ("weights", "x", "out")})


def measure(
    dispatcher: Dispatcher, mailbox: Mailbox, shape: tuple[int, int, int], rows: int, misses: int, seconds: float
) -> tuple[float, float]:
    """Return the median times until the plan and until the result.

    In a batch, every fourth miss has a second row. In a prefill chunk, each has its fair share of the rows.
    """
    layers, count, used = shape
    rng = np.random.default_rng(0)
    plans = []
    results = []
    asked, planned, done = (memoryview(flag.numpy()) for flag in (mailbox.asked, mailbox.planned, mailbox.done))
    request = mailbox.request.numpy()[:4]
    ids = mailbox.ids.numpy()[: rows * used].reshape(rows, used)
    each = 1 + (np.arange(misses) % 4 == 3) * (rows > 1) if rows <= 8 else rows * used // count
    order = np.repeat(np.arange(misses), each)
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        ids[:] = -1
        ids.T.flat[: len(order)] = rng.choice(count, misses, replace=False)[order]
        request[:] = ROUTE, len(plans) % layers, rows, 0
        while time.perf_counter() < start + PAUSE:
            pass
        start = time.perf_counter()
        asked[0] += 1
        for flag, times in (planned, plans), (done, results):
            while flag[0] != asked[0]:
                if time.perf_counter() > start + 5:
                    raise SystemExit(dispatcher.error() or "the dispatcher does not answer")
            times.append(time.perf_counter() - start)
    return statistics.median(plans), statistics.median(results)


def run(name: str, options: argparse.Namespace) -> None:
    (count, used, *sizes), requests = MODELS[name]
    layers = [make_layer(count, *sizes)]
    size = sum(weight.data.numel() for weight in (layers[0].gate, layers[0].up, layers[0].down) if weight)
    layers += [make_layer(count, *sizes) for _ in range(round(options.gb * 1e9 / size) - 1)]
    for threads, isa in product(options.threads, options.isa):
        mailbox = make_mailbox()
        placement = Placement([(count, 0)] * len(layers), [PoolDivision(0, 0, 0, 0)])
        dispatcher = Dispatcher(
            CpuKernels(threads, isa), [RoutedLayer(layer, used) for layer in layers], placement, mailbox
        )
        dispatcher.wake()
        for rows, misses in requests:
            plan, result = measure(dispatcher, mailbox, (len(layers), count, used), rows, misses, options.seconds)
            rate = misses * size / count / result / 1e9
            print(f"{name:9}{threads:8}{rows:6}{misses:8}{plan * 1e6:9.1f}{result * 1e6:11.0f}{rate:7.1f}", flush=True)
        dispatcher.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[6, 16])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--gb", type=float, default=2, help="of experts for each model, in whole layers")
    parser.add_argument("--seconds", type=float, default=0.2, help="for each kind of request")
    parser.add_argument("--isa", nargs="+", default=[None])
    options = parser.parse_args()
    print("model     threads  rows  misses  plan µs  result µs   GB/s")
    for name in options.models:
        run(name, options)


if __name__ == "__main__":
    main()
