"""Llama 2 and 3, SmolLM and others of that shape."""

from strata.weights.convert.decoder import Decoder
from strata.weights.convert.weight import NamedWeights


class Llama(Decoder):
    architecture = "llama"

    def feed_forward(self, layer: str) -> NamedWeights:
        yield "ffn_gate", self.take(layer + "mlp.gate_proj.weight", self.inner, self.width)
        yield "ffn_up", self.take(layer + "mlp.up_proj.weight", self.inner, self.width)
        yield "ffn_down", self.take(layer + "mlp.down_proj.weight", self.width, self.inner)
