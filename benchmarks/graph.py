"""The time and memory that ConceptNet and GRF's subgraphs take, with empty caches: `python -m benchmarks.graph`."""

import argparse
import gzip
import itertools
import json
import os
import string
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.flags import positive, run_command
from benchmarks.job import peak_host_bytes
from ceg_jax.baselines.gpt2.pretrained import Gpt2Tokenizer
from ceg_jax.baselines.grf.concepts import concept_graph
from ceg_jax.baselines.grf.family import GrfFamily
from ceg_jax.data.graphs import read_graph
from ceg_jax.data.records import Story
from ceg_jax.data.stories import read_stories
from ceg_jax.family.pretrained import tokenizer_folder

# About as many as ConceptNet 5 has.
ENGLISH_ROWS, OTHER_ROWS, RARE_WORDS = 3_400_000, 30_600_000, 800_000
BLOCK = 100_000


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.graph", description=__doc__)
    parser.add_argument("--data", required=True, help="stories, whose training split is used")
    parser.add_argument("--graph", help="default: random edges, in a file of ConceptNet 5's format and size")
    parser.add_argument("--stories", type=positive, default=90_000, help="repeated if need be (%(default)s)")
    args = parser.parse_args()
    stories = list(itertools.islice(itertools.cycle(read_stories(args.data).split("train")), args.stories))
    tokenizer = Gpt2Tokenizer.load(tokenizer_folder(GrfFamily.Options().pretrained))

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        name = args.graph or _stand_in(stories, Path(scratch) / "assertions.csv.gz")
        start = time.perf_counter()
        graph = read_graph(name)
        _report(f"Reading {len(graph.triples):,} edges", start)

        start = time.perf_counter()
        spec = GrfFamily(GrfFamily.Options(), tokenizer, conceptnet=concept_graph(graph, tokenizer, stories))
        nodes = spec.examples(stories).subgraphs.tokens.lengths().mean()
        _report(f"{len(stories):,} subgraphs, of {nodes:.0f} nodes on average", start)


def _report(work: str, start: float) -> None:
    print(f"{work}: {time.perf_counter() - start:.0f} s; peak memory so far {peak_host_bytes() / 1e9:.2f} GB.")


def _stand_in(stories: Sequence[Story], path: Path) -> str:
    """The stories' words have the most edges."""
    random = np.random.default_rng(0)
    common = dict.fromkeys(word for story in stories for word in " ".join(story.context).split() if word.isalpha())
    rare = itertools.islice(itertools.product(string.ascii_lowercase, repeat=8), RARE_WORDS)
    words, note = [*common, *map("".join, rare)], json.dumps({"sources": "x" * 200})

    def block(language: str) -> bytes:
        pairs: Iterable[list[int]] = (len(words) * random.random((BLOCK, 2)) ** 4).astype(int).tolist()
        ends = ((f"/c/{language}/{words[head]}/n", f"/c/{language}/{words[tail]}") for head, tail in pairs)
        rows = (f"/a/[/r/RelatedTo/,{head}/,{tail}/]\t/r/RelatedTo\t{head}\t{tail}\t{note}\n" for head, tail in ends)
        return gzip.compress("".join(rows).encode(), compresslevel=1)

    with path.open("wb") as file:
        file.writelines(block("en") for _ in range(ENGLISH_ROWS // BLOCK))
        file.writelines(itertools.repeat(block("fr"), OTHER_ROWS // BLOCK))
    return str(path)


if __name__ == "__main__":
    run_command(main)
