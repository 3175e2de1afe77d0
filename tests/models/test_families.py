"""The suite that every family passes: whole = chunked = stepwise = batched = restored = verified = the references."""

import functools
import random
from contextlib import nullcontext
from itertools import cycle

import gguf
import pytest
import torch

from strata.kernels.ops.checked import checking
from strata.kernels.reference import ReferenceKernels
from strata.kernels.types import Activations
from strata.messages import Sampling
from strata.models import has_mtp, load_model, load_mtp, open_loader
from strata.scheduler.request import Request
from strata.weights.reader import open_model
from tests.backends import HAS_GPU, backend, open_backend
from tests.driver import Session, divergences, read, start, verify
from tests.models.steps import make_batch, make_sequences, prepare
from tests.respell import FLASH_SPELLINGS, SPELLINGS, Draft
from tests.tiny import (
    DEEP_VARIANTS,
    FLASH_VARIANTS,
    GLM_VARIANTS,
    HYBRID_VARIANTS,
    VARIANTS,
    VOCAB_SIZE,
    WINDOW_VARIANTS,
)
from tests.tiny_flash import PLE_EOS, mtp_file
from tests.weights.peer import llama_cpp_logits

FAST = ["cpu", "gpu"] if HAS_GPU else ["cpu"]
ALL = [*VARIANTS, *HYBRID_VARIANTS, *FLASH_VARIANTS, *WINDOW_VARIANTS, *GLM_VARIANTS, *DEEP_VARIANTS]
WIDE = ["llama", "granitemoe", "nemotron-latent", "nemotron-nano", "nemotron-puzzle", "qwen35moe"]
WIDE += ["deepseek4", "qwen4exp", "qwen3moe", "qwen3next", "gpt-oss", "gemma4", "glm5"]
SPLITS = {"whole": [150], "chunked": [70, 1, 9, 3, 48, 19], "stepwise": [126] + [1] * 24}

runner_for = functools.lru_cache(2)(start)


def text(length, seed=0):
    tokens = random.Random(seed).choices(range(3, VOCAB_SIZE), k=length)
    return [PLE_EOS if index % 71 == 70 else token for index, token in enumerate(tokens)]


@torch.no_grad()
def transformers_logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


def assert_same(expected, actual, typical=5e-5):
    """Rounding may swap two near-tied experts in a rare row, which then differs more."""
    errors = divergences(expected, actual)
    assert errors.median() < typical and (errors > 30 * typical).sum() <= len(errors) // 12, errors


def tolerance(variant, name):
    """The GPU reads prompts in float16, which a recurrence remembers, and a swap of two experts all the more.

    transformers moves as far from itself when its activations are rounded so. A lost state moves logits by over 1.
    Indexers keep float16 keys on any device, so near-tied blocks swap too.
    """
    if name == "cpu" or variant in ("llama", "llama-odd", "granitemoe-odd"):
        return 3e-3 if variant in (*FLASH_VARIANTS, *GLM_VARIANTS) else at_depth(variant, 5e-5)
    return 3e-2 if variant in (*WIDE, *GLM_VARIANTS, *DEEP_VARIANTS) else 2e-3


def at_depth(variant, typical):
    """In a deep model, even the float16 KV cache swaps a near-tied expert in some texts, and the state keeps that."""
    return 3e-3 if variant in DEEP_VARIANTS else typical


