"""What fixes a model: BART's sizes, what the generation decoder reads, and how it computes."""

from dataclasses import dataclass, replace

MEMORIES = ("states", "text", "none")
DTYPES = ("float32", "bfloat16")
PRECISIONS = ("default", "high", "highest")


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
class Compute:
    """How the numbers are computed. No part of a saved model."""

    dtype: str = "float32"
    precision: str = "default"
    remat: bool = False
    fused: bool = False  # the kernels of `model.kernels`; they have no forward-mode derivative


@dataclass(frozen=True)
class ModelConfig:
    bart: BartConfig
    memory: str = "states"
    teacher: bool = False  # plain BART that writes events: it has no generation decoder
    compute: Compute = Compute()

    def with_fused(self, fused: bool) -> "ModelConfig":
        return replace(self, compute=replace(self.compute, fused=fused))

    @property
    def writes_events(self) -> bool:
        return self.teacher or self.memory != "none"

    @property
    def writes_endings(self) -> bool:
        return not self.teacher

    @property
    def reads_text(self) -> bool:
        return self.writes_endings and self.memory == "text"
