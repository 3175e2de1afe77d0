"""Seeded fuzzing. For a longer run, or other cases: pytest tests/fuzz --fuzz-scale 50 --fuzz-seed 1"""

import random
import signal
import traceback
from contextlib import contextmanager

import pytest

CPU_SECONDS = 10  # for one case


def pytest_addoption(parser):
    parser.addoption("--fuzz-scale", type=float, default=1, help="multiplies the number of cases")
    parser.addoption("--fuzz-seed", type=int, default=0)


class Hang(BaseException):
    """No `except Exception` in the code under test swallows it."""


def hang(signum, frame):
    raise Hang


class Fuzz:
    def __init__(self, name, scale, seed):
        self.name, self.scale, self.seed = name, scale, seed
        self.findings = {}  # the first for each place

    def cases(self, count):
        """A generator of random numbers for each case. After the last, fails with all that was found."""
        for index in range(round(count * self.scale)):
            self.index = index
            yield random.Random(f"{self.name} {self.seed} {self.index}")
        if self.findings:
            pytest.fail("\n".join(self.findings.values()), pytrace=False)

    @contextmanager
    def trying(self, description, allowed=()):
        """The timer counts CPU time, so a busy machine is not taken for a hang."""
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            yield
        except allowed:
            pass
        except (Exception, Hang) as error:
            ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "-packages" not in frame.filename]
            report = f"case {self.index}: {description!r:.2000}\n{traceback.format_exc(-4):.3000}"
            self.findings.setdefault((type(error), ours[-1].filename, ours[-1].lineno), report)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)


@pytest.fixture
def fuzz(request):
    before = signal.signal(signal.SIGPROF, hang)
    yield Fuzz(
        request.node.name, request.config.getoption("--fuzz-scale", 1), request.config.getoption("--fuzz-seed", 0)
    )
    signal.signal(signal.SIGPROF, before)
