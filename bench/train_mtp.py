"""Acceptance and speed with a trained MTP block: python bench/train_mtp.py trained.gguf

A tiny Qwen3.5-MoE and its block learn Python's standard library, on one thread. It then continues passages of
modules that were held out. If the file exists already, it is only measured.
"""

import argparse
import copy
import math
import random
import statistics
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from serving import PRESENT, add_baseline_flag, call, serve
from torch import Tensor, nn

from strata.chat.tokenizer.tokenizer import Tokenizer
from strata.messages import Result, RunnerOptions, Sampling
from strata.runner.build import build
from strata.runner.devices import open_device
from strata.runner.runner import Runner
from strata.scheduler.request import Generation, Request
from strata.scheduler.scheduler import Scheduler
from strata.weights.convert import convert
from strata.weights.reader import open_model

VOCAB = 1024
WIDTH = 128
END = "<|endoftext|>"
CONFIG = {
    "vocab_size": VOCAB, "hidden_size": WIDTH, "num_hidden_layers": 3, "full_attention_interval": 3,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64,
    "linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5, "mrope_section": [6, 5, 5],
    },
    "max_position_embeddings": 1024, "bos_token_id": 0, "eos_token_id": 0, "mtp_num_hidden_layers": 1,
}  # fmt: skip
BATCH = 8
LENGTH = 128
LEARNING_RATE = 4e-3
TRAINED_DRAFTS = 2  # The second teaches the block to follow its own hidden row.
HELD_OUT = 10  # One module in so many is not trained on.
PROMPTS = 64
PROMPT_CHARACTERS = 200
REPLY = 48
SOURCES = {"--mtp 0": ["--mtp", 0], "--lookup": ["--lookup"], "default": []}
TIMED_REPLY = 256


class Block(nn.Module):
    """Its parameters have the names that they have in Qwen's checkpoints."""

    def __init__(self, trunk: nn.Module) -> None:
        super().__init__()
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (copy.deepcopy(trunk.norm) for _ in range(3))
        self.fc = nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.layers = copy.deepcopy(trunk.layers[-1:])

    def forward(self, embedded: Tensor, before: Tensor, rotary: nn.Module) -> Tensor:
        """Each token meets the hidden row of the position before it."""
        before = F.pad(before[:, :-1], (0, 0, 1, 0))
        length = embedded.shape[1]
        x = self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(before)], 2))
        mask = torch.full((1, 1, length, length), -math.inf).triu(1)
        positions = torch.arange(length).expand(3, 1, -1)
        return self.norm(self.layers[0](x, rotary(x, positions), attention_mask=mask))


def library() -> tuple[list[str], list[str]]:
    """Return the modules to learn from, and those held out."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    texts = [path.read_text(encoding="utf-8") for path in paths]
    return [text for index, text in enumerate(texts) if index % HELD_OUT], texts[::HELD_OUT]


def train_tokenizer(texts: list[str]) -> tokenizers.Tokenizer:
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    bpe.pre_tokenizer = byte_level(add_prefix_space=False)
    bpe.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=[END], initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    bpe.train_from_iterator(texts, trainer)
    return bpe


def losses(model: nn.Module, block: Block, tokens: Tensor) -> list[Tensor]:
    """Return the trunk's loss against the text, then each draft's against the trunk, whose choice it has to guess."""
    trunk = model.model
    inputs = tokens[:, :-1]
    hidden = trunk(inputs, use_cache=False).last_hidden_state
    logits = model.lm_head(hidden).flatten(0, 1)
    found = [F.cross_entropy(logits, tokens[:, 1:].flatten())]
    target = logits.detach().softmax(1)
    for _ in range(TRAINED_DRAFTS):
        hidden = block(trunk.embed_tokens(inputs), hidden, trunk.rotary_emb)
        found.append(F.cross_entropy(model.lm_head(hidden).flatten(0, 1), target))
    return found


def train(texts: list[str], steps: int, folder: Path) -> None:
    """Train both, and leave a checkpoint in the folder."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    bpe = train_tokenizer(texts)
    config = transformers.AutoConfig.for_model("qwen3_5_moe_text", **CONFIG)
    corpus = torch.tensor([token for text in texts for token in bpe.encode(text).ids]).unfold(0, LENGTH + 1, 1)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    block = Block(model.model)
    parameters = [*model.parameters(), *block.parameters()]
    print(f"{sum(each.numel() for each in parameters):,} parameters, {len(corpus):,} tokens", flush=True)
    optimiser = torch.optim.AdamW(parameters, betas=(0.9, 0.95), fused=True)
    for step in range(1, steps + 1):
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(step / 30, 1, 2 * (1 - step / steps) + 0.02)
        own, *drafts = losses(model, block, corpus[torch.randint(len(corpus), (BATCH,))])
        optimiser.zero_grad()
        (own + sum(drafts) / len(drafts)).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()
        if step % 50 == 0:
            print(f"step {step}: loss {own.item():.2f}, {time.process_time():.0f} s of CPU", flush=True)
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=END).save_pretrained(folder)
    path = folder / "model.safetensors"
    safetensors.torch.save_file(safetensors.torch.load(path.read_bytes()) | block.state_dict(prefix="mtp."), path)


