"""The host's work: reading, tokenising, padding, shapes and batches. `python -m benchmarks.host`."""

import argparse
import dataclasses
import itertools
import random
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks.flags import listed, positive, run_command
from benchmarks.job import peak_host_bytes
from ceg_jax.batching.batches import Batches, Division
from ceg_jax.batching.packing import NOTHING
from ceg_jax.ceg.batch import EventPacker
from ceg_jax.ceg.examples import Examples, Text, tokenise
from ceg_jax.ceg.pretrained import Pretrained
from ceg_jax.ceg.relations import PAPER_RELATIONS
from ceg_jax.data.stories import read_stories
from ceg_jax.data.story_files import release_line
from ceg_jax.errors import UserError
from ceg_jax.evaluation.tables import render_table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--data", required=True, help="stories, whose training split is used")
    parser.add_argument("--events", required=True, help="labelled stories, whose events lend their lengths and words")
    parser.add_argument("--stories", type=positive, help="the first N (all)")
    parser.add_argument("--pretrained", default="facebook/bart-base", help="for its tokenizer")
    parser.add_argument("--batch_sizes", type=listed(positive), default=[4, 64, 512])
    parser.add_argument("--epochs", type=positive, default=1, help="every batch of these is built (%(default)s)")
    args = parser.parse_args()
    bart = Pretrained.open(args.pretrained)

    with tempfile.TemporaryDirectory() as scratch:
        file, cache = Path(scratch) / "stories.jsonl", Path(scratch) / "tokens.npz"
        _write_labelled(args.data, args.events, args.stories, file)
        start = time.perf_counter()
        texts = (Text.of_story(story, PAPER_RELATIONS) for story in read_stories(str(file)).split("all"))
        tokenise(texts, bart.tokenizer, bart.bart.max_position_embeddings).save(cache)
        tokenised = time.perf_counter()
        examples = Examples.load(cache)
        print(
            f"{len(examples):,} stories, {len(examples.events.values) / len(examples):.0f} event tokens each: read and "
            f"tokenised in {tokenised - start:.1f} s, and from the cache in {time.perf_counter() - tokenised:.1f} s. "
            f"Peak memory {peak_host_bytes() / 1e9:.2f} GB.\n"
        )
    rows = [_batches(examples, size, args.epochs) for size in args.batch_sizes]
    print(render_table(["Stories a step", "Padding among event tokens", "Shapes", "Stories built a second"], rows))


def _write_labelled(data: str, labelled: str, limit: int | None, path: Path) -> None:
    """Each story borrows another's events, with two words of each redrawn, so that nearly all differ."""
    lenders, draw = read_stories(labelled), random.Random(0)
    lent = [[event or "" for event in story.events or ()] for story in lenders.split("all") if story.is_labelled]
    if not lent:
        raise UserError(f"{labelled} has no events, or no story that has all of them.")
    words = sorted({word for events in lent for event in events for word in event.split()})
    with path.open("w", encoding="utf-8") as file:
        for story, own in zip(read_stories(data).split("train")[:limit], itertools.cycle(lent)):
            events = tuple(" ".join([*draw.choices(words, k=2), *event.split()[2:]]) for event in own)
            file.write(release_line(dataclasses.replace(story, events=events)) + "\n")


def _batches(examples: Examples, batch_size: int, epochs: int) -> list[str]:
    batches = Batches(EventPacker(examples, Division.of(batch_size)), batch_size=batch_size, epochs=epochs, seed=44)
    shapes, real, computed, seconds = set(), 0, 0, 0.0
    for step in range(1, batches.steps + 1):
        start = time.perf_counter()
        batch = batches[step]
        seconds += time.perf_counter() - start
        assert batch.events is not None
        shapes.add(tuple(array.shape for array in jax.tree.leaves(batch)))
        real += int(np.count_nonzero(batch.events.layout.stories != NOTHING))
        computed += batch.events.ids.size
    return [str(batch_size), f"{1 - real / computed:.1%}", str(len(shapes)), f"{epochs * len(examples) / seconds:,.0f}"]


if __name__ == "__main__":
    run_command(main)
