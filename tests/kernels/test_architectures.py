"""The kernels compile, and fit in shared memory, on GPUs that no test machine has."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# The most that a thread block may use, from the CUDA programming guide's table of compute capabilities.
SHARED_KIB = {75: 64, 86: 99, 89: 99, 90: 227, 120: 99}


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_kernels_compile(tiny, arch):
    # The first has real models' head and state sizes. sm_86 and sm_89 have the same tiles, and share the work.
    variants = "nemotron-latent" if arch == 89 else "qwen35moe", "deepseek4", "qwen4exp"
    models = [tiny(variant, "q8_0")[1] for variant in variants]
    command = [sys.executable, "-P", Path(__file__).with_name("architectures.py"), str(arch), *models]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"TRITON_INTERPRET": "0"})
    assert done.returncode == 0, done.stderr[-3000:]
    shared = json.loads(done.stdout.splitlines()[-1])
    assert {"matvec", "expert_up", "grouped_up", "attend_spans", "scan_chunks", "attend_list", "hash_ngrams"} <= set(
        shared
    )
    assert ("matvec_mma" in shared) == ("sparse_up" in shared) == (arch >= 80)
    assert not {name: size for name, size in shared.items() if size > SHARED_KIB[arch] * 1024}
