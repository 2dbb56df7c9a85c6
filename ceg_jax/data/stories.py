"""Finding the stories that a path or a hub name stands for, and their splits."""

import hashlib
import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from ceg_jax.data.hub import Part, local_path, read_parts
from ceg_jax.data.records import Relation, Story
from ceg_jax.data.sentences import text_key
from ceg_jax.data.story_files import grf_stories, read_story_file, release_line, table_stories, text_story
from ceg_jax.data.tables import column_positions, describe_columns
from ceg_jax.errors import UserError

__all__ = [
    "SAMPLE_FOLDER",
    "SAMPLE_MARK",
    "SPLITS",
    "StorySource",
    "check_event_counts",
    "read_stories",
    "release_line",
    "story_from_text",
]

logger = logging.getLogger(__name__)

SAMPLE_FOLDER = Path(__file__).parent / "sample"
SAMPLE_MARK = "SAMPLE"  # a file beside the sample's stories, once they are labelled
SPLITS = ("train", "dev", "test")

# The paper trains on all of spring 2016 and the start of winter 2017, whose rest is test and then dev.
_SPRING_STORIES = 45_496
_WINTER_STORIES = 52_665
_WINTER_TEST = slice(44_503, 48_584)

_Splits = Mapping[str, Sequence[Story]]


class StorySource:
    """The stories of one source, in its own splits or in splits drawn from their text."""

    def __init__(self, name: str, stories: _Splits | Sequence[Story], *, is_sample: bool = False) -> None:
        self.name = name
        self.is_sample = is_sample
        self._own_splits = stories if isinstance(stories, Mapping) else None
        self._all = tuple(itertools.chain(*(stories[s] for s in SPLITS)) if isinstance(stories, Mapping) else stories)
        if not self._all:
            raise UserError(f"{name} holds no stories.")
        self.has_splits = self._own_splits is not None
        self.labelled = _all_or_none_labelled(self._all)

    def split(self, name: str) -> Sequence[Story]:
        if name == "all":
            return self._all
        if name not in SPLITS:
            raise UserError(f"Unknown split {name!r}. Choose train, dev, test or all.")
        return tuple((self._own_splits or self._drawn_splits)[name])

    @cached_property
    def _drawn_splits(self) -> _Splits:
        splits: dict[str, list[Story]] = {name: [] for name in SPLITS}
        for story in self._all:
            splits[_drawn_split(story)].append(story)
        return splits


def read_stories(source: str, *, with_endings: bool = True) -> StorySource:
    """Reads a file, a folder, a hub data set or "sample".

    Without endings, all the sentences of running text are context, and other formats may leave the ending out.
    """
    path = SAMPLE_FOLDER if source == "sample" else local_path(source)
    stories: _Splits | Sequence[Story] | None = _folder_stories(path, with_endings)
    if stories is None:
        if parts := read_parts(source):
            stories = _part_stories(parts, with_endings)
        elif path.is_dir():
            raise UserError(
                f"{path} is not a folder of stories. It should hold train.txt, dev.txt and test.txt; or train/, dev/ "
                "and test/ with source.csv and target.csv; or the two official ROCStories CSVs (spring2016 and "
                "winter2017); or Parquet files. To read a single file, name the file."
            )
        else:
            stories = list(read_story_file(path, with_endings))
    is_sample = path.resolve().is_relative_to(SAMPLE_FOLDER.resolve()) or (path / SAMPLE_MARK).is_file()
    return StorySource(source, stories, is_sample=is_sample)


