import pytest
import torch


def llama_cpp_logits(path, ids, **options):
    """On one thread, since idle ones spin and slow the other tests."""
    llama_cpp = pytest.importorskip("llama_cpp")
    threads = {"n_threads": 1, "n_threads_batch": 1}
    peer = llama_cpp.Llama(str(path), n_ctx=256, logits_all=True, verbose=False, **threads, **options)
    peer.eval(ids)
    return torch.tensor(peer.scores[: len(ids)])


def distance_in_llama_cpp(model, path, ids):
    """The mean KL divergence of llama.cpp's predictions on the file from those of transformers."""
    actual = llama_cpp_logits(path, ids).log_softmax(-1)
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    return (expected.exp() * (expected - actual)).sum(-1).mean().item()


def logits_in_llama_cpp(path, ids, **more):
    """With an F32 cache and no flash attention, so that near ties of an indexer fall as in transformers."""
    return llama_cpp_logits(path, ids, type_k=0, type_v=0, flash_attn=False, **more)
