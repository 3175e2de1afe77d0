"""From --device and --threads to a back end."""

import re

import torch

from strata.errors import StrataError
from strata.kernels.interface import Kernels


def open_device(name: str, threads: int | None) -> Kernels:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        from strata.kernels.cpu import CpuKernels

        kernels = CpuKernels(threads or torch.get_num_threads())
        torch.set_num_threads(1)  # its own pool would spin on the same cores
        return kernels
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if not match or int(match[1] or 0) >= torch.cuda.device_count():
        raise StrataError(
            f"there is no device {name!r}: torch {torch.__version__} sees {torch.cuda.device_count()} GPUs"
        )
    from strata.kernels.gpu import GpuKernels

    device = torch.device("cuda", int(match[1] or 0))
    torch.cuda.set_device(device)  # Triton launches on the current one
    return GpuKernels(device)
