"""The native CPU back end. docs/cpu.md says how it works."""

from strata.kernels.cpu.kernels import CpuKernels, instruction_sets

__all__ = ["CpuKernels", "instruction_sets"]
