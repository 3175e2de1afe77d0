"""The suite that every family passes: whole = chunked = stepwise = batched = restored = the outside references."""

import functools
import random

import numpy as np
import pytest
import torch

from strata.messages import Sampling
from strata.scheduler.request import Request
from tests.backends import HAS_GPU
from tests.driver import Session, divergences, read, start
from tests.tiny import VARIANTS, VOCAB_SIZE

FAST = ["cpu", "gpu"] if HAS_GPU else ["cpu"]
WIDE = [variant for variant in VARIANTS if not variant.endswith("-odd")]
SPLITS = {"whole": [150], "chunked": [70, 1, 9, 3, 48, 19], "stepwise": [126] + [1] * 24}

runner_for = functools.lru_cache(2)(start)


def text(length, seed=0):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=length)


@torch.no_grad()
def transformers_logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


def llama_cpp_logits(path, tokens):
    peer = pytest.importorskip("llama_cpp").Llama(str(path), n_ctx=256, logits_all=True, n_threads=1, verbose=False)
    peer.eval(tokens)
    return torch.tensor(np.array(peer.scores[: len(tokens)]))


def assert_same(expected, actual, typical=5e-5):
    """Rounding may swap two near-tied experts in a rare row, which then differs more."""
    errors = divergences(expected, actual)
    assert errors.median() < typical and (errors > 30 * typical).sum() <= len(errors) // 12, errors


def assert_follows(model, generation):
    prompt = generation.request.prompt
    expected = transformers_logits(model, prompt + generation.tokens[:-1])[len(prompt) - 1 :]
    assert_same(expected, torch.stack(generation.logits))


@pytest.mark.parametrize("name", ["reference", *FAST])
@pytest.mark.parametrize("variant", VARIANTS)
def test_any_split_equals_transformers(tiny, variant, name):
    model, path = tiny(variant)
    expected = transformers_logits(model, text(150))
    for counts in SPLITS.values():
        logits, positions = read(runner_for(path, name), text(150), counts)
        assert_same(expected[positions], logits)


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("variant", VARIANTS)
def test_batched_and_restored_equal_transformers(tiny, variant, name):
    model, path = tiny(variant)
    session, sampling = Session(runner_for(path, name), max_rows=100), Sampling(temperature=3.0)
    prompts = [text(length, seed=length) for length in (1, 63, 130, 20, 200, 64)]
    first = session.generate(*(Request(prompt, 12 + i, sampling) for i, prompt in enumerate(prompts)))
    turns = [each.request.prompt + each.tokens + text(5) for each in first[1:]]
    second = session.generate(*(Request(prompt, 12, sampling) for prompt in turns))
    assert [each.cached for each in second] == [len(prompt) - 6 for prompt in turns]
    for generation in first + second:
        assert len(generation.tokens) == generation.request.max_tokens
        assert_follows(model, generation)


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("variant", WIDE)
def test_preempted_and_evicted_equal_transformers(tiny, variant, name):
    model, path = tiny(variant)
    session = Session(start(path, name, context=384))
    requests = [Request(text(50, seed), 150, Sampling(temperature=3.0, seed=seed)) for seed in range(3)]
    for generation in session.generate(*requests):
        assert len(generation.tokens) == 150
        assert_follows(model, generation)


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("type", ["bf16", "q8_0", "q4_0"])
@pytest.mark.parametrize("variant", WIDE)
def test_quantised_equals_exact_arithmetic_on_the_same_file(tiny, variant, type, name):
    path, counts = tiny(variant, type)[1], [70] + [10] * 4 + [4] * 4 + [1] * 24
    expected, actual = (read(start(path, each), text(150), counts)[0] for each in ("reference", name))
    assert_same(expected, actual, 5e-5 if type == "bf16" else 5e-3)


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize(
    ("variant", "type"), [*((each, "f32") for each in VARIANTS), *((each, "q4_k_m") for each in WIDE)]
)
def test_equals_llama_cpp(tiny, variant, type, name):
    path = tiny(variant, type)[1]
    expected = llama_cpp_logits(path, text(150))
    logits, positions = read(start(path, name), text(150), SPLITS["stepwise"])
    assert_same(expected[positions], logits, 1e-4 if type == "f32" else 2e-2)


@pytest.mark.skipif(HAS_GPU, reason="the whole suite runs on the GPU")
def test_the_interpreted_gpu_kernels_run_a_model(tiny):
    model, path = tiny("granitemoe-odd")
    logits, positions = read(start(path, "gpu"), text(11), [9, 2])
    assert_same(transformers_logits(model, text(11))[positions], logits)
