"""Keeps the offloaded experts' measured settings, so that a restart skips the measuring.

Each machine, model and plan has a JSON file of its own, named by a hash of them. The file only saves time, so no fault
in it is an error: the settings are then measured again.
"""

import hashlib
import logging
import math
from pathlib import Path
from typing import Annotated

import msgspec
import torch
from huggingface_hub import constants
from msgspec import Meta, Struct

from strata.experts.division import Divider
from strata.experts.layer import Experts
from strata.experts.pools import find_pools
from strata.experts.store import ExpertPlan
from strata.messages import RunnerOptions
from strata.util.cpus import cpu_name
from strata.util.files import replacing

log = logging.getLogger(__name__)

# It is part of every file's name. Raise it when the format or the way of measuring changes.
VERSION = 4


class Setup(Struct, frozen=True):
    """Everything that the best settings depend on."""

    gpu: str
    cpu: str
    threads: int
    model: str
    layers: int  # With experts, an MTP block included.
    slot_twentieths: int  # The share of experts in VRAM. It is coarse, since a desktop's share of VRAM keeps moving.
    file_twentieths: int  # The share that lies only in the file.
    max_rows: int
    pcie_frac: float | None  # This and the next two are the flags.
    prefetch: int | None
    hybrid_rows: int | None


class Settings(Struct, frozen=True):
    pcie_frac: Annotated[float, Meta(ge=0, le=1)]
    prefetch: Annotated[int, Meta(ge=0, le=64)]
    prefetch_from_rows: Annotated[int, Meta(ge=1)]  # Smaller steps do not prefetch.
    hybrid_rows: Annotated[int, Meta(ge=0)]


def describe_setup(
    options: RunnerOptions,
    device: torch.device,
    threads: int,
    model: str,
    layers: list[Experts],
    plan: ExpertPlan,
    max_rows: int,
) -> Setup:
    experts = Divider(find_pools(layers), options.deterministic)
    return Setup(
        gpu=_describe_gpu(device),
        cpu=cpu_name(),
        threads=threads,
        model=model,
        layers=len(layers),
        slot_twentieths=round(20 * plan.vram / experts.vram_bytes),
        file_twentieths=math.ceil(20 * plan.file / experts.ram_bytes),
        max_rows=min(max_rows, options.context or max_rows),
        pcie_frac=options.pcie_frac,
        prefetch=options.prefetch,
        hybrid_rows=options.hybrid_rows,
    )


def _describe_gpu(device: torch.device) -> str:
    """Name the card and the PCIe slot that it is in."""
    if device.type != "cuda":  # Triton's interpreter stands in for it.
        return device.type
    properties = torch.cuda.get_device_properties(device)
    return f"{properties.name} {properties.uuid} on bus {properties.pci_bus_id}"  # type: ignore[attr-defined]


def path_for(setup: Setup) -> Path:
    name = hashlib.sha256(msgspec.json.encode([VERSION, setup])).hexdigest()[:32]
    return Path(constants.HF_ASSETS_CACHE, "strata", "calibration", f"{name}.json")


def load(path: Path) -> Settings | None:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig", errors="replace"), type=Settings)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError, RecursionError) as error:
        log.warning("Measuring again, since %s cannot be used: %s", path, error)
        return None


def save(path: Path, settings: Settings) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(msgspec.json.encode(settings) + b"\n")
    except OSError as error:
        log.warning("The next start will measure again, since %s cannot be written: %s", path, error.strerror)
