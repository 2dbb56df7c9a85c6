"""A run's folder: its layout, its lock, and the record of what it was started with."""

import collections
import math
import re
import shlex
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from ceg_jax import storage
from ceg_jax.errors import UserError
from ceg_jax.storage import Place, locks
from ceg_jax.version import __version__

FORMAT_VERSION = 3
STOPS = ("teacher", "labels")  # for --stop_after
PREPARING, TRAINING = ("teacher", "labelling"), ("endings", "joint", "decoding")  # the stages that a plan counts
EXTENDS = "extends.json"
EXTENDING_KEYS = tuple(f"joint.{key}" for key in ("epochs", "max_steps", "learning_rate", "schedule", "warmup_ratio"))
CHECKPOINT_PART = re.compile(r"(?P<step>\d+)(\.(?P<launch>\w+)\.\d+-of-(?P<hosts>\d+))?")
RECORDED_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tokenizers", "numpy")


@dataclass(frozen=True)
class RunFolder:
    """Holds no absolute path of its own, so it can be moved."""

    root: Place

    @classmethod
    def at(cls, workdir: str) -> "RunFolder":
        return cls(storage.locate(workdir))

    @property
    def record(self) -> Place:
        return self.root / "config.json"

    @property
    def teacher(self) -> Place:
        return self.root / "teacher"

    @property
    def labelled(self) -> Place:
        return self.root / "labelled"

    @property
    def endings(self) -> Place:
        return self.root / "endings"

    @property
    def joint(self) -> Place:
        return self.root / "joint"

    @property
    def model(self) -> Place:
        return self.root / "model"

    @property
    def test(self) -> Place:
        return self.root / "test"

    @property
    def parts(self) -> tuple[Place, ...]:
        return self.teacher, self.labelled, self.endings, self.joint, self.model, self.test

    @property
    def models(self) -> tuple[Place, Place]:
        """The saved models that outlast the run."""
        return self.model, self.teacher / "model"

    @property
    def prepared(self) -> tuple[Place, Place]:
        """What an extension of the run takes over."""
        return self.teacher / "model", self.labelled

    def has_reached(self, stop: str | None) -> bool:
        """`stop` is one of STOPS, or None for the end of the run."""
        return self.is_finished if not stop else self.is_labelled if stop == "labels" else self.has_teacher

    @property
    def has_teacher(self) -> bool:
        return storage.is_whole(self.teacher / "model")

    @property
    def is_labelled(self) -> bool:
        return {"train.txt", "dev.txt", "test.txt"} <= set(storage.names(self.labelled))

    @property
    def has_endings_work(self) -> bool:
        return _has_work(self.endings)

    @property
    def has_joint_work(self) -> bool:
        return storage.is_whole(self.model) or bool(checkpoint_steps(self.joint / "checkpoints"))

    @property
    def is_finished(self) -> bool:
        return storage.exists(self.test / "metrics.json")

    def lock(self) -> AbstractContextManager[None]:
        return locks.lock(self.root, f"Another run is writing {self.root}. Wait for it, or choose another --workdir.")

    def check(
        self,
        settings: dict[str, Any],
        defaults: dict[str, Any],
        fingerprints: dict[str, str],
        may_change_on_resume: Callable[[str], bool],
    ) -> None:
        """Refuses a folder that holds work done with other settings or other data. Settings are keyed "a.b"."""
        if not storage.exists(self.record):
            for part in self.parts:
                if storage.exists(part):
                    raise UserError(f"{part} exists, but {self.root} is not a run. Choose another --workdir.")
            return
        differences = self.differences(settings, defaults, fingerprints)
        harmful = {key: difference for key, difference in differences.items() if not may_change_on_resume(key)}
        if harmful and self._holds_work():
            advice = "Choose another --workdir."
            before = defaults | self.read_record()["settings"]
            is_longer = any(
                (settings[key] or math.inf) > (before[key] or math.inf) for key in ("joint.epochs", "joint.max_steps")
            )
            if is_longer and harmful.keys() <= set(EXTENDING_KEYS):
                flags = [f"--extend={self.root}", "--workdir=NEW", *(f"--config.{k}={settings[k]}" for k in harmful)]
                advice += f" To train it further once it is finished: {shlex.join(['ceg', 'train', *flags])}"
            elif self.is_labelled:
                advice += f" data.stories={self.labelled} would reuse its labels"
                takes_teacher = settings.get("model.inference_init") == "teacher" and self.has_teacher
                advice += f", with teacher.model={self.teacher / 'model'}." if takes_teacher else "."
            raise UserError(f"{self.root} holds another run: {'; '.join(harmful.values())}. {advice}")

    def read_record(self) -> dict[str, Any]:
        record = storage.read_versioned_json(self.record, FORMAT_VERSION)
        record.setdefault("began_in_version", record["format_version"])
        family = record["settings"].get("model.family", "ceg")  # version 1 names none
        return record | {"settings": former_defaults(family, record["began_in_version"]) | record["settings"]}

    @property
    def began_in_version(self) -> int:
        """The format version of the release that began its work, which decides how its settings are read."""
        is_begun = storage.exists(self.record) and self._holds_work()
        return self.read_record()["began_in_version"] if is_begun else FORMAT_VERSION

    def differences(
        self, settings: dict[str, Any], defaults: dict[str, Any], fingerprints: dict[str, str]
    ) -> dict[str, str]:
        """Describes, by key, how these differ from the run's record."""
        stored, found = self.read_record(), {}
        compared = stored["data"].keys() & fingerprints.keys()  # each is a key, or "key:part"
        swapped = {name.partition(":")[0] for name in compared if stored["data"][name] != fingerprints[name]}
        for key, before in (defaults | stored["settings"]).items():
            if key in swapped:
                found[key] = f"the contents of {key} differ"
                if revision := stored.get("revisions", {}).get(key):
                    found[key] += f" from those of {before.partition('@')[0]}@{revision}"
            elif key not in compared and before != settings.get(key, before):
                found[key] = f"{key} was {before!r} and is now {settings[key]!r}"
        return found

    def write_record(
        self, settings: dict[str, Any], fingerprints: dict[str, str], revisions: dict[str, str], began_in_version: int
    ) -> None:
        """`revisions` are the commits of the keys that name a model on the hub."""
        versions = {"ceg-jax": __version__} | {package: version(package) for package in RECORDED_PACKAGES}
        record = {"format_version": FORMAT_VERSION, "settings": settings, "versions": versions, "data": fingerprints}
        storage.write_json(self.record, record | {"revisions": revisions, "began_in_version": began_in_version})

    def _holds_work(self) -> bool:
        return _has_work(self.teacher) or storage.exists(self.labelled) or self.has_endings_work or self.has_joint_work


