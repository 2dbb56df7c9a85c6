"""Finding the stories that a path or a hub name stands for, and their splits."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from ceg_jax import storage
from ceg_jax.data.formats import SPLITS, STORY_COLUMNS, Format, file_format, identify, official_files, pair_files
from ceg_jax.data.hub import Part, hub_parts, parquet_parts
from ceg_jax.data.labels import require_all, was_labelled_by_a_run
from ceg_jax.data.misreads import review, without_repeated_endings
from ceg_jax.data.records import Story
from ceg_jax.data.running_text import whole_story
from ceg_jax.data.splits import Splits, by_named_split, completed, row_fields
from ceg_jax.data.story_fields import checked_story
from ceg_jax.data.story_files import file_stories, grf_stories, release_line, rows_of
from ceg_jax.data.story_tables import table_stories
from ceg_jax.data.tables import column_key, column_positions, describe_columns
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

__all__ = [
    "SAMPLE_FOLDER",
    "SAMPLE_MARK",
    "SPLITS",
    "StorySource",
    "read_stories",
    "release_line",
    "story_from_text",
]

logger = logging.getLogger(__name__)

SAMPLE_FOLDER = Path(__file__).parent / "sample"
SAMPLE_MARK = "SAMPLE"  # a file beside the sample's stories, once they are labelled

# The paper trains on all of spring 2016 and the start of winter 2017, whose rest is test and then dev.
_SPRING_STORIES = 45_496
_WINTER_STORIES = 52_665
_WINTER_TEST = slice(44_503, 48_584)


class StorySource:
    """The stories of one source, in its own splits or in splits drawn from their text."""

    def __init__(self, name: str, stories: Splits | Sequence[Story], *, is_sample: bool = False) -> None:
        self.name = name
        self.is_sample = is_sample
        self._own_splits = stories if isinstance(stories, Mapping) else None
        self._all = tuple(itertools.chain(*(stories[s] for s in SPLITS)) if isinstance(stories, Mapping) else stories)
        if not self._all:
            raise UserError(f"{name} holds no stories.")
        self.has_splits = self._own_splits is not None
        held_out = [stories[split] for split in SPLITS[1:]] if isinstance(stories, Mapping) else []
        training = stories["train"] if isinstance(stories, Mapping) else stories
        self.labelled = _all_or_none_labelled([*training, *itertools.chain(*filter(_all_or_none_labelled, held_out))])

    def split(self, name: str) -> Sequence[Story]:
        if name == "all":
            return self._all
        if name not in SPLITS:
            raise UserError(f"Unknown split {name!r}. Choose train, dev, test or all.")
        return tuple((self._own_splits or self._drawn_splits)[name])

    @cached_property
    def _drawn_splits(self) -> Splits:
        return completed({"train": self._all})


def read_stories(
    source: str, *, with_endings: bool = True, predicted: bool = False, as_in_version_2: bool = False
) -> StorySource:
    """Reads a file, a folder, a hub data set or "sample".

    Without endings, all the sentences of running text are context, and other formats may leave the ending out.
    With `predicted`, the events of a predictions.jsonl count as its stories' own.
    With `as_in_version_2`, the stories and splits are those that a run of format version 1 or 2 began with.
    """
    path, format = identify(str(SAMPLE_FOLDER) if source == "sample" else source)
    read = _read(source, path, format, with_endings, predicted, as_in_version_2)
    stories = list(itertools.chain(*read.values())) if isinstance(read, Mapping) else read
    is_a_runs = as_in_version_2 or was_labelled_by_a_run(path)
    stories = without_repeated_endings(stories, is_a_runs=is_a_runs, mends_labelled=not as_in_version_2)
    review(stories, with_endings=with_endings, is_a_runs=is_a_runs)
    is_bundled = isinstance(path, Path) and path.resolve().is_relative_to(SAMPLE_FOLDER.resolve())
    is_sample = is_bundled or storage.exists(path / SAMPLE_MARK)
    if not isinstance(read, Mapping):
        return StorySource(source, stories, is_sample=is_sample)
    remaining = iter(stories)
    splits = {name: list(itertools.islice(remaining, len(split))) for name, split in read.items()}
    return StorySource(source, splits if len(splits) == len(SPLITS) else completed(splits), is_sample=is_sample)


def story_from_text(text: str) -> Story:
    """Returns a typed story, all of whose sentences are context."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError("The typed story is not UTF-8 text. Set the terminal to UTF-8.") from error
    return checked_story(whole_story(text, "the typed story").context, None, "the typed story", with_endings=False)


