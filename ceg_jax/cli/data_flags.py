"""The flags that choose stories, shared by every command that reads them."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ceg_jax.data.preview import announce, counted
from ceg_jax.data.records import Story
from ceg_jax.errors import UserError

if TYPE_CHECKING:
    from ceg_jax.data.stories import StorySource


@dataclass(frozen=True, slots=True)
class Selection:
    source: "StorySource"
    split: str
    stories: Sequence[Story]
    available: int  # the split's stories, before --limit


def add_data_flags(parser: argparse.ArgumentParser, *, required: bool) -> None:
    parser.add_argument(
        "--data", required=required, metavar="PATH", help="stories: a file, a folder, a hub data set, or `sample`"
    )
    parser.add_argument(
        "--split",
        choices=("train", "dev", "test", "all"),
        help="default: test where the source has splits of its own, otherwise all",
    )
    parser.add_argument("--limit", type=whole_number, default=0, metavar="N", help="the first N stories (0 is all)")


def select_stories(args: argparse.Namespace, *, with_endings: bool = True, predicted: bool = False) -> Selection:
    from ceg_jax.data.stories import read_stories

    source = read_stories(args.data, with_endings=with_endings, predicted=predicted)
    split = args.split or ("test" if source.has_splits else "all")
    stories = source.split(split)
    if not stories:
        advice = "." if split == "all" else f" in its {split} split. Choose another with --split, or --split=all."
        raise UserError(f"{args.data} has no stories{advice}")
    chosen = stories[: args.limit or None]
    what = f"{counted(len(stories))} from {args.data}" + ("" if split == "all" else f", in its {split} split")
    announce(what + (f", and kept {len(chosen):,}" if len(chosen) < len(stories) else ""), chosen[0])
    return Selection(source, split, chosen, len(stories))


def whole_number(text: str) -> int:
    """Parses a count or a seed, for argparse."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return int(text)


def names(text: str) -> list[str]:
    found = list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))
    if not found:
        raise argparse.ArgumentTypeError("it is empty")
    return found
