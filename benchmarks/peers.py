"""PyTorch's side of a measurement, with random weights: the twin as the release computes, and tuned."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import BartConfig, DynamicCache, EncoderDecoderCache

from benchmarks import baselines
from benchmarks.baseline_twins import Gpt2Twin, PaddedPairs, Seq2SeqTwin
from benchmarks.job import MATMULS, Job, Result, peak_host_bytes, serve
from benchmarks.workload import SIZES
from ceg_jax.ceg.examples import Examples
from ceg_jax.ceg.pytorch.twin import UNLABELLED, Padded, Twin, TwinBatch, mean_losses

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class SharedKeys(nn.Module):
    """Cross-attention in which a story's events are one long query, so that its context is projected once."""

    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        self.attention = attention

    def forward(self, states: Tensor, key_value_states: Tensor, **rest: Any) -> tuple[Tensor, None]:
        queries = states.reshape(len(key_value_states), -1, states.shape[-1])
        return self.attention(queries, key_value_states, **rest)[0].reshape(states.shape), None


class Tuned(Twin):
    def __init__(self, config: BartConfig, memory: str) -> None:
        super().__init__(config, memory)
        for layer in self.inference_decoder.layers:
            layer.encoder_attn = SharedKeys(layer.encoder_attn)

    def shown(self, context: Tensor, mask: Tensor, events: Padded) -> tuple[Tensor, Tensor]:
        return context, mask.bool()[:, None, None]

    def project(self, states: Tensor, matrix: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        labelled = labels != UNLABELLED
        return nn.functional.linear(states[labelled], matrix), labels[labelled]


def run(job: Job) -> Result:
    tuned, on_gpu = job.side == "tuned", DEVICE == "cuda"
    torch.set_float32_matmul_precision("high" if on_gpu else "highest")
    dtype = job.dtype if tuned else "float32"
    autocast = functools.partial(torch.autocast, DEVICE, torch.bfloat16, enabled=dtype == "bfloat16")
    twin, batches = (_baseline if job.task in baselines.RECIPES else _ceg)(job, Examples.load(Path(job.workload)))
    twin.to(DEVICE)

    if job.task in ("train", *baselines.RECIPES):
        optimiser = torch.optim.AdamW(twin.parameters(), 4e-5, weight_decay=0, fused=tuned)
        forward = torch.compile(twin, dynamic=True) if tuned and on_gpu and job.task == "train" else twin

        def work(batch: Any) -> None:
            with autocast():
                loss: Any = sum(mean_losses(forward(batch)).values()) if job.task == "train" else forward(batch)
            loss.backward()
            if job.task in baselines.RECIPES:
                nn.utils.clip_grad_norm_(twin.parameters(), baselines.RECIPES[job.task].clip_norm)
            optimiser.step()
            optimiser.zero_grad()
    else:
        twin.eval()

        def work(batch: Any) -> None:
            with torch.inference_mode(), autocast():
                decode(twin, batch, with_ending=job.task == "decode")

    compiles = tuned and on_gpu and job.task == "train"
    warm_up = [_seconds(functools.partial(work, batch)) for batch in batches[: None if on_gpu else 1]]
    seconds = [_seconds(functools.partial(work, batch)) for batch in batches]
    return Result(
        seconds=seconds,
        compile_seconds=max(sum(warm_up) - sum(seconds), 0) if compiles else 0,
        peak_bytes=torch.cuda.max_memory_allocated() if on_gpu else peak_host_bytes(),
        device=torch.cuda.get_device_name() if on_gpu else "cpu",
        dtype="tf32" if on_gpu and dtype == "float32" else dtype,
        matmul_rates=_matmul_rates(dtype) if job.task == "train" else (),
    )


def _ceg(job: Job, examples: Examples) -> tuple[Any, list[Any]]:
    tuned = job.side == "tuned"
    config = BartConfig(**vars(SIZES[job.size]), attn_implementation="sdpa" if tuned else "eager")
    batches = [padded_batch(examples, stories) for stories in job.stories(len(examples))]
    return (Tuned if tuned else Twin)(config, "states"), batches


def _baseline(job: Job, examples: Examples) -> tuple[Any, list[Any]]:
    spec = baselines.spec(job.task, job.size)
    twin: Any
    if job.task == "gpt2":
        twin = Gpt2Twin(vars(baselines.GPT2_SIZES[job.size]))
    else:
        twin = Seq2SeqTwin(spec.options.vocabulary, spec.options.word_width, spec.options.width, spec.options.layers)
    twin.tuned, pairs, batches = job.side == "tuned", baselines.pairs(examples, spec), []
    for stories in job.stories(len(pairs)):
        contexts, endings = ([part[story].tolist() for story in stories] for part in (pairs.contexts, pairs.endings))
        batches.append(PaddedPairs(*(part.to(DEVICE) for part in PaddedPairs.of(contexts, endings, pairs.end))))
    return twin, batches


def padded_batch(examples: Examples, stories: np.ndarray) -> TwinBatch:
    per_story = int(examples.event_counts[0])
    events = (stories[:, None] * per_story + np.arange(per_story)).ravel()
    first_labelled = (examples.prompt_lengths[events] - 1).tolist()
    return TwinBatch(
        context=Padded.of([examples.contexts[story].tolist() for story in stories], None, DEVICE),
        events=Padded.of([examples.events[event].tolist() for event in events], first_labelled, DEVICE),
        event_texts=None,
        ending=Padded.of([examples.endings[story].tolist() for story in stories], None, DEVICE),
    )


def decode(twin: Twin, batch: TwinBatch, with_ending: bool) -> None:
    """Greedy, with a cache, to the lengths in the data."""
    assert batch.events is not None and batch.ending is not None
    context, events = twin.encoder(batch.context.ids, batch.context.mask).last_hidden_state, batch.events
    lengths = (events.labels != UNLABELLED).sum(dim=1) - 1
    prompt_lengths = events.mask.sum(dim=1) - lengths
    # The prompts are aligned right. Their positions are then off, which changes the tokens but not the work.
    places = torch.arange(-int(prompt_lengths.max()), 0, device=DEVICE) + prompt_lengths[:, None]
    prompts, memory = events.ids.gather(1, places.clamp(min=0)), twin.shown(context, batch.context.mask, events)
    embedding = twin.encoder.embed_tokens.weight
    states = _greedy(twin, twin.inference_decoder, embedding, prompts, places >= 0, memory, int(lengths.max()))
    if not with_ending:
        return
    kept = torch.arange(int((prompt_lengths + lengths).max()) - 1, device=DEVICE).expand(len(states), -1)
    slots = (kept - places[:, :1]).clamp(max=states.shape[1] - 1)[..., None].expand(-1, -1, states.shape[-1])
    mask = (kept < (prompt_lengths + lengths - 1)[:, None]).long()
    memory = twin.remember(context, batch.context.mask, states.gather(1, slots), mask)
    start, steps = batch.ending.ids[:, :2], batch.ending.ids.shape[1] - 2
    _greedy(twin, twin.generation_decoder, twin.generation_output.weight, start, start >= 0, memory, steps)


def _greedy(
    twin: Twin, decoder: nn.Module, matrix: Tensor, ids: Tensor, mask: Tensor, memory: tuple[Tensor, Tensor], steps: int
) -> Tensor:
    cache, states = EncoderDecoderCache(DynamicCache(), DynamicCache()), []
    for _ in range(steps):
        states.append(decoder(ids, mask, *memory, cache, use_cache=True).last_hidden_state)
        projected = states[-1][:, -1:].contiguous() if isinstance(twin, Tuned) else states[-1]
        ids = nn.functional.linear(projected, matrix)[:, -1:].argmax(dim=-1)
        mask = nn.functional.pad(mask, (0, 1), value=True)
    return torch.cat(states, dim=1)


def _matmul_rates(dtype: str) -> list[float]:
    size = 2048 if DEVICE == "cpu" else 8192
    matrix = torch.randn(size, size, device=DEVICE, dtype=getattr(torch, dtype))
    return [2 * size**3 / _seconds(lambda: matrix @ matrix) for _ in range(MATMULS)]


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


if __name__ == "__main__":
    serve(run)
