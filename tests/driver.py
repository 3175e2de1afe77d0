"""A Runner in this process, driven by hand-made spans or by the scheduler, keeping every row of logits."""

import torch

from strata.messages import Admission, Copy, Move, Result, RunnerOptions, Sampling, Span, Step
from strata.runner.runner import Runner
from strata.scheduler.request import Generation
from strata.scheduler.scheduler import Scheduler
from tests.backends import backend

NO_PROFILE = {"expert_profile": "none", "expert_profile_save": "none"}


def start(path, kernels, context=2048, slots=4, cache_ram=64, **more):
    options = RunnerOptions(str(path), context=context, slots=slots, cache_ram=cache_ram, **{**NO_PROFILE, **more})
    return Runner(options, backend(kernels) if isinstance(kernels, str) else kernels)


def read(runner, tokens, counts):
    """Feeds the tokens in spans of these sizes. Returns the logits after each span, and their positions."""
    pages = list(range(-(-len(tokens) // runner.ready.page_tokens)))[::-1]
    step, start, logits, positions = (
        Step([Admission(1, Sampling(), [], [], [])], [Copy(Move.CLEAR_STATE, 0, 1)], []),
        0,
        [],
        [],
    )
    for count in counts:
        step.spans.append(Span(1, start, count, tokens[start : start + count], True, pages))
        outputs = runner.launch(step)
        outputs.tokens()
        logits.append(outputs.logits[0].cpu().clone())
        step, start, pages = Step([], [], []), start + count, []
        positions.append(start - 1)
    return torch.stack(logits), positions


class Session:
    """Two steps in flight, as in the server."""

    def __init__(self, runner, max_rows=None):
        self.runner, self.scheduler = runner, Scheduler(runner.ready)
        self.scheduler.budget.max_rows = max_rows or runner.ready.max_rows
        self.rows = 0  # computed so far

    def generate(self, *requests):
        """Each request's Generation, with `tokens` and `logits` added."""
        generations, launched = [Generation(request) for request in requests], []
        for generation in generations:
            generation.tokens, generation.logits = [], []
            self.scheduler.add(generation)
        while True:
            while len(launched) < 2 and (step := self.scheduler.schedule()):
                outputs = self.runner.launch(step)
                self.rows += sum(span.count for span in step.spans)
                launched.append((outputs, outputs.logits.cpu().clone()))
            if not launched:
                return generations
            outputs, logits = launched.pop(0)
            owners = [each.sequence.generation for each in self.scheduler.in_flight[0] if each.span.sample]
            tokens = outputs.tokens()
            for owner, token, row in zip(owners, tokens, logits, strict=False):
                if token is not None:
                    owner.tokens.append(token.id)
                    owner.logits.append(row)
            self.scheduler.complete(Result(tokens, 1e-3))


def divergences(expected, actual):
    """KL from the first to the second, row by row."""
    p, q = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1)
