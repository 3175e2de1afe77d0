"""Logits against transformers and llama.cpp: python bench/accuracy.py OWNER/REPO A.gguf B.gguf ...

The text is from Python's own manual. Strata reads a prompt, then 512 tokens one by one, which are compared.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import llama_cpp
import numpy as np
import torch
import transformers
from logits import distance, strata_logits

from strata.runner.devices import open_device

CHUNK = 256
STEPS = 512


def peer_logits(path: Path, tokens: list[int], kv_bits: int) -> torch.Tensor:
    narrow = {"type_k": llama_cpp.GGML_TYPE_Q8_0, "type_v": llama_cpp.GGML_TYPE_Q8_0, "flash_attn": True}
    cache = narrow if kv_bits == 8 else {}
    peer = llama_cpp.Llama(str(path), n_ctx=len(tokens), logits_all=True, verbose=False, **cache)
    peer.eval(tokens)
    return torch.tensor(np.array(peer.scores[len(tokens) - 1 - STEPS : len(tokens)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--prompt", type=int, choices=[CHUNK << bits for bits in range(6)], default=CHUNK)
    parser.add_argument("--kv-bits", type=int, choices=(16, 8), default=16, help="of the cache, in both engines")
    parser.add_argument("--no-peer", dest="peer", action="store_false", help="for what makes llama.cpp abort")
    args = parser.parse_args()

    text = " ".join((topics["execmodel"] + topics["specialnames"]).split())
    tokens = transformers.AutoTokenizer.from_pretrained(args.checkpoint).encode(text)[: args.prompt + STEPS]
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(args.checkpoint, dtype=torch.float32)
        original = model(torch.tensor([tokens]), logits_to_keep=1 + STEPS).logits[0]
    kernels = open_device(args.device, None)
    counts = [CHUNK] * (args.prompt // CHUNK) + [1] * STEPS
    print(f"{'mean KL, top-1':24} {'transformers: Strata':>22} {'transformers: peer':>22} {'peer: Strata':>22}")
    for path in args.files:
        ours = strata_logits(path, kernels, tokens, counts, args.kv_bits)[-1 - STEPS :]
        pairs = [(original, ours)]
        if args.peer:
            theirs = peer_logits(path, tokens, args.kv_bits)
            pairs += (original, theirs), (theirs, ours)
        print(f"{path.name:24}", *(f"{distance(*pair):>22}" for pair in pairs), flush=True)


if __name__ == "__main__":
    main()
