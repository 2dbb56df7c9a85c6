"""CEG from transformers' own BART classes. It shares no code with the JAX model, and is the check on it.

As a program, it reads a request from a folder, tokenises the stories itself, and writes what it finds.
"""

import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers import BartConfig, PreTrainedTokenizerFast
from transformers.models.bart.modeling_bart import BartDecoder, BartEncoder

PAD, UNLABELLED = 1, -100
BOS, EOS = 0, 2


class Padded(NamedTuple):
    ids: Tensor  # [sequences, longest]
    mask: Tensor
    labels: Tensor

    @classmethod
    def of(cls, sequences: Sequence[list[int]], first_labelled: Sequence[int] | None, device: str) -> "Padded":
        """From `first_labelled` on, each position's label is the next token; the closing </s> is its own."""

        def pad(rows: Sequence[list[int]], value: int) -> Tensor:
            return nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, value).to(device)

        firsts = first_labelled or [0] * len(sequences)
        labels = [[UNLABELLED] * n + (row[1:] + row[-1:])[n:] for row, n in zip(sequences, firsts, strict=True)]
        return cls(pad(sequences, PAD), pad([[1] * len(row) for row in sequences], 0), pad(labels, UNLABELLED))


class TwinBatch(NamedTuple):
    """Every story has the same number of events."""

    context: Padded
    events: Padded | None
    event_texts: Padded | None
    ending: Padded | None


class Twin(nn.Module):
    def __init__(self, config: BartConfig, memory: str, teacher: bool = False) -> None:
        super().__init__()
        self.memory = memory
        self.encoder = BartEncoder(config)
        if teacher or memory != "none":
            self.inference_decoder = BartDecoder(config)
            self.inference_decoder.embed_tokens = self.encoder.embed_tokens
        if not teacher:
            self.generation_decoder = BartDecoder(config)
            self.generation_decoder.embed_tokens = self.encoder.embed_tokens
            self.generation_output = nn.Linear(config.d_model, config.vocab_size, bias=False)

    def forward(self, batch: TwinBatch) -> dict[str, tuple[Tensor, Tensor]]:
        """The logits and the labels of the events, and of the ending."""
        results, events = {}, None
        context = self.encoder(batch.context.ids, batch.context.mask).last_hidden_state
        if batch.events is not None:
            events = self.inference_decoder(
                batch.events.ids,
                batch.events.mask,
                *self.shown(context, batch.context.mask, batch.events),
                use_cache=False,
            ).last_hidden_state
            results["event"] = self.project(events, self.encoder.embed_tokens.weight, batch.events.labels)
        if batch.ending is not None:
            memory, mask = context, batch.context.mask
            if self.memory == "states" and batch.events is not None:
                memory, mask = self.remember(memory, mask, events, batch.events.mask)
            elif self.memory == "text" and batch.event_texts is not None:
                texts = batch.event_texts
                memory, mask = self.remember(memory, mask, self.encoder.embed_tokens(texts.ids), texts.mask)
            ending = self.generation_decoder(batch.ending.ids, batch.ending.mask, memory, mask, use_cache=False)
            results["ending"] = self.project(
                ending.last_hidden_state, self.generation_output.weight, batch.ending.labels
            )
        return results

    def shown(self, context: Tensor, mask: Tensor, events: Padded) -> tuple[Tensor, Tensor]:
        """Returns the context as the inference decoder gets it: a copy for each event."""
        copies = len(events.ids) // len(context)
        return context.repeat_interleave(copies, dim=0), mask.repeat_interleave(copies, dim=0)

    def remember(self, context: Tensor, mask: Tensor, events: Tensor, events_mask: Tensor) -> tuple[Tensor, Tensor]:
        encoded = self.encoder(inputs_embeds=events, attention_mask=events_mask).last_hidden_state
        return (
            torch.cat([context, encoded.reshape(len(context), -1, context.shape[-1])], dim=1),
            torch.cat([mask, events_mask.reshape(len(context), -1)], dim=1),
        )

    def project(self, states: Tensor, matrix: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return nn.functional.linear(states, matrix).flatten(0, 1), labels.flatten()


def mean_losses(results: dict[str, tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    return {part: nn.functional.cross_entropy(logits, labels) for part, (logits, labels) in results.items()}


def answer(folder: Path) -> None:
    request = json.loads((folder / "request.json").read_text(encoding="utf-8"))
    twin = Twin(BartConfig(**request["bart"], attn_implementation="eager"), request["memory"], request["teacher"])
    weights = safetensors.torch.load_file(folder / "weights.safetensors")
    if weights.keys() != dict(twin.named_parameters()).keys():
        raise ValueError("The weights are not those of the twin's parameters.")
    twin.load_state_dict(weights, strict=False)  # the decoders' embeddings are the encoder's
    twin.to(request["device"]).eval()
    batch = _batch(request, PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")))

    results = twin(batch)
    losses = mean_losses(results)
    torch.stack(list(losses.values())).sum().backward()
    found = {f"gradient/{name}": parameter.grad for name, parameter in twin.named_parameters()}
    found |= {f"logits/{part}": logits[labels != UNLABELLED] for part, (logits, labels) in results.items()}
    found |= {f"loss/{part}": loss for part, loss in losses.items()}
    found = {name: tensor.detach().cpu().contiguous() for name, tensor in found.items()}
    found["steps"] = _train(twin, batch, request["steps"], request["learning_rate"])
    safetensors.torch.save_file(found, folder / "answer.safetensors")


def _batch(request: dict[str, Any], tokenizer: PreTrainedTokenizerFast) -> TwinBatch:
    def tokens(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    contexts, endings, prompts, texts = [], [], [], []
    for story in request["stories"]:
        read = [*story["context"], story["ending"]] if request["reads_ending"] else story["context"]
        opening = [] if request["release_tokens"] else [BOS]
        contexts.append(opening + [token for sentence in read for token in (*tokens(sentence), EOS)])
        endings.append([EOS, BOS, *tokens(story["ending"]), EOS])
        texts += [[*tokens(" " + event), EOS] for event in story["events"]]
        for sentence in story["context"]:
            bare = re.sub(r"[\W_]+$", "", sentence.strip())
            prompts += [[EOS, BOS, *tokens(prompt.replace("<sentence>", bare))] for prompt in request["prompts"]]

    device = request["device"]
    events = [prompt + text for prompt, text in zip(prompts, texts, strict=True)]
    return TwinBatch(
        context=Padded.of(contexts, None, device),
        events=Padded.of(events, [len(prompt) - 1 for prompt in prompts], device) if events else None,
        event_texts=Padded.of(texts, None, device) if events else None,
        ending=None if request["teacher"] else Padded.of(endings, None, device),
    )


def _train(twin: Twin, batch: TwinBatch, steps: int, learning_rate: float) -> torch.Tensor:
    """Returns the loss before each update of the paper's recipe."""
    optimiser = torch.optim.AdamW(twin.parameters(), learning_rate, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda done: 1 - done / max(steps, 1))
    losses = []
    for _ in range(steps):
        optimiser.zero_grad()
        loss = torch.stack(list(mean_losses(twin(batch)).values())).sum()
        loss.backward()
        optimiser.step()
        schedule.step()
        losses.append(loss.item())
    return torch.tensor(losses)


if __name__ == "__main__":
    answer(Path(sys.argv[1]))
