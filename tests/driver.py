"""A Runner in this process, driven by hand-made spans or by the scheduler, keeping every row of logits."""

from unittest.mock import patch

import torch

from strata.messages import Admission, Copy, Move, RunnerOptions, Sampling, Span, Step
from strata.runner.build import build
from strata.scheduler.request import Generation
from strata.scheduler.scheduler import Scheduler
from tests.backends import backend, open_backend
from tests.scheduler.simulator import mask_now
from tests.stages import Stages

NO_PROFILE = {"expert_profile": "none", "expert_profile_save": "none"}


def start(path, kernels, context=2048, slots=4, cache_ram=64, mtp=0, shares=None, **more):
    """With `shares`, the layers are split over so many stages, in these proportions."""
    options = RunnerOptions(
        str(path), context=context, slots=slots, cache_ram=cache_ram, mtp=mtp, **{**NO_PROFILE, **more}
    )
    if shares:
        return Stages(options, kernels, shares)
    if kernels == "gpu":  # a runner sets its back end up, so it gets its own
        return build(options, open_backend(kernels))
    return build(options, backend(kernels) if isinstance(kernels, str) else kernels)


def runners_of(runner):
    return runner.runners if isinstance(runner, Stages) else [runner]


def launch(runner, step):
    """The step's Outputs and its logits, copied before drafting reuses their memory."""
    last = runners_of(runner)[-1]
    copies, run = [], last.run

    def copying(*args):
        sampled = run(*args)
        copies.append(sampled.logits.cpu().clone())
        return sampled

    with patch.object(last, "run", copying):
        return runner.launch(step), copies[0] if step.spans else None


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
        outputs, rows = launch(runner, step)
        outputs.outcomes()
        logits.append(rows[0])
        step, start, pages = Step([], [], []), start + count, []
        positions.append(start - 1)
    return torch.stack(logits), positions


def verify(runner, prompt, windows):
    """Samples in windows of (rows, wrong drafts at the end). Returns the logits that counted, and all the tokens."""

    def run(windows, reply):
        admissions, copies = [Admission(1, Sampling(temperature=3.0), [], prompt, [])], [Copy(Move.CLEAR_STATE, 0, 1)]
        step, tokens, logits = Step(admissions, copies, [Span(1, 0, len(prompt), prompt, True, [2, 0, 1])]), [], []
        for size, wrong in [*windows, (1, 0)]:
            outputs, rows = launch(runner, step)
            (outcome,) = outputs.outcomes()
            tokens += [token.id for token in outcome.tokens]
            logits += rows[: len(outcome.tokens)]
            for earlier in reversed(runners_of(runner)[:-1]):  # Or the last stage's drafts would replace those below.
                earlier.handover.receive_sampled()
            for index, token in enumerate(reply[len(tokens) : len(tokens) + size - 1]):
                for each in runners_of(runner):
                    each.forward.sequences.draft_tokens[1, index] = token ^ (index == size - 1 - wrong)
            step = Step([], [], [Span(1, 0, size, [], True, [], size - 1)])
        return torch.stack(logits), tokens

    logits, tokens = run(windows, run([(1, 0)] * sum(size for size, _ in windows), [])[1])
    return logits, prompt + tokens


class Session:
    """Two steps in flight, as in the server."""

    def __init__(self, runner, max_rows=None, in_flight=2):
        self.in_flight = in_flight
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
            mask_now(self.scheduler)
            while len(launched) < self.in_flight and (step := self.scheduler.schedule()):
                launched.append(launch(self.runner, step))
                self.rows += sum(span.count for span in step.spans)
            if not launched:
                return generations
            outputs, logits = launched.pop(0)
            result, row = outputs.result(1e-3), 0
            sampling = [each for each in self.scheduler.in_flight[0].spans if each.span.sample]
            for each, outcome in zip(sampling, result.outcomes, strict=True):
                corrupted = each.sequence.corrupted or each.span.seq_slot in outputs.nan_slots
                if each.sequence.generation.finish is None and not corrupted:
                    each.sequence.generation.tokens += [token.id for token in outcome.tokens]
                    each.sequence.generation.logits += logits[row : row + len(outcome.tokens)]
                row += 1 + each.span.num_drafts
            self.scheduler.complete(result)


def divergences(expected, actual):
    """KL from the first to the second, row by row."""
    p, q = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1)
