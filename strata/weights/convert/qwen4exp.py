"""Qwen3.8-Flash-Next: Qwen3.5 with several residual streams, an indexer for attention, and an n-gram table."""

from itertools import count, takewhile

import numpy as np
from gguf import GGUFValueType, GGUFWriter

from strata.errors import StrataError
from strata.weights.convert.checkpoint import Checkpoint
from strata.weights.convert.family import block
from strata.weights.convert.keys import Count, Size, add_keys, require
from strata.weights.convert.qwen35 import Qwen35Moe
from strata.weights.convert.weight import NamedWeights, Weight


class Qwen4Exp(Qwen35Moe):
    architecture = "qwen4exp"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = self.config
        if (gate := config.get("output_gate_type", str, "silu")) != "sigmoid":
            raise StrataError(f"the output_gate_type {gate!r} is not supported, only sigmoid")
        require(config, norm_topk_prob=True, indexer_kv_heads=1, ple_embed_dim=self.width)
        self.streams, self.rank = config.get("hc_count", Size, 4), config.get("hc_lowrank", Size, 320)
        self.index_heads, self.index_size = config.get("indexer_n_heads", Size), config.get("indexer_head_dim", Size)

        ple_layers = config.get("ple_layer_ids", list[Size])
        if len(ple_layers) != 1:
            raise StrataError(f"the ple_layer_ids {ple_layers} are not supported, only one layer")
        self.ple_layer = ple_layers[0] - 1
        self.ple = f"model.layers.{self.ple_layer}.ple."
        self.ple_taps = config.get("ple_conv_kernel_size", Size, 4)
        self.ngram, self.heads_per_ngram = config.get("ngram_size", Size, 3), config.get("heads_per_ngram", Size, 8)
        heads = (self.ngram - 1) * self.heads_per_ngram
        if not heads or self.width % heads:
            raise StrataError(f"the hidden_size {self.width} does not divide among {heads} n-gram heads")
        self.row_width = self.width // heads
        self.hashing = {
            key: checkpoint.take_integers(f"{self.ple}ple_embedding.{name}", length)
            for key, name, length in (
                ("layer_multipliers", "layer_multipliers", self.ngram),
                ("head_offsets", "ngram_heads_offsets", heads),
                ("head_vocab_sizes", "ngram_heads_vocab_sizes", heads),
            )
        }

    def describe(self, writer: GGUFWriter, mtp: int) -> None:
        super().describe(writer, mtp)
        config, ratio = self.config, self.config.get("indexer_compress_ratio", Size)
        ratios = [0 if self.is_recurrent(index) else ratio for index in range(self.layers)]
        eos = config.get("eos_token_id", Count | list[Count])
        keys = {
            "hyper_connection.count": self.streams,
            "hyper_connection.low_rank": self.rank,
            "attention.indexer.head_count": self.index_heads,
            "attention.indexer.key_length": self.index_size,
            "attention.indexer.top_k": config.get("indexer_budget", Size),
            "attention.compress_ratios": ratios + [ratio] * mtp,
        }
        add_keys(writer, keys)
        if mtp:
            return
        if eos == []:
            raise StrataError("the n-gram table needs an eos_token_id in config.json")
        keys = {
            "ple.layers": [self.ple_layer],
            "ple.ngram_size": self.ngram,
            "ple.heads_per_ngram": self.heads_per_ngram,
            "ple.conv_kernel": self.ple_taps,
            "ple.eos_token_id": eos[0] if isinstance(eos, list) else eos,
            "ple.image_token_id": config.get("image_token_id", Count, None),
            "embedding_length_per_layer_input": self.row_width,
        }
        add_keys(writer, keys)
        for key, values in self.hashing.items():
            name = f"{self.architecture}.ple.{key}"
            writer.add_key_value(name, values.tolist(), GGUFValueType.ARRAY, GGUFValueType.UINT64)

    def weights(self) -> NamedWeights:
        yield "token_embd.weight", self.take("model.embed_tokens.weight", self.vocab_size, self.width)
        for index in range(self.layers):
            yield from block(index, self.layer(f"model.layers.{index}.", self.is_recurrent(index)))
        yield from block(self.ple_layer, self._ple())
        for name, weight in self._mixer("output_hc", "model.hyper_connection_mixer."):
            yield name + ".weight", weight
        yield from self.head()
        yield "per_layer_token_embd.weight", self._table(self.ple + "ple_embedding.ngram_embedding.")

    def mtp_file(self) -> NamedWeights:
        if "mtp.fc_hidden.weight" in self.checkpoint.remaining:
            yield from block(self.layers, self._mtp())

    def layer(self, prefix: str, recurrent: bool) -> NamedWeights:
        for name, source in (("hc_attn", "attn_hyper_connection."), ("hc_ffn", "mlp_hyper_connection.")):
            yield from self._mixer(name, prefix + source)
            inject = prefix + source + "block_inject_weight.weight"
            yield name + "_inject", self.take(inject, self.streams, self.streams * self.width)
        if recurrent:
            yield from self.delta_net(prefix + "linear_attn.")
        else:
            yield from self.attention(prefix + "self_attn.")
            yield from self._indexer(prefix + "self_attn.indexer.")
        yield from self.feed_forward(prefix + "mlp.")

    def _mixer(self, name: str, prefix: str) -> NamedWeights:
        wide = self.streams * self.width
        yield name + "_norm", self.norm(prefix + "hc_norm", wide)
        yield name + "_down", self.take(prefix + "input_mix_weight_down.weight", self.rank, wide)
        yield name + "_up", self.take(prefix + "input_mix_weight_up.weight", wide, self.rank)

    def _indexer(self, prefix: str) -> NamedWeights:
        queries = self.index_heads * self.index_size
        fused = self.take(prefix + "index_qk_proj.weight", queries + self.index_size, self.width)
        yield "indexer.q_proj", fused.cut(0, queries)
        yield "indexer.k_proj", fused.cut(queries, queries + self.index_size)
        yield "indexer.q_norm", self.norm(prefix + "q_layernorm", self.index_size)
        yield "indexer.k_norm", self.norm(prefix + "k_layernorm", self.index_size)

    def _ple(self) -> NamedWeights:
        wide = self.streams * self.width
        yield "ple_key", self.take(self.ple + "key_proj.weight", wide, self.width)
        yield "ple_value", self.take(self.ple + "value_proj.weight", self.width, self.width)
        for name in ("norm_key", "norm_query", "norm_conv"):
            yield "ple_" + name, self.norm(self.ple + name, wide)
        yield "ple_conv1d", self.take(self.ple + "conv1d.weight", wide, 1, self.ple_taps).select(np.arange(wide))

    def _table(self, prefix: str) -> Weight:
        found = self.checkpoint.remaining
        names = list(takewhile(found.__contains__, (f"{prefix}shard_{index}.weight" for index in count())))
        table = Weight.join([self.take(name, -1, self.row_width) for name in names or [prefix + "weight"]])
        needed = (self.hashing["head_offsets"] + self.hashing["head_vocab_sizes"]).max()
        if table.shape[0] < needed:
            raise StrataError(f"the shards of {prefix}weight have {table.shape[0]} rows, but its heads need {needed}")
        return table

    def _mtp(self) -> NamedWeights:
        embedding, hidden = (
            self.take(f"mtp.fc_{name}.weight", self.width, self.width) for name in ("embedding", "hidden")
        )
        yield "nextn.eh_proj", embedding.beside(hidden)
        yield "nextn.enorm", self.norm("mtp.pre_fc_norm_embedding", self.width)
        yield "nextn.hnorm", self.norm("mtp.pre_fc_norm_hidden", self.streams * self.width)
        yield from self.layer("mtp.layers.0.", recurrent=False)
        yield from self._mixer("nextn.hc_head", "mtp.hyper_connection_mixer.")
