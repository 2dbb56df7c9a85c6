"""A run's folder: its layout, its lock, and the record of what it was started with."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock

from ceg_jax.errors import UserError
from ceg_jax.files import read_versioned_json, write_json

FORMAT_VERSION = 1
RECORDED_PACKAGES = ("ceg-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tokenizers", "numpy")


@dataclass(frozen=True)
class RunFolder:
    """Holds no absolute path of its own, so it can be moved."""

    root: Path

    @classmethod
    def at(cls, workdir: str) -> "RunFolder":
        if "://" in workdir:
            raise UserError(
                f"{workdir} is a URL. A run needs a folder that every host can see: local, NFS or a mounted bucket."
            )
        return cls(Path(workdir).expanduser())

    @property
    def record(self) -> Path:
        return self.root / "config.json"

    @property
    def teacher(self) -> Path:
        return self.root / "teacher"

    @property
    def labelled(self) -> Path:
        return self.root / "labelled"

    @property
    def joint(self) -> Path:
        return self.root / "joint"

    @property
    def model(self) -> Path:
        return self.root / "model"

    @property
    def test(self) -> Path:
        return self.root / "test"

    @property
    def parts(self) -> tuple[Path, ...]:
        return self.teacher, self.labelled, self.joint, self.model, self.test

    @property
    def is_labelled(self) -> bool:
        return (self.labelled / "test.txt").exists()  # the last to be written

    @property
    def has_joint_work(self) -> bool:
        return self.model.exists() or any(self.joint.glob("checkpoints/[0-9]*"))

    @property
    def is_finished(self) -> bool:
        return (self.test / "metrics.json").exists()

    def lock(self) -> filelock.BaseFileLock:
        """Returns the held lock. It is the kernel's, so it dies with its process."""
        self.root.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.root / ".lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise UserError(f"Another run is writing {self.root}. Wait for it, or choose another --workdir.") from None
        return lock

    def check(self, settings: dict[str, Any], fingerprints: dict[str, str], is_harmless: Callable[[str], bool]) -> None:
        """Refuses a folder that holds work done with other settings or other data. Settings are keyed "a.b"."""
        if not self.record.exists():
            for part in self.parts:
                if part.exists():
                    raise UserError(f"{part} exists, but {self.root} is not a run. Choose another --workdir.")
            return
        stored = read_versioned_json(self.record, FORMAT_VERSION)
        if not self._holds_work():
            return
        differences = {}
        for key, before in stored["settings"].items():
            if key in stored["data"] and key in fingerprints:
                if stored["data"][key] != fingerprints[key]:
                    differences[key] = f"the contents of {key} differ"
            elif before != settings.get(key, before):
                differences[key] = f"{key} was {before!r} and is now {settings[key]!r}"
        if harmful := [difference for key, difference in differences.items() if not is_harmless(key)]:
            reuse = f" data.stories={self.labelled} would reuse its labels." if self.is_labelled else ""
            raise UserError(f"{self.root} holds another run: {'; '.join(harmful)}. Choose another --workdir.{reuse}")

    def write_record(self, settings: dict[str, Any], fingerprints: dict[str, str]) -> None:
        versions = {package: version(package) for package in RECORDED_PACKAGES}
        record = {"format_version": FORMAT_VERSION, "settings": settings, "versions": versions, "data": fingerprints}
        write_json(self.record, record)

    def _holds_work(self) -> bool:
        saved = [self.teacher / "model", self.labelled, *self.teacher.glob("checkpoints/[0-9]*")]
        return self.has_joint_work or any(path.exists() for path in saved)


def require_outside_runs(output: Path) -> None:
    """A run would take what is written into its own folders for its own work."""
    folder = output.resolve()
    around = RunFolder(folder.parent)
    if RunFolder(folder).record.exists() or (around.record.exists() and folder in around.parts):
        raise UserError(f"{output} belongs to a run or a model. Choose another --output.")
