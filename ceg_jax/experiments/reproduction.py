"""The runs of the paper's tables, and what they will cost. Each system is a sweep of one variant of its own config."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ceg_jax import storage
from ceg_jax.data.fingerprints import fingerprint
from ceg_jax.errors import UserError
from ceg_jax.evaluation.tables import render_table
from ceg_jax.experiments.sweep import Launch, plan_sweep
from ceg_jax.family.registry import SHIPPED_FAMILIES, family_named
from ceg_jax.hardware.plan_report import duration, gigabytes
from ceg_jax.pipeline.config import SHIPPED, load_settings, split_name, variants_of
from ceg_jax.storage import Place
from ceg_jax.storage.run_folder import PREPARING, STOPS, TRAINING, RunFolder

PAPER = tomllib.loads((SHIPPED / "paper.toml").read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Work:
    """Runs that cost the same: a system's seeds, or the labelling that systems share."""

    title: str
    launches: Sequence[Launch]
    planned: Launch  # the same work, on data that exists before any has run

    @property
    def to_do(self) -> int:
        return sum(not launch.is_done for launch in self.launches)

    @property
    def plan_file(self) -> Place:
        inputs = [self.planned.config, *sorted(self.planned.overrides.items())]
        name = f"{self.planned.workdir.name}-{fingerprint(inputs)[:8]}"
        return self.planned.workdir.parent / "plans" / name / "plan.json"

    @property
    def plan_arguments(self) -> list[str]:
        stages = ",".join(TRAINING if self.planned.variant else PREPARING)
        flags = [f"--config={self.planned.config}", f"--stages={stages}", f"--output={self.plan_file.parent}"]
        return ["plan", *flags, *self.planned.settings]


def plan_reproduction(
    systems: Sequence[str], seeds: int, overrides: Mapping[str, str], root: Place, preset: str | None = None
) -> list[Work]:
    """Lists the work in the order in which it is done. A system's seeds count up from its config's.

    `preset` is a config that takes the place of each system's own, if it has a variant of that system's name.
    """
    if unknown := [name for name in systems if name not in PAPER["systems"]]:
        raise UserError(f"There is no system {unknown[0]!r}. Choose from {', '.join(PAPER['systems'])}.")
    variants = variants_of(preset) if preset else []
    # These share their labels and a table, so they must share a recipe.
    ablations = [name for name in systems if PAPER["systems"][name]["config"] == PAPER["systems"]["ceg"]["config"]]
    if preset and (lacking := [name for name in ablations if name not in variants or split_name(preset)[1]]):
        raise UserError(f"{preset} has no variant {lacking[0]}. Try gpu_80gb, gpu_40gb or tpu.")
    works: dict[Place, Work] = {}
    for name in systems:
        title, config = (PAPER["systems"][name][key] for key in ("title", "config"))
        config = preset if preset and name in variants else config
        own = _overrides_of(load_settings(f"{config}:{name}", {}).model.family, overrides)
        first = load_settings(f"{config}:{name}", own).seed
        launches = plan_sweep(config, [name], range(first, first + seeds), own, root)
        for labelling in launches[:-seeds]:
            works.setdefault(labelling.workdir, Work(" and ".join(STOPS), [labelling], labelling))
        works[root / name] = Work(title, launches[-seeds:], Launch(f"{config}:{name}", own, root / name, name))
    return list(works.values())


def describe_cost(works: Sequence[Work]) -> str:
    """Sums up the runs that are still to do, from their plans."""
    rows, seconds, disk, advice, devices = [], 0.0, 0, [], set()
    for work in works:
        plan = storage.read_json(work.plan_file)
        stages = plan["stages"].values()
        flop, least, size = (
            work.to_do * sum(s[key] for s in stages) for key in ("flop", "least_seconds", "disk_bytes")
        )
        memory = max(stage["peak_bytes"] for stage in stages)
        rows.append([work.title, str(work.to_do), f"{flop:.2e}", gigabytes(memory), gigabytes(size), duration(least)])
        seconds, disk = seconds + least, disk + size
        advice += [f"{work.title} does not fit: {stage['advice']}." for stage in stages if not stage["fits"]]
        devices.add(f"{plan['devices']} x {plan['device']}")
    table = render_table(["Still to do", "Runs", "FLOP", "Memory, GB", "Disk, GB", "Least time"], rows)
    total = (
        f"In all, at least {duration(seconds)} on {' or '.join(sorted(devices))}, and at most {gigabytes(disk)} GB of "
        "disk. These are `ceg plan`'s estimates for whole runs, and real ones take longer."
    )
    return "\n".join([table, "", total, *advice])


def lacks_glove(system: str, settings: Mapping[str, Any]) -> bool:
    """Tells whether its words start at random, unlike the published system's. T-CVAE's release loads no vectors."""
    is_given = settings.get("model.word_vectors") or settings.get("joint.init")
    return "glove" in PAPER["systems"][system] and not is_given and settings.get("model.follows") != "code"


def requests_for_glove(works: Sequence[Work]) -> list[str]:
    """Asks for the vectors of each system that would start without them, and has not begun to train."""
    return [
        f"{work.title}'s published recipe starts from GloVe, so its row will be marked. To start from GloVe too, add "
        f"--config.{name}.model.word_vectors=PATH/{PAPER['systems'][name]['glove']}"
        for work in works
        if (name := work.planned.variant)
        and lacks_glove(name, load_settings(work.planned.config, work.planned.overrides).flat())
        and not any(RunFolder(launch.workdir).has_joint_work for launch in work.launches)
    ]


def _overrides_of(family: str, overrides: Mapping[str, str]) -> dict[str, str]:
    """A key goes to each family that reads it, and FAMILY.KEY to that one alone."""
    for key in overrides:
        if key.split(".")[-2:] == ["model", "family"]:
            raise UserError("Each system has its own model.family. Choose among them with --systems.")

    def reads(key: str) -> bool:
        owners = [name for name in SHIPPED_FAMILIES if family_named(name).owns(key)]
        return family in owners or not (owners or key.partition(".")[0] in SHIPPED_FAMILIES)

    own = {key.removeprefix(f"{family}."): value for key, value in overrides.items() if key.startswith(f"{family}.")}
    return {key: value for key, value in overrides.items() if reads(key)} | own
