import os
import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from strata.errors import StrataError
from strata.weights.reader import open_model
from strata.weights.stored import BLOCK_SIZES, SUPPORTED_TYPES, QuantType

VALUES = {
    "uint8": 200, "int8": -100, "uint16": 60000, "int16": -30000, "uint32": 4 * 10**9, "int32": -(2 * 10**9),
    "uint64": 2**63, "int64": -(2**62), "float32": 0.25, "float64": 0.1, "bool": True, "string": "naïve 世界",
    "array": [["a", ""], ["c"]],
}  # fmt: skip


def write(path, alignment=None, **splitting):
    """Write a tensor of every supported type with the gguf package, and return their bytes."""
    writer = gguf.GGUFWriter(path, "test", **splitting)
    if alignment:
        writer.add_custom_alignment(alignment)
    for kind, value in VALUES.items():
        getattr(writer, f"add_{kind}")(kind, value)
    rng, tensors = np.random.default_rng(0), {}
    for type in SUPPORTED_TYPES:
        values, size = BLOCK_SIZES[type]
        tensors[type.name] = rng.integers(0, 256, (2, 3, 256 // values * size), np.uint8)
        writer.add_tensor(type.name, tensors[type.name].view(np.int8), (2, 3, 256), type)  # uint8 needs a known type
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tensors


def assert_holds(model, tensors):
    assert {key: model.metadata[key] for key in VALUES} == VALUES
    assert model.tensors.keys() == tensors.keys()
    for name, tensor in model.tensors.items():
        assert (tensor.type.name, tensor.shape) == (name, (2, 3, 256))
        assert np.array_equal(tensor.data, tensors[name]) and not tensor.data.flags.writeable


def refusal(path):
    with pytest.raises(StrataError) as caught:
        open_model(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(("version", "alignment"), [(3, None), (3, 8), (2, 4096)])
def test_reads_what_the_gguf_package_writes(tmp_path, version, alignment):
    path = tmp_path / "m.gguf"
    tensors = write(path, alignment)
    path.write_bytes(b"GGUF" + struct.pack("<I", version) + path.read_bytes()[8:])
    assert_holds(open_model(path), tensors)


@pytest.mark.parametrize("empty_first", [False, True])
def test_any_shard_opens_the_model(tmp_path, empty_first):
    tensors = write(tmp_path / "m.gguf", split_max_tensors=10, small_first_shard=empty_first)
    shards = sorted(tmp_path.iterdir())
    assert len(shards) == 3 + empty_first
    for shard in shards:
        model = open_model(shard)
        assert model.path == shards[0]
        assert_holds(model, tensors)


def test_a_bad_shard_is_named(tmp_path):
    write(tmp_path / "m.gguf", split_max_tensors=10)
    first, second, third = sorted(tmp_path.iterdir())
    second.write_bytes(third.read_bytes())
    assert f"{second}: a mismatched shard" in refusal(first)
    second.unlink()
    assert f"{second}: shard 2 of 3 is missing" in refusal(third)
    assert "-of-00003.gguf" in refusal(first.rename(tmp_path / "renamed.gguf"))


def test_paths_that_are_not_files(tmp_path):
    assert "No such file" in refusal(tmp_path / "m.gguf")
    assert "directory" in refusal(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(tmp_path / "pipe")


def text(value):
    return struct.pack("<Q", len(value)) + value


def key(name, kind, payload):
    return text(name) + struct.pack("<I", kind) + payload


def tensor(sizes=(32,), type=QuantType.F32, offset=0, name=b"w"):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, type, offset)


def file(keys=(), tensors=()):
    return b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)) + b"".join([*keys, *tensors]) + bytes(512)


BAD_FILES = {
    "is empty": b"",
    "not a GGUF file": b"version https://git-lfs\n",
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "version 1 ": b"GGUF" + struct.pack("<III", 1, 0, 0),
    f"{2**60} tensors": b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
    f"{2**60} keys": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60),
    "past the end": file([key(b"k", 8, struct.pack("<Q", 2**63))]),
    "items in 'k'": file([key(b"k", 9, struct.pack("<IQ", 0, 2**40))]),
    "'k' nests arrays": file([key(b"k", 9, struct.pack("<IQ", 9, 1) * 5000)]),
    "unknown value type 77": file([key(b"k", 77, b"")]),
    "'k' appears twice": file([key(b"k", 0, b"1")] * 2),
    "general.alignment is 0": file([key(b"general.alignment", 4, bytes(4))]),
    "unusable general.alignment": file([key(b"general.alignment", 8, text(b"32"))]),
    "'w' appears twice": file(tensors=[tensor()] * 2),
    "'w' has the unsupported type TQ2_0": file(tensors=[tensor((256,), QuantType.TQ2_0)]),
    "'w' has the unsupported type F8_E4M3": file(tensors=[tensor(type=43)]),
    "fork's layout of Q2_0": file(tensors=[tensor((128, 16), 42), tensor(offset=34 * 16, name=b"x")]) + bytes(512),
    "fork's layout of NVFP4": file(tensors=[tensor((64, 8), 40), tensor(offset=40 * 8, name=b"x")]),
    "Hadamard-folded": file(tensors=[tensor(type=144)]),
    "'w' has the unsupported type number 999": file(tensors=[tensor(type=999)]),
    "'w' has rows of 32 values": file(tensors=[tensor((32, 8), QuantType.Q4_K)]),
    "5 dimensions": file(tensors=[tensor((1,) * 5)]),
    "empty shape": file(tensors=[tensor((0, 2**63))]),
    "offset of the tensor 'w'": file(tensors=[tensor(offset=4)]),
    "truncated: the tensor 'w'": file(tensors=[tensor((2**62, 2**62))]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, cause):
    path = tmp_path / "m.gguf"
    path.write_bytes(BAD_FILES[cause])
    assert cause in refusal(path).removeprefix(str(path))


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    path = tmp_path / "m.gguf"
    write(path)
    for size in [*range(path.stat().st_size - 32, 1200, -499), *range(1200, 3, -1)]:
        os.truncate(path, size)
        assert "truncated" in refusal(path).removeprefix(str(path))


def test_a_corrupted_header_opens_or_is_refused_in_little_memory(tmp_path):
    path = tmp_path / "m.gguf"
    write(path)
    clean, rng, refused = path.read_bytes(), random.Random(0), 0
    tracemalloc.start()
    try:
        for _ in range(1000):
            data = bytearray(clean)
            for _ in range(rng.randint(1, 3)):
                at, junk = rng.randrange(1100), rng.choice([rng.randbytes(1), rng.randbytes(4), b"\xff" * 8, bytes(8)])
                data[at : at + len(junk)] = junk
            path.write_bytes(data)
            try:
                open_model(path)
            except StrataError as error:
                assert "\n" not in str(error)
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert refused > 500
