import errno
import hashlib
import json
import os
from pathlib import Path
from types import SimpleNamespace

import gguf
import huggingface_hub
import numpy as np
import pytest

from strata.experts import profile
from strata.weights.reader import open_model
from strata.weights.stored import ModelFile, QuantType, StoredTensor

# As the first release wrote it. Every later one must read this.
VERSION_1 = b'{"version": 1, "model": "abc", "counts": [\n[3,0,12],\n[0.5,7.0]\n]}\n'
COUNTS, SIZES = [[3, 0, 12], [0.5, 7]], [3, 2]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "profile.json"


def save(path, counts=COUNTS):
    profile.save(path, "abc", [np.array(layer) for layer in counts])


def load(path):
    counts = profile.load(path, "abc", SIZES)
    return counts and [layer.tolist() for layer in counts]


def test_a_profile_serves_with_and_without_the_mtp_block(path, caplog):
    path.write_bytes(VERSION_1)
    assert [layer.tolist() for layer in profile.load(path, "abc", [*SIZES, 2])] == [*COUNTS, [0, 0]]
    assert [layer.tolist() for layer in profile.load(path, "abc", SIZES[:1])] == COUNTS[:1] and not caplog.records


def assert_one_warning(caplog, path, cause):
    (record,) = caplog.records
    assert record.levelname == "WARNING" and "\n" not in record.message
    assert str(path) in record.message and cause in record.message.replace(str(path), "")


@pytest.mark.parametrize("text", [VERSION_1, b"\xef\xbb\xbf" + VERSION_1.replace(b"\n", b"\r\n\r\n")])
def test_version_1_loads(path, text, caplog):
    path.write_bytes(text)
    assert load(path) == COUNTS and not caplog.records


def test_saving_makes_the_folder_and_one_json_file(tmp_path, caplog):
    path = tmp_path / "new" / "folder" / "profile.json"
    assert load(path) is None
    save(path, [[1], [2]])
    save(path)
    assert json.loads(path.read_text()) == {"version": 1, "model": "abc", "counts": COUNTS}
    assert load(path) == COUNTS and list(path.parent.iterdir()) == [path] and not caplog.records


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"", "damaged"),
        (VERSION_1[:-9], "damaged"),
        (bytes(range(256)), "damaged"),
        (b"[]", "damaged"),
        (b'{"x":' + b"[" * 100_000, "damaged"),
        *((VERSION_1.replace(b"12", bad), "damaged") for bad in (b"-1", b"NaN", b"1e999", b"1e300", b"null", b'"1"')),
        (VERSION_1.replace(b": 1,", b": 0,"), "damaged"),
        (VERSION_1.replace(b"abc", b"xyz"), "another model"),
        (VERSION_1.replace(b",12", b""), "layers and experts"),
        (VERSION_1.replace(b"[0.5,7.0]", b"[0.5,7.0],[1],[2]"), "layers and experts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_profile_is_ignored_and_then_replaced(path, text, cause, caplog):
    path.write_bytes(text)
    assert load(path) is None
    save(path)
    assert load(path) == COUNTS
    assert_one_warning(caplog, path, cause)


@pytest.mark.parametrize("action", [load, save])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.write_bytes(b'\xef\xbb\xbf{"layers": {}, "version": 2}\r\n'), "version 2"),
        (lambda path: path.write_bytes(VERSION_1 + b" " * profile.MAX_BYTES), "at most"),
        (Path.mkdir, "not a regular file"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.symlink_to(path), "symbolic links"),
    ],
)
def test_what_this_release_cannot_read_is_left_alone(path, action, make, cause, caplog):
    make(path)
    before = path.lstat()
    assert action(path) is None
    assert (path.lstat().st_ino, path.lstat().st_size) == (before.st_ino, before.st_size)
    assert_one_warning(caplog, path, cause)


def test_a_full_disk_keeps_the_old_profile(path, monkeypatch, caplog):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_bytes(VERSION_1)
    monkeypatch.setattr(os, "fsync", fail)
    save(path, [[1, 1, 1], [1, 1]])
    assert path.read_bytes() == VERSION_1 and list(path.parent.iterdir()) == [path]
    assert_one_warning(caplog, path, "No space left")


def test_a_folder_that_cannot_be_made(path, caplog):
    path.touch()
    save(path / "profile.json")
    assert_one_warning(caplog, path, "Not a directory")


def test_bad_counts_keep_the_old_profile(path, caplog):
    path.write_bytes(VERSION_1)
    save(path, [[1, np.nan, 1], [1, 1]])
    assert path.read_bytes() == VERSION_1
    assert_one_warning(caplog, path, "counts")


def test_saving_follows_a_link(path, tmp_path):
    path.symlink_to(tmp_path / "target")
    save(path)
    assert path.is_symlink() and load(tmp_path / "target") == COUNTS


def write_model(path, tuned=None):
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    for name, shape in {"norm": (32,), "attention": (16, 32), "experts": (4, 8, 32)}.items():
        writer.add_tensor(name, random.standard_normal(shape, np.float32) + np.float32(0.001 * (name == tuned)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_identity_follows_the_weights_and_not_the_path(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    files = [
        open_model(write_model(tmp_path / f"{name}.gguf", name)) for name in (None, "norm", "attention", "experts")
    ]
    moved = open_model(files[0].path.rename(tmp_path / "moved.gguf"))
    assert len(set(map(profile.identity, files))) == len(set(map(profile.default_path, files))) == 4
    assert profile.identity(moved) == profile.identity(files[0])
    assert profile.default_path(moved) == profile.default_path(files[0])
    assert profile.default_path(moved).is_relative_to(tmp_path / "assets" / "strata")


def test_identity_is_the_same_in_every_release():
    tensor = StoredTensor(QuantType.F32, (3, 1), np.arange(12, dtype=np.uint8).reshape(3, 4))
    expected = hashlib.sha256(b'["w",0,[3,1]]\x04\x05\x06\x07').hexdigest()[:32]
    assert profile.identity(ModelFile(Path("m.gguf"), {}, {"w": tensor})) == expected


def test_layers_that_another_stage_did_not_count_still_get_their_share():
    layers = [SimpleNamespace(top_k=top_k, in_mtp_block=False) for top_k in (2, 2, 2, 1)]
    layers.append(SimpleNamespace(top_k=2, in_mtp_block=True))
    counts = [np.array(each) for each in ([0, 0], [15, 5], [150, 50], [10, 80], [3, 1])]
    evened = [each.tolist() for each in profile.with_even_layers(counts, layers)]
    assert evened == [[100, 100], [150, 50], [150, 50], [10, 80], [3, 1]]
