"""GB/s of weights by type, in products of one row and of eight: python bench/quants.py --device cpu --threads 1

A recorded step goes through more copies of a matrix than any cache holds. The figure is that of the best round.
"""

import argparse
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from strata.kernels.cpu.memory import huge_pages
from strata.kernels.interface import Activation, Kernels, Weight
from strata.runner.devices import open_device
from strata.weights.stored import SUPPORTED_TYPES, QuantType

sys.path.append(str(Path(__file__).parents[1]))
from tests.kernels.weights import random_weight

WIDTH, DISTINCT_ROWS, ROWS, TOLERANCE = 4096, 256, (1, 8), 0.02


def products(kernels: Kernels, x: Tensor, weights: list[Weight]) -> Tensor:
    inputs = kernels.activate(x, Activation.IDENTITY)
    for weight in weights:
        out = kernels.linear(inputs, (weight,))
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--types", nargs="+", default=[type.name for type in SUPPORTED_TYPES[3:]])
    parser.add_argument("--outputs", type=int, default=16384, help=f"of a matrix, which has {WIDTH} inputs")
    parser.add_argument("--megabytes", type=int, default=512, help="of weights in a step")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    kernels = open_device(args.device, args.threads)
    x = torch.randn(max(ROWS), WIDTH, generator=torch.Generator().manual_seed(0))
    inputs, repeated = [x[:rows].to(kernels.device) for rows in ROWS], np.arange(args.outputs) % DISTINCT_ROWS
    samples = [random_weight(QuantType[name], DISTINCT_ROWS, WIDTH) for name in args.types]
    matrices = [kernels.place(replace(s, shape=(args.outputs, WIDTH), data=s.data[repeated]))[0] for s in samples]
    room = max(args.megabytes << 20, *(matrix.data.numel() for matrix in matrices))
    memory = torch.from_numpy(huge_pages(room)).to(kernels.device)
    kernels.compile(lambda: [products(kernels, rows, [matrix]) for matrix in matrices for rows in inputs])

    print(
        f"{'GB/s':8} {'bits':>5}", *(f"{f'{rows} rows' if rows > 1 else '1 row':>8}" for rows in ROWS), f"{'error':>7}"
    )
    wrong = []
    for sample, matrix in zip(samples, matrices, strict=True):
        size, expected = sample.data.shape[1] * args.outputs, (x @ torch.tensor(sample.values()).T)[:, repeated]
        count = len(memory) // matrix.data.numel()
        stack = memory[: count * matrix.data.numel()].view(count, *matrix.data.shape).copy_(matrix.data)
        copies, rates, errors = [replace(matrix, data=data) for data in stack], [], []
        for rows in inputs:
            products(kernels, rows, [matrix])  # loads the kernels, which a recording cannot do
            step, seconds = kernels.record(partial(products, kernels, rows, copies)), []
            for _ in range(args.rounds):
                began = time.perf_counter()
                out = step()
                torch.get_device_module(kernels.device).synchronize()
                seconds.append(time.perf_counter() - began)
            rates.append(size * len(copies) / min(seconds) / 1e9)
            errors.append((out.cpu() - expected[: len(rows)]).norm() / expected[: len(rows)].norm())
        name, bits, error = sample.type.name, 8 * size / args.outputs / WIDTH, float(np.max(errors))
        print(f"{name:8} {bits:5.2f}", *(f"{rate:8.1f}" for rate in rates), f"{error:7.4f}", flush=True)
        wrong += [] if error < TOLERANCE else [name]
    if wrong:
        sys.exit(f"wrong results: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
