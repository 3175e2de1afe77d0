"""A load tester for any OpenAI-style server. `measure` is its library interface."""

from strata.loadtest.client import Server
from strata.loadtest.loops import measure
from strata.loadtest.report import Level
from strata.loadtest.workloads import WORKLOADS, Workload

__all__ = ["WORKLOADS", "Level", "Server", "Workload", "measure"]
