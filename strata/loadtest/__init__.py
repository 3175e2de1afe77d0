"""A load tester for any OpenAI-style server. `measure` is its library interface."""

from strata.loadtest.client import Server, Workload, measure
from strata.loadtest.report import Level

__all__ = ["Level", "Server", "Workload", "measure"]