def assert_follows(model, generation, typical):
    prompt = generation.request.prompt
    expected = transformers_logits(model, prompt + generation.tokens[:-1])[len(prompt) - 1 :]
    assert_same(expected, torch.stack(generation.logits), typical)


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("variant", ALL)
def test_any_split_equals_transformers(tiny, variant, name):
    model, path = tiny(variant)
    expected = transformers_logits(model, text(150))
    for counts in SPLITS.values():
        logits, positions = read(runner_for(path, name), text(150), counts)
        assert_same(expected[positions], logits, tolerance(variant, name))
    logits, positions = read(runner_for(path, name), text(150), [4, 1] * 20)  # short spans stay in float32
    assert_same(expected[positions], logits, at_depth(variant, 5e-5))


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("variant", ALL)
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
        assert_follows(model, generation, tolerance(variant, name))


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize(
    ("variant", "type"), [*((each, "f32") for each in ALL), *((each, "q8_0") for each in WIDE[1:])]
)
def test_verify_spans_equal_single_steps_bit_for_bit(tiny, variant, type, name):
    """They cross the end of a page, of blocks and of rings, and the drafts after the accepted ones leave no trace."""
    runner = start(tiny(variant, type)[1], name, mtp=5)
    spans = [(size, 0) for size in (2, 3, 4, 5, 6)]
    spans += [(6, 2), (2, 1), (5, 4), (4, 1), (1, 0), (3, 0)]
    with checking(runner.kernels):
        verified, tokens = verify(runner, text(114), spans)
    stepped, _ = read(start(tiny(variant, type)[1], name), tokens[:-1], [114] + [1] * (len(tokens) - 115))
    assert len(verified) == 1 + sum(size - wrong for size, wrong in spans) and torch.equal(verified, stepped)


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("variant", WIDE)
def test_preempted_and_evicted_equal_transformers(tiny, variant, name):
    model, path = tiny(variant)
    session = Session(start(path, name, context=384))
    requests = [Request(text(50, seed), 150, Sampling(temperature=3.0, seed=seed)) for seed in range(3)]
    for generation in session.generate(*requests):
        assert len(generation.tokens) == 150
        assert_follows(model, generation, tolerance(variant, name))


class RoundingKernels(ReferenceKernels):
    """Shows how much a model is moved by int8 activations alone. Random models are moved far more than real ones."""

    def linear(self, x, weights):
        if weights[0].type.name.startswith("Q"):
            blocks = x.values.unflatten(1, (-1, 32))
            step = blocks.abs().amax(2, keepdim=True).clamp(min=1e-30) / 127
            x = Activations(((blocks / step).round() * step).flatten(1))
        return super().linear(x, weights)


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize(("variant", "type"), [*zip(WIDE, cycle(["q8_0", "q4_0"]))])
def test_quantised_differs_from_exact_arithmetic_only_by_rounding(tiny, variant, type, name):
    path, counts = tiny(variant, type)[1], [70, 10, 10, 4, 4] + [1] * 16
    exact, rounded, actual = (
        read(start(path, each), text(114), counts)[0] for each in ("reference", RoundingKernels(), name)
    )
    assert divergences(exact, actual).median() < 5 * divergences(exact, rounded).median()


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize(("variant", "type"), [("llama", "bf16"), *((variant, "f32") for variant in ALL)])
def test_equals_llama_cpp(tiny, tmp_path, variant, type, name):
    path = tiny(variant, type)[1]
    if variant.startswith("gpt-oss-"):  # llama.cpp always rounds YaRN's bounds, so Strata is told to as well.
        draft = Draft(path)
        draft.keys["gpt-oss.rope.scaling.yarn_truncate"] = (True, gguf.GGUFValueType.BOOL)
        path = draft.write(tmp_path / "rounded.gguf")
    logits, positions = read(start(path, name), text(150), SPLITS["stepwise"])
    assert_same(
        llama_cpp_logits(path, text(150))[positions],
        logits,
        max(1e-4 if type == "f32" else 1e-3, tolerance(variant, name)),
    )


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("variant", WIDE)
def test_k_quants_are_as_close_to_llama_cpp_as_exact_arithmetic_is(tiny, variant, name):
    path = tiny(variant, "q4_k_m")[1]
    (exact, positions), (actual, _) = (
        read(start(path, each), text(90), [70] + [1] * 20) for each in ("reference", name)
    )
    theirs = llama_cpp_logits(path, text(90))[positions]
    assert divergences(theirs, actual).median() < min(0.2, 3 * divergences(theirs, exact).median())


@pytest.mark.parametrize("variant", ALL)
def test_the_plain_kernels_equal_transformers(tiny, variant):
    model, path = tiny(variant)
    logits, positions = read(start(path, "reference"), text(70), [60, 7, 1, 1, 1])
    assert_same(transformers_logits(model, text(70))[positions], logits, at_depth(variant, 5e-6))


