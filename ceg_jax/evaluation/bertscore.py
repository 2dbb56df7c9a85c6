"""BERTScore's F1 (Zhang et al., 2020), from its authors' package."""

import importlib.util
from pathlib import PurePath

import numpy as np

from ceg_jax.errors import UserError
from ceg_jax.evaluation.extra_metrics import Measured, Texts, mean_of


class BertScorer:
    def __init__(self, model: str, device: str | None = None) -> None:
        if not importlib.util.find_spec("bert_score"):
            raise UserError('BERTScore is an extra. Install it with: pip install ".[bertscore]"')
        import bert_score
        import transformers

        tuned = bert_score.utils.model2layers
        try:
            last = transformers.AutoConfig.from_pretrained(model).num_hidden_layers
            layer = tuned.get(model) or tuned.get(PurePath(model).name, last)
            self._scorer = bert_score.BERTScorer(model, layer, device=device)
            # The package asks for RoBERTa's leading space at each call, where transformers 5 no longer listens.
            self._scorer._tokenizer = transformers.AutoTokenizer.from_pretrained(model, add_prefix_space=True)
        except (OSError, ValueError) as error:
            raise UserError(f"--bertscore_model={model} could not be loaded: {error}") from error

    def measure(self, texts: Texts) -> Measured:
        """An empty ending scores 0."""
        scores, filled = np.zeros(len(texts.endings)), [n for n, text in enumerate(texts.endings) if text.strip()]
        if filled:
            found = self._scorer.score([texts.endings[n] for n in filled], [list(texts.targets[n]) for n in filled])
            scores[filled] = 100 * found[2].numpy()
        return mean_of(scores.tolist(), self._scorer.hash)
