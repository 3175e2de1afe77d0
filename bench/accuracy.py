"""Logits against transformers and llama.cpp: python bench/accuracy.py OWNER/REPO A.gguf B.gguf ...

The text is 768 tokens of Python's own manual. Strata reads 256 at once and the rest one by one, which are compared.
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

PROMPT, STEPS = 256, 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    text = " ".join(topics["execmodel"].split())
    tokens = transformers.AutoTokenizer.from_pretrained(args.checkpoint).encode(text)[: PROMPT + STEPS]
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(args.checkpoint, dtype=torch.float32)
        original = model(torch.tensor([tokens])).logits[0, PROMPT - 1 :]
    kernels = open_device(args.device, None)
    print(f"{'mean KL, top-1':24} {'transformers: Strata':>22} {'transformers: peer':>22} {'peer: Strata':>22}")
    for path in args.files:
        peer = llama_cpp.Llama(str(path), n_ctx=len(tokens), logits_all=True, verbose=False)
        peer.eval(tokens)
        theirs = torch.tensor(np.array(peer.scores[PROMPT - 1 : len(tokens)]))
        ours = strata_logits(path, kernels, tokens, [PROMPT] + [1] * STEPS)
        pairs = (original, ours), (original, theirs), (theirs, ours)
        print(f"{path.name:24}", *(f"{distance(*pair):>22}" for pair in pairs), flush=True)


if __name__ == "__main__":
    main()