@pytest.mark.parametrize("variant", ["deepseek4", "qwen4exp", *GLM_VARIANTS])
def test_the_indexers_drop_blocks_that_would_matter(tiny, tmp_path, variant):
    model, path = tiny(variant)
    dense = Draft(path)
    dense.set("attention.indexer.top_k", 256)
    logits, positions = read(start(dense.write(tmp_path / "dense.gguf"), "cpu"), text(150), SPLITS["stepwise"])
    assert divergences(transformers_logits(model, text(150))[positions], logits).median() > 0.03


@pytest.mark.parametrize("variant", [each for each in ALL if each.startswith(WINDOW_VARIANTS)])
def test_one_more_token_in_a_window_would_matter(tiny, tmp_path, variant):
    model, path = tiny(variant)
    wider = Draft(path)
    wider.set("attention.sliding_window", wider.get("attention.sliding_window") + 1)
    logits, positions = read(start(wider.write(tmp_path / "wider.gguf"), "cpu"), text(150), SPLITS["stepwise"])
    with pytest.raises(AssertionError):
        assert_same(transformers_logits(model, text(150))[positions], logits, tolerance(variant, "cpu"))


@pytest.mark.parametrize("spelling", SPELLINGS | FLASH_SPELLINGS)
def test_every_published_spelling_loads(tiny, tmp_path, spelling):
    variant, rewrite = (SPELLINGS | FLASH_SPELLINGS)[spelling]
    model, path = tiny(variant)
    logits, positions = read(start(rewrite(path, tmp_path / "respelled.gguf"), "cpu"), text(30), [26, 1, 1, 1, 1])
    assert_same(transformers_logits(model, text(30))[positions], logits)


@pytest.mark.parametrize("name", ["cpu", "gpu"])
@pytest.mark.parametrize(("variant", "type"), [*((each, "f32") for each in ALL), *((each, "q8_0") for each in WIDE)])
def test_every_operation_gets_what_it_requires(tiny, variant, type, name):
    """Triton's interpreter is slow, and the checks read no values, so the GPU back end skips its launches."""
    path = tiny(variant, type)[1]
    kernels = open_backend(name)
    device = kernels.device
    model = load_model(open_model(path), kernels, max_verify_rows=3, kv_bits=8 if type == "q8_0" else 16)
    loader = open_loader(open_model(mtp_file(path) if variant in FLASH_VARIANTS else path), kernels)
    mtp = load_mtp(loader, model) if has_mtp(loader) else None
    prepare(model, mtp)
    sequences = make_sequences(model.vocab, device)
    skipping = kernels.launch.in_mode("skip") if name == "gpu" else nullcontext()
    with checking(kernels), skipping:
        for start_position, rows in [(0, 70), (70, 3), (73, 1)]:
            batch = make_batch(text(rows), start_position, device, verifies=rows == 3, mrope=rows != 3)
            kernels.feed_tokens(batch, sequences)
            state = model.embed(batch)
            model.run(state, batch)
            kernels.sample(model.head(state, batch, batch.output_rows), batch, sequences)
            if batch.verifies:
                model.commit(batch, sequences)
            kernels.prompt_lookup(batch, sequences)
            if mtp:
                mtp.follow(model.hidden(state, batch), batch, sequences)
        if mtp:
            batch = make_batch([5], 74, device, verifies=True)
            ids = torch.arange(model.vocab, dtype=torch.int32, device=device)
            kernels.sample_draft(mtp(batch, sequences, mtp.head, first=True), ids, batch, sequences)


@pytest.mark.skipif(HAS_GPU, reason="the whole suite runs on the GPU")
@pytest.mark.parametrize("variant", ["granitemoe-odd", "gpt-oss-odd", "gemma4-odd"])
def test_the_interpreted_gpu_kernels_run_a_model(tiny, variant):
    model, path = tiny(variant)
    with checking(backend("gpu")):
        logits, positions = read(start(path, backend("gpu")), text(11), [9, 2])
    assert_same(transformers_logits(model, text(11))[positions], logits)