def story_from_text(text: str) -> Story:
    """A typed story, all of whose sentences are context."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError("The typed story is not UTF-8 text. Set the terminal to UTF-8.") from error
    return text_story(text, "the typed story", with_endings=False)


def check_event_counts(stories: Iterable[Story], relations: Sequence[Relation]) -> None:
    """Refuses a labelled story that lacks exactly one event for each sentence and relation."""
    for story in stories:
        expected = len(story.context) * len(relations)
        if story.events is not None and len(story.events) != expected:
            raise UserError(
                f"{story.origin}: found {len(story.events)} events, but {len(story.context)} sentences and "
                f"{len(relations)} relations need {expected}."
            )


def _folder_stories(folder: Path, with_endings: bool) -> _Splits | Sequence[Story] | None:
    try:
        names = {entry.name for entry in folder.iterdir()}
    except OSError:  # not a folder that can be listed: reading it as a file will say why
        return None
    if any(f"{split}.txt" in names for split in SPLITS):
        return {split: list(read_story_file(folder / f"{split}.txt", with_endings)) for split in SPLITS}
    if any((folder / split / "source.csv").exists() for split in SPLITS if split in names):
        return {split: list(grf_stories(folder / split, with_endings)) for split in SPLITS}
    if "source.csv" in names:
        return list(grf_stories(folder, with_endings))
    spring, winter = (_official_files(names, release) for release in ("spring2016", "winter2017"))
    if len(spring) == len(winter) == 1:
        return _paper_splits(folder / spring[0], folder / winter[0], with_endings)
    return None


def _official_files(names: Iterable[str], release: str) -> list[str]:
    # Story Cloze comes in the same download, and its files are named for spring 2016 too.
    tables = (name for name in names if name.lower().endswith(".csv") and not name.startswith("."))
    return [name for name in tables if release in text_key([name]) and "cloze" not in name.lower()]


def _paper_splits(spring_file: Path, winter_file: Path, with_endings: bool) -> _Splits:
    spring, winter = (list(read_story_file(file, with_endings)) for file in (spring_file, winter_file))
    if len(winter) != _WINTER_STORIES:
        raise UserError(
            f"{winter_file} has {len(winter):,} stories, and the official file has {_WINTER_STORIES:,}. The paper's "
            "split goes by row, so download the file again, or name one CSV to have it split by hash."
        )
    if len(spring) != _SPRING_STORIES:
        logger.warning(f"{spring_file} has {len(spring):,} stories, and the official file has {_SPRING_STORIES:,}.")
    return {
        "train": spring + winter[: _WINTER_TEST.start],
        "dev": winter[_WINTER_TEST.stop :],
        "test": winter[_WINTER_TEST],
    }


def _part_stories(parts: Sequence[Part], with_endings: bool) -> _Splits | Sequence[Story]:
    def stories_of(chosen: Iterable[Part]) -> list[Story]:
        # ROCStories has stories without a single full stop, and a user cannot mend a hub data set.
        unsplit: list[str] = []
        stories = [story for part in chosen for story in table_stories(part.rows(), with_endings, unsplit)]
        if unsplit:
            logger.warning(f"Stories left out because they are one sentence: {len(unsplit):,} (first at {unsplit[0]}).")
        return stories

    for part in parts:
        if not column_positions(part.columns).keys() & {"sentence1", "text"}:
            raise UserError(
                f"{part.name} needs the columns sentence1 to sentence5, or a column named text. "
                f"It has: {describe_columns(part.columns)}."
            )
    if not {part.split for part in parts}.issuperset(SPLITS):
        return stories_of(parts)
    for part in parts:
        if part.split is None:
            logger.warning(f"{part.name} is left out: it is not a train, dev or test split.")
    return {split: stories_of(part for part in parts if part.split == split) for split in SPLITS}


def _drawn_split(story: Story) -> str:
    """Draws 90% train, 5% dev and 5% test, the same in any format, order or spelling, so that repeats stay together."""
    digest = hashlib.sha256(text_key([*story.context, story.ending or ""]).encode()).digest()
    return {0: "test", 1: "dev"}.get(int.from_bytes(digest[:8]) % 20, "train")


def _all_or_none_labelled(stories: Sequence[Story]) -> bool:
    labelled = next((story for story in stories if story.events is not None), None)
    unlabelled = next((story for story in stories if story.events is None), None)
    if labelled and unlabelled:
        raise UserError(
            f"{unlabelled.origin}: this story has no events, but another has ({labelled.origin}). "
            "Either every story has origin_sentence or none does."
        )
    return labelled is not None
