"""llama.cpp, in process through llama-cpp-python.

Tokens are random and teacher-forced, and neither sampling nor HTTP is counted, which favours it.
"""

import time
from pathlib import Path

import llama_cpp as llama
import numpy as np


@llama.llama_log_callback
def _log_errors(level: int, text: bytes, _: object) -> None:
    if b"error" in text or b"failed" in text:
        print(text.decode(errors="replace"), end="")


class Peer:
    """It runs on the CPU, with room for `streams` sequences of `tokens` tokens. Rates are in tokens/s."""

    def __init__(self, path: Path, threads: int, streams: int, tokens: int) -> None:
        llama.llama_log_set(_log_errors, None)
        llama.llama_backend_init()
        loading = llama.llama_model_default_params()
        loading.n_gpu_layers = 0
        model = llama.llama_model_load_from_file(bytes(path), loading)
        if not model:
            raise SystemExit(f"llama.cpp cannot load {path}")
        params = llama.llama_context_default_params()
        params.n_ctx = streams * tokens
        params.n_seq_max = streams
        params.n_outputs_max = streams
        params.n_batch = params.n_ubatch = tokens
        params.n_threads = params.n_threads_batch = threads
        self._context = llama.llama_init_from_model(model, params)
        self._batch = llama.llama_batch_init(tokens, 0, 1)
        if not self._context:
            raise SystemExit("llama.cpp cannot make a context")
        self._vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._random = np.random.default_rng(1)

    def prefill(self, prompt: int) -> float:
        self._clear()
        return prompt / self._step(range(1), 0, prompt)

    def decode(self, streams: int, prompt: int, steps: int) -> float:
        self._clear()
        for stream in range(streams):
            self._step(range(stream, stream + 1), 0, prompt)
        return streams * steps / sum(self._step(range(streams), prompt + step, 1) for step in range(steps))

    def _clear(self) -> None:
        llama.llama_memory_clear(llama.llama_get_memory(self._context), True)

    def _step(self, streams: range, start: int, count: int) -> float:
        """Give each stream `count` tokens, and return the seconds taken."""
        batch = self._batch
        tokens = self._random.integers(self._vocab, size=len(streams) * count).tolist()
        batch.n_tokens = len(tokens)
        for row, token in enumerate(tokens):
            index, offset = divmod(row, count)
            batch.token[row] = token
            batch.pos[row] = start + offset
            batch.logits[row] = offset == count - 1
            batch.n_seq_id[row] = 1
            batch.seq_id[row][0] = streams[index]
        began = time.perf_counter()
        if llama.llama_decode(self._context, batch) or not np.isfinite(
            llama.llama_get_logits_ith(self._context, -1)[0]
        ):
            raise SystemExit("llama.cpp failed in a step")
        return time.perf_counter() - began
