"""Compiles what a server would at start, without a GPU: python tests/kernels/architectures.py ARCH MODEL.gguf...

Prints each kernel's shared memory as JSON. To save time it compiles only a kernel's first use, which has most rows.
"""

import contextlib
import json
import sys

import torch
import triton

from strata.kernels.gpu import GpuKernels
from strata.kernels.gpu.blocks import Keys
from strata.kernels.gpu.choices import Cell, Matrix, candidates
from strata.kernels.gpu.offline import compile_for
from strata.messages import RunnerOptions
from strata.runner.runner import Runner


class Compiled(Exception):
    """The rest of a warm-up needs a GPU."""


def main(arch, models):
    compile_for(arch)
    kernels, shared = GpuKernels(torch.device("cpu")), {}
    kernels.launch.mode, run = "compile", triton.JITFunction.run

    def first_use(kernel, *args, **options):
        name = kernel.fn.__name__ + " F32" * any(isinstance(arg, str) and arg == "F32" for arg in args)
        name += " all blocks" * any(isinstance(arg, Keys) and arg.most == 0 for arg in args)
        if name not in shared:
            shared[name] = run(kernel, *args, **options).metadata.shared

    def compile(steps):
        steps()
        raise Compiled

    triton.JITFunction.run, kernels.compile = first_use, compile
    for model in models:
        runner = Runner(RunnerOptions(model=model, slots=2, context=1024, expert_share=0.5, threads=1), kernels)
        head = Cell(arch, Matrix.of(runner.model.head[0]), 2)
        kernels.tiles.cells = {head: candidates(head)[-1]}  # on tensor cores, where there are any
        runner.on_gpu = True
        with contextlib.suppress(Compiled):
            runner.warm_up()
    print(json.dumps(shared))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
