"""The baselines at a benchmark's sizes, and its stories as they read them."""

import numpy as np

from ceg_jax.batching.pairs import Pairs
from ceg_jax.batching.ragged import Ragged
from ceg_jax.batching.words import WordTokenizer
from ceg_jax.families.ceg.examples import Examples
from ceg_jax.families.gpt2.family import Gpt2Family
from ceg_jax.families.seq2seq.family import Seq2SeqFamily
from ceg_jax.families.simple import SimpleFamily
from ceg_jax.nn.gpt2 import Gpt2Config
from ceg_jax.pipeline.config import load_settings

RECIPES = {name: load_settings(name, {}).joint for name in ("gpt2", "seq2seq")}

GPT2_SIZES = {
    "tiny": Gpt2Config(512, 1024, 32, 1, 2),
    "base": Gpt2Config(50259),
    "large": Gpt2Config(50259, 1024, 1024, 24, 16),
}
SEQ2SEQ_SIZES = {
    "tiny": Seq2SeqFamily.Options(512, 8, 16),
    "base": Seq2SeqFamily.Options(),
    "large": Seq2SeqFamily.Options(width=1024),
}


def spec(name: str, size: str) -> SimpleFamily:
    """Its tokenizer is a stand-in of the right size."""
    if name == "gpt2":
        return Gpt2Family(Gpt2Family.Options(), _numbers(GPT2_SIZES[size].vocab_size), sizes=GPT2_SIZES[size])
    return Seq2SeqFamily(SEQ2SEQ_SIZES[size], _numbers(SEQ2SEQ_SIZES[size].vocabulary))


def pairs(examples: Examples, spec: SimpleFamily) -> Pairs:
    """At the lengths of BART's tokens, which are GPT-2's too. An ending keeps one of its three special tokens."""
    contexts, endings = examples.contexts, examples.endings.take(np.arange(len(examples)), skip=2)
    contexts, endings = (Ragged(part.values % len(spec.tokenizer), part.offsets) for part in (contexts, endings))
    return Pairs(contexts, endings, spec.tokenizer.end)


def _numbers(size: int) -> WordTokenizer:
    return WordTokenizer.of(map(str, range(size)), size)
