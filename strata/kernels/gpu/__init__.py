"""The GPU back end, in Triton."""

from strata.kernels.gpu.backend import GpuKernels

__all__ = ["GpuKernels"]
