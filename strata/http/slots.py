"""llama-server's routes to save, restore and erase a slot, which here stands for the last sequence that ran in it.

A saved slot is an uncompressed ZIP of its files in the cache on disk. Restoring puts them back there.
"""

import asyncio
import os
import re
import shutil
import time
import zipfile
from pathlib import Path
from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from strata.cache.disk import DiskCache
from strata.files import replacing
from strata.http.body import json_response, read
from strata.http.errors import ApiError, BadField
from strata.http.service import service_of
from strata.messages import STORED_NAME
from strata.scheduler.engine import Engine
from strata.scheduler.keeper import Keeper

VERSION, MANIFEST = 1, "slot.json"
MAX_MANIFEST_BYTES = 64 << 20
FILE_NAME = re.compile(r"[^./\\\x00-\x1f\x7f][^/\\\x00-\x1f\x7f]*")


class SlotBody(Struct):
    filename: str


class Manifest(Struct):
    version: int
    identity: str
    tokens: list[Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]]


async def slot_action(request: web.Request) -> web.Response:
    engine, action, began = service_of(request).engine, request.query.get("action"), time.monotonic()
    if (keeper := engine.scheduler.keeper) is None:
        raise ApiError(501, "This server cannot save, restore or erase slots: start it with --slot-save-path.")
    if request.match_info["id"] not in map(str, range(engine.ready.slots)):
        raise BadField("id_slot", f"it must be from 0 to {engine.ready.slots - 1}")
    if action not in ("save", "restore", "erase"):
        raise BadField("action", "it must be save, restore or erase")
    slot = int(request.match_info["id"])
    await engine.until(lambda: not any(each.leaving for each in engine.scheduler.running if each.slot == slot))
    if action == "erase":
        keeper.erase(tokens := keeper.last_in_slot.pop(slot, []))
        await engine.until(lambda: not keeper.disk.deleted and not keeper.writing)
        return json_response({"id_slot": slot, "n_erased": len(tokens)})
    body, path = await read(request, SlotBody, lambda body: locate(Path(keeper.disk.disk.folder), body.filename))
    figures = await (save if action == "save" else restore)(engine, keeper, slot, path)
    timings = {f"{action}_ms": 1000 * (time.monotonic() - began)}
    return json_response({"id_slot": slot, "filename": body.filename, **figures, "timings": timings})


def locate(cache: Path, name: str) -> Path:
    if not FILE_NAME.fullmatch(name) or len(name.encode()) > 255 or name == cache.name:
        raise BadField("filename", "it must be a plain file name, without a folder or a leading dot")
    return cache.with_name(name)


async def save(engine: Engine, keeper: Keeper, slot: int, path: Path) -> dict[str, Any]:
    saving = keeper.save_now(tokens := keeper.last_in_slot.get(slot, []))
    await engine.until(lambda: saving not in keeper.savings)
    disk, stored = keeper.disk.disk, keeper.disk.lookup(tokens, len(tokens))
    if not stored.length and len(tokens) >= engine.ready.page_tokens:
        raise ApiError(409, "The slot could not be saved: it has left the cache, or the disk or --cache-disk is full.")
    try:
        manifest = Manifest(VERSION, disk.identity, tokens)
        size = await asyncio.to_thread(pack, path, manifest, [Path(disk.folder, name) for name in stored.names])
    except OSError as error:
        raise ApiError(500, f"The slot could not be saved: {error.strerror}.") from None
    return {"n_saved": stored.length, "n_written": size}


async def restore(engine: Engine, keeper: Keeper, slot: int, path: Path) -> dict[str, Any]:
    disk = keeper.disk
    try:
        tokens, names, size = await asyncio.to_thread(unpack, path, disk)
    except OSError as error:
        raise BadField("filename", f"it cannot be restored: {error.strerror or error}") from None
    except (zipfile.BadZipFile, msgspec.DecodeError, KeyError, EOFError, ValueError, RuntimeError):
        raise BadField("filename", "it is damaged, or not a slot that Strata saved") from None
    for name in names:
        disk.add(name, disk.size_of(name))
    disk.use(names)
    keeper.last_in_slot[slot] = tokens
    return {"n_restored": disk.lookup(tokens, len(tokens)).length, "n_read": size}


def pack(path: Path, manifest: Manifest, files: list[Path]) -> int:
    with replacing(path) as target:
        with zipfile.ZipFile(target, "w") as archive:
            archive.writestr(MANIFEST, msgspec.json.encode(manifest))
            for file in files:
                archive.write(file, file.name)
        target.flush()
        os.fsync(target.fileno())
        return target.tell()


def unpack(path: Path, cache: DiskCache) -> tuple[list[int], list[str], int]:
    """The tokens, the files that are now in the cache's folder, and the bytes read. A failure leaves no new file."""
    if not path.is_file():
        raise OSError("there is no such file")
    disk = cache.disk
    with zipfile.ZipFile(path) as archive:
        with archive.open(MANIFEST) as source:
            manifest = msgspec.json.decode(source.read(MAX_MANIFEST_BYTES), type=Manifest)
        if (manifest.version, manifest.identity) != (VERSION, disk.identity):
            raise OSError("it was saved with another model, device, cache type or version of Strata")
        sizes = {each.filename: each.file_size for each in archive.infolist() if each.filename != MANIFEST}
        if not all(STORED_NAME.fullmatch(name) and size == cache.size_of(name) for name, size in sizes.items()):
            raise ValueError
        if sum(sizes.values()) > disk.limit:
            raise OSError("it is larger than --cache-disk")
        Path(disk.folder).mkdir(0o700, exist_ok=True)
        new = [file for name in sizes if not (file := Path(disk.folder, name)).exists()]
        try:
            for name in sizes:
                with archive.open(name) as source, replacing(Path(disk.folder, name)) as target:
                    shutil.copyfileobj(source, target)
        except BaseException:
            for file in new:
                file.unlink(missing_ok=True)
            raise
    return manifest.tokens, list(sizes), path.stat().st_size
