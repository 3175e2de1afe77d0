"""Encoders that turn a picture into rows for the language model."""

from pathlib import Path

import torch

from strata.vision.encoder import Encoder
from strata.vision.qwen import QwenEncoder
from strata.vision.radio import RadioEncoder
from strata.vision.tower import Tower
from strata.weights.projector import QWEN, RADIO
from strata.weights.reader import open_model

__all__ = ["Encoder", "open_encoder"]

ENCODERS: dict[object, type[Encoder]] = {RADIO: RadioEncoder, QWEN: QwenEncoder}


def open_encoder(projector: Path, device: torch.device, width: int) -> Encoder:
    """`width` is that of the language model."""
    tower = Tower(open_model(projector), device)
    made_for = tower.projector.width
    tower.require(made_for == width, f"it is for a model of width {made_for}, and this one has {width}")
    encoder = ENCODERS[tower.projector.kind](tower)
    tower.finish()
    return encoder
