"""Cards that people own, and a way to run the code that they would be given on a newer one."""

import re
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import compiler

from strata.kernels.card import Card

KIB, MIB = 1 << 10, 1 << 20
# Shared memory is from the CUDA programming guide's table of compute capabilities, and the rest from data sheets.
CARDS = {
    75: Card(75, multiprocessors=68, shared_bytes=64 * KIB, l2_bytes=5632 * KIB),  # RTX 2080 Ti
    86: Card(86, multiprocessors=28, shared_bytes=99 * KIB, l2_bytes=3 * MIB),  # RTX 3060
    89: Card(89, multiprocessors=34, shared_bytes=99 * KIB, l2_bytes=32 * MIB),  # RTX 4060 Ti
    90: Card(90, multiprocessors=132, shared_bytes=227 * KIB, l2_bytes=50 * MIB),  # H100
    120: Card(120, multiprocessors=48, shared_bytes=99 * KIB, l2_bytes=48 * MIB),  # RTX 5070
}


def unpaired(match):
    """Spell one of Blackwell's operations on two floats as two plain ones, which round alike."""
    operation, result, *inputs = match[1], *match[2].split(",")
    lines = [".reg .b64 pair; .reg .b32 low<4>, high<4>;"]
    for index, operand in enumerate(inputs, 1):
        lines.append(f"mov.b64 pair, {operand}; mov.b64 {{low{index}, high{index}}}, pair;")
    for half in ("low", "high"):
        lines.append(f"{operation}.f32 " + ", ".join(f"{half}{index}" for index in range(1 + len(inputs))) + ";")
    return "{" + " ".join(lines) + f" mov.b64 {result}, {{low0, high0}}; }}"


def widened(match):
    """Spell one of Blackwell's operations on halves and a float with conversions, which are exact."""
    operation, half_type, (result, *halves, last) = match[1], match[2], match[3].split(",")
    lines = [".reg .f32 wide<2>;", *(f"cvt.f32.{half_type} wide{i}, {half};" for i, half in enumerate(halves))]
    operands = [result, *(f"wide{i}" for i in range(len(halves))), last]
    return "{" + " ".join(lines) + f" {operation}.f32 {', '.join(operands)}; }}"


def for_hopper(ptx):
    """Rewrite Blackwell's PTX without the few instructions that Hopper lacks."""
    ptx = re.sub(r"\.target sm_\w+", ".target sm_90a", ptx)
    ptx = re.sub(r"(\w+(?:\.rn)?(?:\.ftz)?)\.f32x2\s+([^;]+);", unpaired, ptx)
    ptx = re.sub(r"\b((?:add|sub|fma)(?:\.rn)?)\.f32\.(b?f16)\s+([^;]+);", widened, ptx)
    three_inputs = r"((?:max|min)(?:\.\w+)*\.f32)\s+([^,;]+),([^,;]+),([^,;]+),([^,;]+);"
    return re.sub(three_inputs, r"{ .reg .b32 first; \1 first, \3, \4; \1 \2, first, \5; }", ptx)


def pretend_to_be(card):
    """Make this process compile PTX for `card` and hold its limits. Only the last stage assembles for the real GPU."""
    driver = triton.runtime.driver.active
    real = compiler.CUDABackend(driver.get_current_target())
    make_cubin = compiler.CUDABackend.make_cubin
    ptxas = compiler.get_ptxas(real.target.arch)

    def assemble(backend, ptx, metadata, options, arch):
        assert metadata["shared"] <= card.shared_bytes, f"{metadata['name']} needs {metadata['shared']} shared bytes"
        if card.arch > real.target.arch:  # An older target stays, so that instructions which it lacks are refused.
            ptx = for_hopper(ptx)
        return make_cubin(real, ptx, metadata, options, real.target.arch)

    Card.of = classmethod(lambda cls, device: card)
    driver.get_current_target = lambda: GPUTarget("cuda", card.arch, 32)
    compiler.CUDABackend.make_cubin = assemble
    compiler.get_ptxas = lambda arch: ptxas
    # These binaries must not be mistaken for the card's own. A worker of pytest-xdist has inherited the folder.
    folder = f"as-sm_{card.arch}"
    if Path(triton.knobs.cache.dir).name != folder:
        triton.knobs.cache.dir = str(Path(triton.knobs.cache.dir, folder))
