import pytest

from strata.errors import StrataError
from strata.messages import RunnerOptions
from strata.runner.memory import Plan, plan

MIB, GIB = 1 << 20, 1 << 30


def options(**changes):
    return RunnerOptions("x.gguf", **{"slots": 8, "cache_ram": 1024, **changes})


@pytest.mark.parametrize(("context", "pages"), [(None, 512), (0, 64), (65, 2), (100_000, 1563)])
def test_the_pool_on_the_cpu_follows_the_flag(context, pages):
    assert plan(options(context=context), MIB, 0, 4096, None) == Plan(pages, 0, 0)


def test_a_gpu_gets_what_fits_and_ram_is_shared_between_checkpoints_and_pages():
    assert plan(options(), MIB, 64 * MIB, 262144, 4 * GIB) == Plan(512, 12, 256)


def test_a_pool_that_cannot_fit_is_refused_with_numbers_and_flags():
    with pytest.raises(StrataError, match=r"needs 4\.5 GiB.* 1\.0 GiB left.* -c or -np"):
        plan(options(context=0), MIB, 64 * MIB, 262144, 4 * GIB)
