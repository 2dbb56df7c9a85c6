"""The arithmetic that a batch needs, padding and recomputation left out."""

import numpy as np

from ceg_jax.batching.packing import NOTHING, Tokens
from ceg_jax.families.ceg.config import ModelConfig
from ceg_jax.families.ceg.packer import Batch


def training_flops(config: ModelConfig, batch: Batch) -> float:
    """Six operations for each weight that a token meets. Attention's own products, about 1% more, are not counted."""
    bart, square = config.bart, config.bart.d_model**2
    encoder = bart.encoder_layers * (4 * square + 2 * bart.d_model * bart.encoder_ffn_dim)
    decoder = bart.decoder_layers * (6 * square + 2 * bart.d_model * bart.decoder_ffn_dim)
    keys_and_values = bart.decoder_layers * 2 * square

    context, events, ending = _count(batch.context), _count(batch.events), _count(batch.ending)
    remembered = (_count(batch.event_texts) or events) if ending else 0
    labels = sum(int((part.targets != NOTHING).sum()) for part in (batch.event_labels, batch.ending_labels) if part)
    weights_met = (
        encoder * (context + remembered)
        + decoder * (events + ending)
        + keys_and_values * (context * (bool(events) + bool(ending)) + remembered)
        + bart.d_model * bart.vocab_size * labels
    )
    return 6.0 * weights_met


def _count(tokens: Tokens | None) -> int:
    return 0 if tokens is None else int(np.count_nonzero(tokens.layout.stories != NOTHING))
