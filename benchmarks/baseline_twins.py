"""The baselines in PyTorch, on padded batches. They share no code with ours, so the tests also check ours on them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import GPT2Config, GPT2Model

UNLABELLED = -100


class PaddedPairs(NamedTuple):
    """Each is a tensor of [stories, longest]; `lengths` is the contexts'."""

    contexts: Tensor
    lengths: Tensor
    endings: Tensor
    labels: Tensor

    @classmethod
    def of(cls, contexts: Sequence[list[int]], endings: Sequence[list[int]], end: int) -> "PaddedPairs":
        def pad(rows: Sequence[list[int]], value: int) -> Tensor:
            return nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, value)

        labels = pad([[*row[1:], end] for row in endings], UNLABELLED)
        return cls(pad(contexts, 0), torch.tensor(list(map(len, contexts))), pad(endings, 0), labels)


class Twin(nn.Module):
    tuned = False  # projects only the labelled positions

    def loss(self, states: Tensor, labels: Tensor, project: Callable[[Tensor], Tensor]) -> Tensor:
        if self.tuned:
            states, labels = states[labels != UNLABELLED], labels[labels != UNLABELLED]
        return nn.functional.cross_entropy(project(states).flatten(0, -2), labels.flatten())


class Gpt2Twin(Twin):
    """Each story is one row, with its padding at the end."""

    def __init__(self, sizes: dict[str, Any]) -> None:
        super().__init__()
        self.stack = GPT2Model(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, attn_implementation="sdpa"))

    def forward(self, batch: PaddedPairs) -> Tensor:
        lengths, totals = batch.lengths[:, None], batch.lengths + (batch.labels != UNLABELLED).sum(dim=1)
        places = torch.arange(int(totals.max()), device=lengths.device).expand(len(lengths), -1)
        is_context, is_real = places < lengths, places < totals[:, None]
        positions = torch.where(is_context, places, places - lengths) * is_real
        ending, labels = (part.gather(1, positions * ~is_context) for part in (batch.endings, batch.labels))
        ids = torch.where(is_context, batch.contexts.gather(1, positions * is_context), ending)
        mask = (places[:, None] <= places[..., None]) | is_context[:, None]
        states = self.stack(ids, attention_mask=mask[:, None], position_ids=positions, use_cache=False)[0]
        labels = torch.where(is_real & ~is_context, labels, UNLABELLED)
        return self.loss(states, labels, lambda x: nn.functional.linear(x, self.stack.wte.weight))


class Seq2SeqTwin(Twin):
    def __init__(self, vocabulary: int, word_width: int, width: int, layers: int, dropout: float = 0.2) -> None:
        super().__init__()
        self.embedding, self.drop = nn.Embedding(vocabulary, word_width), nn.Dropout(dropout)
        self.encoder = nn.LSTM(word_width, width, layers, batch_first=True, dropout=dropout)
        self.decoder = nn.ModuleList(nn.LSTMCell(width if n else word_width + width, width) for n in range(layers))
        self.keys, self.combine = nn.Linear(width, width, bias=False), nn.Linear(2 * width, width, bias=False)
        self.output = nn.Linear(width, vocabulary)

    def forward(self, batch: PaddedPairs) -> Tensor:
        words = self.drop(self.embedding(batch.contexts))
        if self.tuned or not self.training:  # skips the padding, and gives each context's own last state
            packed = nn.utils.rnn.pack_padded_sequence(words, batch.lengths.cpu(), True, enforce_sorted=False)
            memory, last = self.encoder(packed)
            memory = nn.utils.rnn.pad_packed_sequence(memory, True)[0]
        else:  # the same work as padding on the left, in the library's fused kernel
            memory, last = self.encoder(words)
        keys, states = self.keys(memory), list(zip(*last, strict=True))
        padding = torch.arange(memory.shape[1], device=memory.device) >= batch.lengths[:, None]
        outputs = [torch.zeros_like(memory[:, 0])]
        for word in self.drop(self.embedding(batch.endings)).unbind(dim=1):
            x = torch.cat([word, outputs[-1]], dim=-1)
            for number, cell in enumerate(self.decoder):
                states[number] = cell(self.drop(x) if number else x, states[number])
                x = states[number][0]
            weights = (keys @ x[..., None])[..., 0].masked_fill(padding, -torch.inf).softmax(dim=-1)
            outputs.append(self.combine(torch.cat([x, (weights[:, None] @ memory)[:, 0]], dim=-1)).tanh())
        return self.loss(self.drop(torch.stack(outputs[1:], dim=1)), batch.labels, self.output)
