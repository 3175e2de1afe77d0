"""Which steps a GPU runs as graphs. The families' suite shows that padding changes no result."""

from types import SimpleNamespace

import pytest
import torch

from strata.messages import RunnerOptions, Span
from strata.runner.inputs import Shape
from strata.runner.shapes import Shapes

GPU = SimpleNamespace(device=torch.device("cuda"), captures_graphs=True)


def step_of(*counts):
    return Shape.exact([Span(slot, 0, count, [1] * count, True, []) for slot, count in enumerate(counts)])


@pytest.mark.parametrize(("rows", "padded"), [(33, 64), (65, 128), (128, 128), (129, 256), (256, 256)])
def test_an_agents_turn_is_a_graph_that_warm_up_captures(rows, padded):
    shapes = Shapes(RunnerOptions("model.gguf"), GPU)
    launch = shapes.choose(step_of(rows))
    assert launch.as_graph and launch.shape.rows == padded
    assert launch in shapes.all_launches(4096, verifies=True)


@pytest.mark.parametrize("counts", [[257], [1, 127], [64, 64]])
def test_longer_and_shared_chunks_are_not_padded(counts):
    launch = Shapes(RunnerOptions("model.gguf"), GPU).choose(step_of(*counts))
    assert not launch.as_graph and launch.shape.rows == sum(counts)
