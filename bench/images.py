"""Times Nemotron's image encoder at its full size, with random weights, and checks its memory against the plan.

    python bench/images.py              # on a GPU; writes 1.7 GB to the temporary folder, and downloads nothing
    python bench/images.py --layers 2   # on the CPU, where only the smallest image is timed

The exit status is 1 if an image took more memory than was planned.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np
import torch

from strata.messages import ImageInput
from strata.vision import Encoder, open_encoder

LAYERS = 32
WIDTH = 1280
HIDDEN = 5120
MERGER = 20480
MODEL_WIDTH = 4096
KEYS = {
    "embedding_length": WIDTH,
    "feed_forward_length": HIDDEN,
    "attention.head_count": 16,
    "patch_size": 16,
    "projection_dim": MODEL_WIDTH,
    "image_min_pixels": 1024 * 256,
    "image_max_pixels": 13312 * 256,
}
# Each size of image has its number of runs. The last two are the largest.
SIZES = {(640, 480): 30, (1920, 1080): 5, (2048, 1664): 3, (212992, 16): 1}
MIB = 2**20


def write_projector(path: Path, layers: int = LAYERS) -> None:
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_string("clip.projector_type", "nemotron_omni")
    for key, value in (KEYS | {"block_count": layers}).items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    writer.add_array("clip.vision.image_mean", [0.48, 0.46, 0.41])
    writer.add_array("clip.vision.image_std", [0.27, 0.26, 0.28])
    pool = (0.02 * torch.randn(WIDTH * HIDDEN)).bfloat16().view(torch.uint16).numpy()
    pool = np.tile(pool, 4 * MERGER // HIDDEN)  # Every tensor is cut from this.

    def random(name: str, *shape: int) -> None:
        writer.add_tensor(name, pool[: np.prod(shape)].reshape(shape), raw_dtype=gguf.GGMLQuantizationType.BF16)

    def layer(name: str, outputs: int, inputs: int | None = None) -> None:
        """Add a linear layer, or a norm if it has no `inputs`."""
        if inputs:
            random(f"{name}.weight", outputs, inputs)
        else:
            writer.add_tensor(f"{name}.weight", np.ones(outputs, np.float32))
        random(f"{name}.bias", outputs)

    random("v.patch_embd.weight", WIDTH, 3, 16, 16)
    random("v.position_embd.weight", 128 * 128, WIDTH)
    random("v.class_embd", 10, WIDTH)
    for index in range(layers):
        shapes = {"ln1": (WIDTH,), "attn_qkv": (3 * WIDTH, WIDTH), "attn_out": (WIDTH, WIDTH)}
        shapes |= {"ln2": (WIDTH,), "ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
        for name, shape in shapes.items():
            layer(f"v.blk.{index}.{name}", *shape)
    layer("v.post_ln", WIDTH)
    writer.add_tensor("mm.model.mlp.0.weight", np.ones(4 * WIDTH, np.float32))
    random("mm.model.mlp.1.weight", MERGER, 4 * WIDTH)
    random("mm.model.mlp.3.weight", MODEL_WIDTH, MERGER)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_image(encoder: Encoder, width: int, height: int) -> ImageInput:
    rows, columns = encoder.projector.grid(width, height)
    width = min(width, columns * encoder.projector.side)
    height = min(height, rows * encoder.projector.side)
    return ImageInput(0, width, height, np.random.default_rng(0).bytes(3 * width * height), rows, columns)


def milliseconds(encoder: Encoder, image: ImageInput) -> tuple[float, float]:
    """Return the times from pixels in RAM until the last launch, and until the rows are there."""
    started = time.perf_counter()
    stages = encoder.encode(image)
    try:
        while True:
            next(stages)
    except StopIteration as end:
        launched = time.perf_counter()
        if not end.value.sum().isfinite():  # This waits for the GPU.
            raise SystemExit("the rows are not finite") from None
    return 1000 * (launched - started), 1000 * (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    on_gpu = args.device.type == "cuda"
    with tempfile.TemporaryDirectory() as folder:
        write_projector(Path(folder, "mmproj.gguf"), args.layers)
        encoder = open_encoder(Path(folder, "mmproj.gguf"), args.device, MODEL_WIDTH)
    weights = torch.cuda.memory_allocated(args.device) if on_gpu else 0
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(args.device)
    print(f"{torch.cuda.get_device_name(args.device)}, weights {weights / MIB:.0f} MiB" if on_gpu else "CPU")
    planned = encoder.working_bytes()
    peak = 0
    for (width, height), runs in SIZES.items() if on_gpu else [((640, 480), 1)]:
        image = random_image(encoder, width, height)
        _, first = milliseconds(encoder, image)
        timings = [milliseconds(encoder, image) for _ in range(runs)]
        launches, median = map(statistics.median, zip(*timings, strict=True))
        line = f"{width}x{height}, {image.tokens} tokens: {median:.1f} ms"
        line += f" (launches {launches:.1f}, first {first:.1f})"
        if on_gpu:
            used = torch.cuda.max_memory_allocated(args.device) - weights
            peak = max(peak, used)
            torch.cuda.reset_peak_memory_stats(args.device)
            line += f"; peak {used / MIB:.0f} MiB"
        print(line, flush=True)
    print(f"planned {planned / MIB:.0f} MiB")
    raise SystemExit(int(peak > planned))


if __name__ == "__main__":
    main()