def _has_work(stage: Place) -> bool:
    return storage.is_whole(stage / "model") or bool(checkpoint_steps(stage / "checkpoints"))


def former_defaults(family: str, version: int) -> dict[str, Any]:
    """Returns the settings that every run of a format version had, where the defaults have changed since."""
    return {"model.release_tokens": True} if family == "ceg" and version < 3 else {}


def checkpoint_steps(folder: Place) -> list[int]:
    return sorted(checkpoint_parts(folder))


def checkpoint_parts(folder: Place) -> dict[int, list[str]]:
    """Names the folders of each whole checkpoint: `STEP`, or from several hosts, `STEP.LAUNCH.K-of-N` for each K."""
    saves = collections.defaultdict(list)
    for name in storage.names(folder):
        if (part := CHECKPOINT_PART.fullmatch(name)) and storage.is_whole(folder / name):
            saves[int(part["step"]), part["launch"], int(part["hosts"] or 1)].append(name)
    return {step: names for (step, _, hosts), names in saves.items() if len(names) == hosts}


def earlier_runs(stage: Place) -> list[dict[str, Any]]:
    """Lists the runs that a stage extends, oldest first: the `steps`, `log` and changeable `settings` of each."""
    return storage.read_json(stage / EXTENDS, list) if storage.exists(stage / EXTENDS) else []


def require_outside_runs(output: Place) -> None:
    """A run would take what is written into its own folders for its own work."""
    folder = output.resolve()
    around = RunFolder(folder.parent)
    if storage.exists(RunFolder(folder).record) or (storage.exists(around.record) and folder in around.parts):
        raise UserError(f"{output} belongs to a run or a model. Choose another --output.")


def relations_of_run(labelled: Place, usual: tuple[str, ...]) -> tuple[str, ...] | None:
    """Names the relations of labels of format version 1 from the run around them. Its default ones were `usual`."""
    run = labelled.resolve().parent
    if labelled.resolve().name != "labelled":
        return None
    for description in (run / "teacher" / "model" / "model.json", run / "model" / "model.json"):
        match _stored(description):
            case {"format_version": int(), "label_relations": list(relations)}:
                return tuple(relation["name"] for relation in relations)
    match _stored(run / "config.json"):
        case {"format_version": int(), "settings": {"model.relations": ""}}:
            return usual
    return None


def _stored(file: Place) -> object:
    """A folder of the user's own may have any file of this name."""
    if storage.exists(file):
        with suppress(ValueError):
            return storage.parse_json(storage.read_bytes(file))
    return None
