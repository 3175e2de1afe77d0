"""Granite MoE: Llama with routed experts and four multipliers."""

from gguf import GGUFWriter

from strata.weights.convert.checkpoint import Checkpoint
from strata.weights.convert.decoder import Decoder
from strata.weights.convert.keys import Positive, Size
from strata.weights.convert.weight import NamedWeights

# The router, the fused gate and up, and down: as published, and as transformers names them in memory.
PUBLISHED_NAMES = ("router.layer.weight", "input_linear.weight", "output_linear.weight")
MODULE_NAMES = ("router.weight", "experts.gate_up_proj", "experts.down_proj")


class GraniteMoe(Decoder):
    architecture = "granitemoe"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.experts = self.config.get("num_local_experts", Size)

    def describe(self, writer: GGUFWriter, mtp: int) -> None:
        super().describe(writer, mtp)
        writer.add_expert_count(self.experts)
        writer.add_expert_used_count(self.config.get("num_experts_per_tok", Size))
        writer.add_attention_scale(self.config.get("attention_multiplier", Positive, 1.0))
        writer.add_embedding_scale(self.config.get("embedding_multiplier", Positive, 1.0))
        writer.add_residual_scale(self.config.get("residual_multiplier", Positive, 1.0))
        writer.add_logit_scale(self.config.get("logits_scaling", Positive, 1.0))

    def feed_forward(self, layer: str) -> NamedWeights:
        prefix = layer + "block_sparse_moe."
        names = MODULE_NAMES if prefix + MODULE_NAMES[0] in self.checkpoint.remaining else PUBLISHED_NAMES
        router, gate_up, down = (prefix + name for name in names)
        yield "ffn_gate_inp", self.take(router, self.experts, self.width)
        fused = self.take(gate_up, self.experts, 2 * self.inner, self.width)
        yield "ffn_gate_exps", fused.cut(0, self.inner)
        yield "ffn_up_exps", fused.cut(self.inner, 2 * self.inner)
        yield "ffn_down_exps", self.take(down, self.experts, self.width, self.inner)