def passages(texts: list[str]) -> list[str]:
    lines = "".join(texts).splitlines(keepends=True)
    starts = random.Random(0).sample(range(len(lines) - PROMPT_CHARACTERS), PROMPTS)
    return ["".join(lines[start : start + PROMPT_CHARACTERS])[:PROMPT_CHARACTERS] for start in starts]


def accepted_counts(runner: Runner, requests: list[Request]) -> Iterator[int]:
    """Yield how many drafts each verify span of the full depth had accepted. The API tells only their sum."""
    scheduler = Scheduler(runner.ready)
    for request in requests:
        scheduler.add(Generation(request))
    while step := scheduler.schedule():
        outcomes = runner.launch(step).outcomes()
        for span, outcome in zip((span for span in step.spans if span.sample), outcomes, strict=True):
            if span.num_drafts == runner.ready.max_drafts:
                yield len(outcome.tokens) - 1
            outcome.match_length = 0  # This hides prompt lookup, so that all drafts are the block's.
        scheduler.complete(Result(outcomes, 1e-3))


def served_acceptance(url: str, requests: list[Request]) -> float:
    timings = []
    for each in requests:
        sampling = {name: getattr(each.sampling, name) for name in ("temperature", "top_k", "top_p", "min_p", "seed")}
        timings.append(call(f"{url}/completion", prompt=each.prompt, n_predict=each.max_tokens, **sampling)["timings"])
    return sum(each["draft_n_accepted"] for each in timings) / sum(each["draft_n"] for each in timings)


def report(path: Path, texts: list[str], depth: int) -> None:
    tokenizer = Tokenizer(open_model(path).metadata)
    runner = build(RunnerOptions(str(path), context=4096, cache_ram=0, mtp=depth), open_device("cpu", 1))
    print("Acceptance of each draft if those before it were accepted, and of all drafts by the server's timings")
    print("temperature   spans", *(f"{position:6}" for position in range(1, depth + 1)), "tokens a step    all")
    with serve(path, "--mtp", depth, "--device", "cpu", "-t", 1, "-c", 4096) as (url, *_):
        for temperature in 0, 1:
            requests = [
                Request(tokenizer.encode(text), REPLY, Sampling(temperature=temperature, seed=seed))
                for seed, text in enumerate(texts)
            ]
            kept = list(accepted_counts(runner, requests))
            reached = [sum(count >= position for count in kept) for position in range(depth + 1)]
            rates = (f"{after / max(before, 1):6.1%}" for before, after in pairwise(reached))
            overall = f"{1 + sum(kept) / len(kept):13.2f} {served_acceptance(url, requests):6.1%}"
            print(f"{temperature:11} {len(kept):7}", *rates, overall, flush=True)


def compare_sources(path: Path, texts: list[str], baseline: list[str] | None) -> None:
    """Time each source of drafts. The servers take turns, so that a busy machine slows them all."""
    tasks = {"repeat": ([3 * text for text in texts], 0), "continue": (texts, 1)}
    servers = {name: (PRESENT, flags) for name, flags in SOURCES.items()}
    if baseline:
        servers |= {f"baseline {name}": (baseline, flags) for name, flags in SOURCES.items()}
    print("Median tokens a second, and the share of tokens that were drafted")
    print("task    ", *(f"{name:>17}" for name in servers))
    with ExitStack() as stack:
        urls = []
        for program, flags in servers.values():
            url, _, _ = stack.enter_context(
                serve(path, "--device", "cpu", "-t", 1, "-c", 4096, *flags, program=program)
            )
            urls.append(url)
        for task, (prompts, temperature) in tasks.items():
            timings: dict[str, list[dict]] = {url: [] for url in urls}
            for seed, prompt in enumerate(prompts):
                body = {"prompt": prompt, "n_predict": TIMED_REPLY, "temperature": temperature, "seed": seed}
                for url in urls:
                    timings[url].append(call(f"{url}/completion", ignore_eos=True, **body)["timings"])
            print(f"{task:8}", *map(speed_text, timings.values()), flush=True)


def speed_text(timings: list[dict]) -> str:
    speed = statistics.median(each["predicted_per_second"] for each in timings)
    drafted = statistics.mean(each["draft_n_accepted"] / each["predicted_n"] for each in timings)
    return f"{speed:11.0f} {drafted:5.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--drafts", type=int, default=3, help="for each step of the server")
    add_baseline_flag(parser)
    args = parser.parse_args()

    learnt, held_out = library()
    if not args.file.exists():
        with tempfile.TemporaryDirectory() as folder:
            train(learnt, args.steps, Path(folder))
            convert(Path(folder), args.file, "q8_0")
    report(args.file, passages(held_out), args.drafts)
    compare_sources(args.file, passages(held_out), args.baseline)


if __name__ == "__main__":
    main()
