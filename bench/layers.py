"""A few real layers on the GPU against the CPU, for a GPU host that whole models cannot be copied to.

python bench/layers.py cut MODEL.gguf SMALL.gguf --layers 3 --experts 10
python bench/layers.py compare SMALL.gguf
"""

import argparse
import random
from pathlib import Path

import gguf
from logits import distance, strata_logits

from strata.kernels.reference import ReferenceKernels
from strata.runner.devices import open_device
from strata.weights.reader import open_model

VOCAB = 1024
COUNTS = [400, 200, 30, 12, 12] + [4] * 10 + [1] * 40  # These reach every path of each back end.


def cut(source: Path, target: Path, layers: int, experts: int) -> None:
    file = open_model(source)
    architecture = file.metadata["general.architecture"]
    writer = gguf.GGUFWriter(target, architecture)
    changed = {f"{architecture}.block_count": layers, f"{architecture}.expert_count": experts}
    for key, value in file.metadata.items():
        if key.startswith(f"{architecture}."):
            writer.add_key_value(key, changed.get(key, value), gguf.GGUFValueType.get_type(value))
    for name, tensor in file.tensors.items():
        if not name.startswith("blk.") or int(name.split(".")[1]) < layers:
            by_expert = "_exps" in name or "gate_inp" in name
            by_token = name in ("token_embd.weight", "output.weight")
            kept = experts if by_expert else VOCAB if by_token else None
            writer.add_tensor(name, tensor.data[:kept], raw_dtype=tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def compare(path: Path) -> None:
    tokens = random.Random(0).choices(range(VOCAB), k=sum(COUNTS))
    exact = strata_logits(path, ReferenceKernels(), tokens, COUNTS)
    gpu, cpu = (strata_logits(path, open_device(name, None), tokens, COUNTS) for name in ("cuda", "cpu"))
    print(f"{path.name}, mean KL and top-1: CPU to GPU {distance(cpu, gpu)}")
    print(f"  from exact arithmetic to GPU {distance(exact, gpu)}, to CPU {distance(exact, cpu)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    cutting = commands.add_parser("cut")
    comparing = commands.add_parser("compare")
    cutting.add_argument("source", type=Path)
    cutting.add_argument("target", type=Path)
    cutting.add_argument("--layers", type=int, default=3)
    cutting.add_argument("--experts", type=int, default=10)
    cutting.set_defaults(run=cut)
    comparing.add_argument("path", type=Path)
    comparing.set_defaults(run=compare)
    args = vars(parser.parse_args())
    args.pop("run")(**args)


if __name__ == "__main__":
    main()
