import json
import shutil

import safetensors.torch

from strata.weights.convert import convert


class Copy:
    """A variant's checkpoint, to change and convert."""

    def __init__(self, tiny, variant, tmp_path):
        self.model, self.original = tiny(variant)
        self.folder = shutil.copytree(self.original.with_name(variant), tmp_path / variant)
        self.load()

    def load(self):
        self.config = json.loads((self.folder / "config.json").read_text())
        self.tensors = safetensors.torch.load((self.folder / "model.safetensors").read_bytes())

    def save(self):
        (self.folder / "config.json").write_text(json.dumps(self.config))
        tensors = {name: tensor.clone() for name, tensor in self.tensors.items()}
        safetensors.torch.save_file(tensors, self.folder / "model.safetensors")

    def convert(self):
        self.save()
        convert(self.folder, self.folder / "m.gguf", "f32")
        return self.folder / "m.gguf"

    def gives_the_same_file(self):
        return self.convert().read_bytes() == self.original.read_bytes()
