"""Everything that a run reads, checked before any weights load."""

import functools
import logging
from collections.abc import Sequence

from ceg_jax import storage
from ceg_jax.data.fingerprints import fingerprint
from ceg_jax.data.formats import SPLITS
from ceg_jax.data.preview import announce, counted
from ceg_jax.data.records import Story
from ceg_jax.data.splits import HeldOut
from ceg_jax.data.stories import StorySource, read_stories
from ceg_jax.errors import UserError
from ceg_jax.families.base import Inputs, Plan
from ceg_jax.families.registry import family_named
from ceg_jax.families.saved import load_spec, spec_fingerprint, weights_fingerprint
from ceg_jax.hub import cached_revision, locate_model
from ceg_jax.run_folder import RunFolder
from ceg_jax.settings import Settings

log = logging.getLogger(__name__)


def make_plan(settings: Settings, *, estimate: bool = False) -> Plan:
    if settings.unread:
        log.warning("%s does not read %s.", settings.model.family, ", ".join(settings.unread))
    source = read_stories(settings.data.stories, as_in_version_2=settings.began_in_version_2)
    stories = chosen_stories(settings, source)
    for split in ("train", "test"):
        if not stories[split]:
            raise UserError(f"{source.name} has no {split} stories. Add more, or give a folder with its own splits.")
    sizes = ", ".join(f"{len(stories[split]):,} for {split}" for split in SPLITS)
    announce(f"{counted(len(source.split('all')))} from {source.name}, and took {sizes}", stories["train"][0])
    return family_named(settings.model.family).plan(Inputs(settings, source, stories), estimate=estimate)


def chosen_stories(settings: Settings, source: StorySource) -> dict[str, Sequence[Story]]:
    """Those that a run takes from each split."""
    whole = {split: source.split(split) for split in SPLITS}
    if settings.data.exclude_eval_stories and not settings.began_in_version_2:
        whole["train"] = _without_held_out(source)
    limits = (settings.data.max_train_stories, settings.data.max_dev_stories, settings.data.max_test_stories)
    return {split: whole[split][: limit or None] for split, limit in zip(SPLITS, limits, strict=True)}


@functools.lru_cache(maxsize=1)  # a sweep asks at each point of its grid
def _without_held_out(source: StorySource) -> tuple[Story, ...]:
    """All of dev and test are held out, whatever their caps: the model may be tested on more of them later."""
    held_out, train = HeldOut([*source.split("dev"), *source.split("test")]), source.split("train")
    kept = tuple(story for story in train if not held_out.match(story))
    if train and not kept:
        raise UserError(
            f"Every training story of {source.name} is also a dev or test story, so none is left to train on. "
            "data.exclude_eval_stories=false trains on them, and the scores then show only what was learnt by heart."
        )
    if len(kept) < len(train):
        log.info("Training stories left out because they are also dev or test stories: %d.", len(train) - len(kept))
    return kept


def input_fingerprints(plan: Plan, run: RunFolder) -> dict[str, str]:
    """Of what each key's path holds, so that a run's inputs can be moved but not swapped."""
    stories = ((split, s.context, s.ending, s.events) for split in SPLITS for s in plan.stories[split])
    found = {"data.stories": fingerprint(stories)} | plan.fingerprints()
    names = plan.settings.flat()
    if names["joint.init"]:
        found["joint.init"] = weights_fingerprint(locate_model(names["joint.init"]))
    for key in sorted(found.keys() & {"joint.init", "teacher.model"}):
        found[f"{key}:spec"] = spec_fingerprint(locate_model(names[key]))
    finished_with = run.read_record()["settings"] if run.is_finished and storage.exists(run.record) else {}
    return found | {key: read() for key, read in plan.starting_points().items() if names[key] != finished_with.get(key)}


def hub_revisions(settings: Settings) -> dict[str, str]:
    """The commit behind each key that names a model on the hub."""
    names = settings.flat()
    found = {key: cached_revision(names.get(key, "")) for key in ("model.pretrained", "joint.init", "teacher.model")}
    return {key: revision for key, revision in found.items() if revision}


def require_same_tokenizer(plan: Plan, run: RunFolder) -> None:
    """Before format version 3 a run had no fingerprint of model.pretrained, but its saved models have the tokenizer."""
    if plan.settings.joint.init or "model.pretrained" not in plan.starting_points():
        return
    for folder in filter(storage.is_whole, (run.model, run.teacher / "model")):
        saved, now = load_spec(folder).tokenizer, plan.joint.tokenizer
        if (saved.checksum, saved.encode(["The end."])) != (now.checksum, now.encode(["The end."])):
            raise UserError(f"model.pretrained has another tokenizer than {folder} was trained with.")
