"""Writes a GGUF with random weights. `synth.py` has the models' shapes, and says how the weights route."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from math import prod
from typing import NamedTuple

import gguf
import numpy as np

from strata.weights.stored import BLOCK_SIZES, decode
from strata.weights.stored import QuantType as Q

RNG = np.random.default_rng(0)
POOL_BYTES = 48 << 20
WEIGHT_STD = 0.016
EMBEDDING_STD = 64.0
SCALE_OFFSET = {Q.Q2_K: 80, Q.Q3_K: 108, Q.Q6_K: 208}  # A block's scale starts at this byte, or else at 0.
MIN_OVER_SCALE = {Q.Q2_K: 1.5, Q.Q4_K: 7.5, Q.Q5_K: 15.5, Q.Q4_1: -7.5, Q.Q5_1: -15.5}  # This centres the weights.
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
IMAGE_MARKERS = ["<img>", "<image>", "</img>"]  # Nemotron's
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@cache
def random_blocks(kind: Q) -> np.ndarray:
    """Return a pool of valid blocks, one a row, that every tensor of this type is cut from."""
    size = BLOCK_SIZES[kind][1]
    if kind in (Q.F32, Q.F16, Q.BF16):
        values = RNG.standard_normal((POOL_BYTES // size, 1), np.float32) * WEIGHT_STD
        return gguf.quantize(values, kind).view(np.uint8)
    blocks = RNG.integers(0, 256, (POOL_BYTES // size, size), np.uint8)
    if kind == Q.MXFP4:
        blocks[:, 0] = 119  # This is a scale of 1/256.
        return blocks
    if kind == Q.NVFP4:
        blocks[:, :4] = 3  # These are scales of 3/512.
        return blocks

    def set_scale(d: float) -> None:
        scales = np.float16([d, d * MIN_OVER_SCALE[kind]] if kind in MIN_OVER_SCALE else [d]).view(np.uint8)
        if kind == Q.IQ1_M:  # Its scale lies in the top nibbles of the last four words.
            nibbles = scales.view(np.uint16) >> [0, 4, 8, 12] & 15
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
            return
        at = SCALE_OFFSET.get(kind, 0)
        blocks[:, at : at + len(scales)] = scales

    set_scale(1.0)
    set_scale(WEIGHT_STD / decode(blocks[:4096], kind).std())
    if kind == Q.Q2_0:  # Its codes run from -1 to 2, so only scales of both signs centre the weights.
        blocks[::2, 1] |= 0x80
    return blocks


def common_share(experts: int, used: int, cached: float, hits: float) -> float:
    """Return the share of embedding variance in the common direction that gives this routing skew."""
    bias = RNG.standard_normal((16, 1, experts))
    noise = RNG.standard_normal((16, 256, experts))
    popular = bias >= np.quantile(bias, 1 - cached, axis=-1, keepdims=True)
    low = 0.0
    high = 1.0
    for _ in range(12):
        share = (low + high) / 2
        chosen = np.argpartition(-(share**0.5 * bias + (1 - share) ** 0.5 * noise), used, axis=-1)[..., :used]
        low, high = (share, high) if np.take_along_axis(popular, chosen, -1).mean() < hits else (low, share)
    return share


class Tensor(NamedTuple):
    kind: Q
    shape: tuple[int, ...]
    data: np.ndarray | None = None  # Without data, it is cut from the pool of random blocks.

    @property
    def size(self) -> int:
        values, size = BLOCK_SIZES[self.kind]
        return prod(self.shape) // values * size


class File:
    """Shapes are in NumPy order: (experts, out, in)."""

    has_weights = True  # Otherwise they are left as holes.

    def __init__(self, path: str, arch: str, pre: str, vocab: int, width: int, skew: float, keys: dict) -> None:
        self.path = path
        self.writer = gguf.GGUFWriter(f"{path}.part", arch)
        self.tensors: dict[str, Tensor] = {}
        for key, value in {"context_length": 262144, "embedding_length": width, **keys}.items():
            if isinstance(value, np.ndarray):
                types = gguf.GGUFValueType
                self.writer.add_key_value(f"{arch}.{key}", value.tolist(), types.ARRAY, types.UINT64)
                continue
            kind = {bool: "bool", int: "uint32", float: "float32", str: "string", list: "array"}[type(value)]
            getattr(self.writer, "add_" + kind)(f"{arch}.{key}", value)
        self._tokenizer(pre, vocab)
        self._embedding(vocab, width, skew)
        self.matrix("output", Q.Q8_0, vocab, width)

    def _tokenizer(self, pre: str, vocab: int) -> None:
        printable = [*range(33, 127), *range(161, 173), *range(174, 324)]
        tokens = [*SPECIALS, *map(chr, printable), "ab"]
        tokens += [f"Ġw{i}" for i in range(len(tokens), vocab - len(IMAGE_MARKERS))] + IMAGE_MARKERS
        w = self.writer
        w.add_tokenizer_model("gpt2")
        w.add_tokenizer_pre(pre)
        w.add_token_list(tokens)
        w.add_token_types([3 if token in SPECIALS + IMAGE_MARKERS else 1 for token in tokens])
        w.add_token_merges(["a b"])
        w.add_bos_token_id(0)
        w.add_eos_token_id(2)
        w.add_add_bos_token(False)
        w.add_chat_template(TEMPLATE)

    def _embedding(self, vocab: int, width: int, skew: float) -> None:
        if not self.has_weights:
            return self.matrix("token_embd", Q.Q8_0, vocab, width)
        common = (RNG.choice([-1, 1], width) * round(32 * skew**0.5)).astype(np.int8).reshape(-1, 32)
        spread = round(32 * (3 * (1 - skew)) ** 0.5)
        blocks = RNG.integers(-spread, spread + 1, (vocab, width // 32, 34), np.int8)
        blocks[..., 2:] += common
        blocks[..., :2] = np.float16([EMBEDDING_STD / 32]).view(np.int8)
        self.tensors["token_embd.weight"] = Tensor(Q.Q8_0, (vocab, width), blocks)

    def matrix(self, name: str, kind: Q, *shape: int) -> None:
        self.tensors[name + ".weight"] = Tensor(kind, shape)

    def array(self, name: str, values: np.ndarray) -> None:
        self.tensors[name] = Tensor(Q.I32 if values.dtype == np.int32 else Q.F32, values.shape, values)

    def filled(self, name: str, value: float, *shape: int) -> None:
        self.array(name, np.full(shape, value, np.float32))

    def norm(self, name: str, *shape: int) -> None:
        self.filled(name + ".weight", 1.0, *shape)

    def retype_experts(self, kind: Q) -> None:
        """Give the routed experts this type. A matrix whose rows do not fill its blocks keeps the one that it has."""
        block_values, _ = BLOCK_SIZES[kind]
        experts = {name: tensor for name, tensor in self.tensors.items() if name.endswith("_exps.weight")}
        misfits = {name for name, tensor in experts.items() if tensor.shape[-1] % block_values}
        self.tensors |= {name: Tensor(kind, tensor.shape) for name, tensor in experts.items() if name not in misfits}
        if misfits:
            example = experts[min(misfits)]
            print(f"{len(misfits)} tensors such as {min(misfits)} stay {example.kind.name}, since rows of", end=" ")
            print(f"{example.shape[-1]} do not fill {kind.name}'s blocks of {block_values}")

    def write(self) -> None:
        """Write the file, and name it last. One that was cut short would load, and hit every cache."""
        w = self.writer
        part = f"{self.path}.part"
        for name, tensor in self.tensors.items():
            w.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.size, raw_dtype=tensor.kind)
        w.write_header_to_file()
        w.write_kv_data_to_file()
        w.write_ti_data_to_file()
        w.close()
        pieces = []
        offset = w.ggml_pad(os.path.getsize(part), 32)
        for tensor in self.tensors.values():
            at = offset
            count = tensor.size
            while self.has_weights and at < offset + count:
                if tensor.data is None:
                    pool = random_blocks(tensor.kind)
                    piece = pool[RNG.integers(len(pool) // 2) :].reshape(-1)
                else:
                    piece = tensor.data.view(np.uint8).reshape(-1)[at - offset :][:POOL_BYTES]
                pieces.append((piece[: offset + count - at], at))
                at += len(piece)
            offset = w.ggml_pad(offset + count, 32)
        with open(part, "r+b") as out, ThreadPoolExecutor() as threads:
            out.truncate(offset)
            list(threads.map(lambda job: os.pwrite(out.fileno(), *job), pieces))
        os.replace(part, self.path)
        print(f"{self.path}: {offset / 1e9:.1f} GB")
