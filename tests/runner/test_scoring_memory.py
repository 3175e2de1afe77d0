"""A scored prompt takes the memory of a few groups of rows, as the system counts it."""

import subprocess
import sys

SCORE = """
import psutil, torch
from strata.messages import Span
from strata.runner.scoring import GROUP_ROWS, PromptScorer

torch.set_num_threads(1)
logits = torch.randn(GROUP_ROWS, 248320)
span = Span(0, 0, 512, [], False, [], targets=[1] * 512, alternatives=5)
sizes = []

def logits_of(rows):
    sizes.append(psutil.Process().memory_info().rss)
    return logits

for _ in range(3):
    PromptScorer([span], GROUP_ROWS, logits.device).score(logits_of, logits.shape[1])
print((max(sizes) - sizes[0]) / logits.nbytes)
"""


def test_the_heap_does_not_grow_with_the_groups_of_a_large_vocabulary():
    assert float(subprocess.check_output([sys.executable, "-c", SCORE])) < 12  # There are 16 groups.
