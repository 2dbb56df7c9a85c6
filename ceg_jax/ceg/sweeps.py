"""What the runs of a sweep can share, a teacher and its labels, and which of CEG's keys a run does not read."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from ceg_jax import storage
from ceg_jax.ceg.family import load_ceg
from ceg_jax.ceg.relations import keep_types, read_relations
from ceg_jax.ceg.sources import check_labelling_source, needs_teacher
from ceg_jax.data.fingerprints import fingerprint
from ceg_jax.data.stories import StorySource
from ceg_jax.errors import UserError
from ceg_jax.settings import Settings, StageSettings, may_change_on_resume
from ceg_jax.storage import Place
from ceg_jax.storage.hub import locate_model
from ceg_jax.storage.run_folder import RunFolder

# Labels that were made under a higher cap hold all that a lower one takes.
CAPS = tuple(
    f"data.max_{name}"
    for name in ("train_stories", "dev_stories", "test_stories", "labelled_stories", "events_per_story")
)
_MODEL_KEYS = ("pretrained", "relations", "release_tokens", "dropout", "dtype", "precision")
_SHAPING_LABELS = ("seed", "decode.max_new_tokens", *(f"model.{name}" for name in _MODEL_KEYS))
_SHAPING_SERVED_LABELS = (
    "decode.max_new_tokens",
    "model.relations",
    *(f"teacher.{name}" for name in ("model", "prompt", "sees_ending")),
)


def shapes_labels(key: str, served: bool = False) -> bool:
    if served:
        return key in _SHAPING_SERVED_LABELS or key.startswith("data.")
    return key in _SHAPING_LABELS or key.startswith(("teacher.", "data."))


def _shapes_teacher(key: str) -> bool:
    return shapes_labels(key) and not key.startswith(("decode.", "data.max_"))


class Preparation(NamedTuple):
    """A run that stops early, so that others can take what it made."""

    overrides: Mapping[str, str]
    workdir: Place
    stop_after: str


@dataclass(frozen=True)
class SharedLabels:
    """Finds the folder that holds a variant's labels."""

    load: Callable[[Mapping[str, str]], Settings]  # the variant's config, with overrides
    overrides: Mapping[str, str]  # the sweep's
    default: Mapping[str, Any]  # the settings from which the variant departs
    root: Place

    def preparations(
        self, point: Mapping[str, str], settings: Settings, widest: Mapping[str, int]
    ) -> list[Preparation]:
        """A cap takes the first stories, so wider labels serve it too: the narrowest that exist, or else the widest.

        So a run keeps its labels when the grid grows.
        """
        runs = (
            RunFolder(self.root / name) for name in storage.names(self.root) if widest and name.startswith("labels")
        )
        records = [(run.read_record()["settings"], run) for run in runs if run.is_labelled]
        found = [({key: stored.get(key, 0) for key in widest}, run) for stored, run in records]
        for caps, run in sorted(found, key=lambda pair: list(map(cap_size, pair[0].values()))):
            making = self._making({**point, **caps})
            if making[-1].workdir == run.root and all(cap_size(caps[k]) >= cap_size(settings.flat()[k]) for k in caps):
                return making
        return self._making({**point, **widest})

    def _making(self, point: Mapping[str, Any]) -> list[Preparation]:
        """Returns the run that labels, after any other whose teacher it takes."""
        teaching = self._preparation(point, _shapes_teacher, "teacher")
        labelling = self._preparation(point, shapes_labels, "labels")
        if teaching.workdir == labelling.workdir or self.load(labelling.overrides).teacher.model:
            return [labelling]
        taught = {"data.knowledge": "", "teacher.model": str(RunFolder(teaching.workdir).teacher / "model")}
        return [teaching, labelling._replace(overrides={**labelling.overrides, **taught})]

    def _preparation(self, point: Mapping[str, Any], shapes: Callable[[str], bool], stop_after: str) -> Preparation:
        """Its folder is named by the variant's and the grid's changes alone: its run refuses any other changes."""
        own = {
            **self.overrides,
            **{key: str(value) for key, value in point.items() if shapes(key) or key.startswith("model.")},
        }
        settings = self.load(own)
        changes = [(k, v) for k, v in settings.changes_from(self.default).items() if k not in self.overrides]
        served = bool(settings.teacher.server)
        shaping = [(k, v) for k, v in changes if shapes_labels(k, served) and not may_change_on_resume(k)]
        return Preparation(own, self.root / (f"labels-{fingerprint(shaping)[:8]}" if shaping else "labels"), stop_after)


def reusing_labels(settings: Settings, source: StorySource, run: RunFolder) -> dict[str, str]:
    """Returns the overrides with which a run takes another's labels, or none if it needs no labels."""
    check_labelling_source(settings, source)
    keep_types(read_relations(settings.options.relations), settings.options.relation_types)  # before any labelling
    if not needs_teacher(settings, source):
        return {}
    no_teacher = {"data.knowledge": "", "teacher.model": "", "teacher.sees_ending": "true"}
    if settings.teacher.server:
        no_teacher |= {"teacher.server": "", "teacher.prompt": ""}
    elif settings.options.inference_init == "teacher":
        no_teacher["teacher.model"] = settings.teacher.model or str(run.teacher / "model")
    return no_teacher | {"data.stories": str(run.labelled)}


def cap_size(cap: int) -> float:
    return cap or math.inf


def ignored_keys(values: Mapping[str, Any], labelled: bool) -> list[str]:
    has_events, stage_keys = values["model.memory"] != "none", StageSettings.__dataclass_fields__
    ignored = [] if values["decode.samples"] else ["decode.seed"]
    if not has_events:
        ignored += ["model.relation", "model.event_", "data.max_events_per_story"]
        ignored += ["decode.event_beams", "decode.release_positions"]
    if not has_events or (labelled and not values["teacher.model"]) or values.get("teacher.server"):
        ignored += ["model.inference_init"]
    if not has_events or (labelled and values["model.inference_init"] != "teacher"):
        ignored += ["teacher."]
    if not has_events or labelled or values["teacher.model"]:
        ignored += ["data.knowledge", *(f"teacher.{name}" for name in stage_keys)]
    if values["joint.init"]:
        ignored += ["endings."]
        trains_teacher = has_events and not (labelled or values["teacher.model"])
        with suppress(UserError):  # a finished run's start may be gone
            start = load_ceg(locate_model(values["joint.init"])).config
            ignored += ["model.inference_init"] if start.writes_events else []
            ignored += [] if start.teacher or trains_teacher else ["model.pretrained"]
    elif not values["endings.epochs"]:
        ignored += [f"endings.{name}" for name in stage_keys if name != "epochs"]
    return ignored


def read_own_events(settings: Mapping[str, Any], fingerprints: Mapping[str, Any]) -> bool:
    """Tells from a run's record whether its stories came with events: it then had neither knowledge nor a teacher."""
    return fingerprints.get("data.knowledge") == fingerprint([]) and not settings.get("teacher.model")
