"""BART's sizes."""

from dataclasses import dataclass, field, replace
from typing import Self

from ceg_jax.nn.compute import Compute


@dataclass(frozen=True)
class BartConfig:
    """The fields of BART's config.json that shape the network, under their own names. The defaults are BART-base."""

    vocab_size: int = 50265
    d_model: int = 768
    encoder_layers: int = 6
    decoder_layers: int = 6
    encoder_attention_heads: int = 12
    decoder_attention_heads: int = 12
    encoder_ffn_dim: int = 3072
    decoder_ffn_dim: int = 3072
    max_position_embeddings: int = 1024
    activation_function: str = "gelu"
    scale_embedding: bool = False
    dropout: float = 0.1
    attention_dropout: float = 0.1
    activation_dropout: float = 0.1


@dataclass(frozen=True)
class StackConfig:
    bart: BartConfig
    compute: Compute = field(default=Compute(), kw_only=True)

    def with_fused(self, fused: bool) -> Self:
        return replace(self, compute=replace(self.compute, fused=fused))