def _read(
    source: str, path: Place, format: Format, with_endings: bool, predicted: bool, pooled: bool
) -> Splits | Sequence[Story]:
    """A source that is `pooled` keeps its splits only if they are three files or folders."""
    match format:
        case Format.HUB:
            return _part_stories(hub_parts(source), with_endings, pooled)
        case Format.PARQUET:
            return _part_stories(parquet_parts(path), with_endings, pooled)
        case Format.RELEASE_FOLDER:
            files = {split: path / f"{split}.txt" for split in SPLITS}
            return {
                split: _counted_stories(file, file_format(file), with_endings, predicted)
                for split, file in files.items()
            }
        case Format.GRF_FOLDER:
            return {split: list(grf_stories(path / split, with_endings)) for split in SPLITS}
        case Format.GRF_SPLIT:
            return list(grf_stories(path, with_endings))
        case Format.PAIR_FOLDER:
            return {split: file_stories(file, Format.PAIR, with_endings) for split, file in pair_files(path).items()}
        case Format.OFFICIAL_FOLDER:
            [spring], [winter] = official_files(path, "spring2016"), official_files(path, "winter2017")
            return _paper_splits(spring, winter, with_endings)
        case Format.UNKNOWN_FOLDER:
            raise UserError(
                f"{path} is not a folder of stories. It should hold train.txt, dev.txt and test.txt; or train/, dev/ "
                "and test/ with source.csv and target.csv; or .post and .response files for train, val and test; or "
                "the two official ROCStories CSVs (spring2016 and winter2017); or Parquet files. To read a single "
                "file, name the file."
            )
    stories = _counted_stories(path, format, with_endings, predicted)
    return stories if pooled else by_named_split(stories, rows_of(path, format))


def _counted_stories(file: Place, format: Format, with_endings: bool, predicted: bool) -> list[Story]:
    stories = file_stories(file, format, with_endings, predicted=predicted)
    require_all(file, len(stories))
    return stories


def _paper_splits(spring_file: Place, winter_file: Place, with_endings: bool) -> Splits:
    spring, winter = (file_stories(file, Format.TABLE, with_endings) for file in (spring_file, winter_file))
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


def _part_stories(parts: Sequence[Part], with_endings: bool, pooled: bool) -> Splits | Sequence[Story]:
    def stories_of(chosen: Iterable[Part]) -> list[Story]:
        return [story for part in chosen for story in table_stories(part.rows(), with_endings, editable=False)]

    for part in parts:
        if not column_positions(part.columns).keys() & set(map(column_key, STORY_COLUMNS)):
            raise UserError(
                f"{part.name} needs the columns sentence1 to sentence5, or a column named text. "
                f"It has: {describe_columns(part.columns)}."
            )
    names = {part.split for part in parts}
    if pooled and not names.issuperset(SPLITS):
        return stories_of(parts)
    if len(names) == 1:
        parts = [dataclasses.replace(part, records=list(part.records)) for part in parts]  # they are read twice
        return by_named_split(stories_of(parts), (row_fields(row) for part in parts for row in part.rows()))
    for part in parts:
        if part.split is None and not names.issuperset(SPLITS):
            missing = " or ".join(split for split in SPLITS if split not in names)
            raise UserError(
                f"{part.name} may be the {missing} split, but its name does not say so. Rename or remove it."
            )
        if part.split is None:
            logger.warning(f"{part.name} is left out: it is not a train, dev or test split.")
    return {split: stories_of(part for part in parts if part.split == split) for split in SPLITS if split in names}


def _all_or_none_labelled(stories: Sequence[Story]) -> bool:
    labelled = next((story for story in stories if story.events is not None), None)
    unlabelled = next((story for story in stories if story.events is None), None)
    if labelled and unlabelled:
        raise UserError(
            f"{unlabelled.origin}: this story has no events, but another has ({labelled.origin}). Either every story "
            "has origin_sentence or none does; only a folder's dev.txt and test.txt may go without."
        )
    return labelled is not None
