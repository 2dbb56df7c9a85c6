"""The twin's own process: it reads a request from a folder, tokenises the stories itself, and writes what it finds."""

import json
import re
import sys
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers import BartConfig, PreTrainedTokenizerFast

from ceg_jax.families.ceg.pytorch.twin import UNLABELLED, Padded, Twin, TwinBatch, mean_losses

BOS, EOS = 0, 2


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
    """The loss before each update of the paper's recipe."""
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
