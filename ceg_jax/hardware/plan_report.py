"""A plan as a table and as files."""

import dataclasses
import math
from collections.abc import Sequence

from ceg_jax.evaluation.tables import render_table
from ceg_jax.hardware.machine import Machine
from ceg_jax.hardware.plan import StagePlan
from ceg_jax.storage import Place, replacing_file, write_json

NOTES = (
    "These are estimates. Memory is the compiler's plan for one device. The least time has every kernel at the "
    "device's peak, so a real run takes longer.",
    "The wait is for the host to read, tokenise, trace, save and score, on two fast cores with a warm compile cache.",
    "Events and endings that are not written yet have typical lengths, which also set the turns of the search's loops.",
)
UNCOMPILED_NOTE = (
    "These are estimates from arithmetic and published peaks: nothing was compiled for this TPU. The least time counts "
    "only products and the traffic between chips, and the memory is all that is live at once, with no fusion."
)


def describe(stages: Sequence[StagePlan], machine: Machine) -> str:
    rows = [
        [
            stage.name,
            f"{stage.cost.steps:,}",
            f"{stage.cost.flop:.2e}",
            gigabytes(stage.cost.peak_bytes),
            gigabytes(stage.disk_bytes),
            duration(stage.cost.least_seconds),
            duration(stage.waiting_seconds),
            "NO" if stage.advice else "yes",
        ]
        for stage in stages
    ]
    return "\n".join(
        [
            f"{machine.count} x {machine.kind}, each with {gigabytes(machine.usable_bytes)} GB for JAX\n",
            render_table(["stage", "steps", "FLOP", "memory, GB", "disk, GB", "least time", "wait", "fits"], rows),
            f"\nIn all, at least {duration(sum(stage.cost.least_seconds for stage in stages))} of the devices' work, "
            f"and about {duration(sum(stage.waiting_seconds for stage in stages))} of waiting for the host.",
            *(
                f"The {stage.name} stage does not fit: {stage.advice}. Then plan again."
                for stage in stages
                if stage.advice
            ),
            *_notes(machine),
        ]
    )


def write_plan(folder: Place, stages: Sequence[StagePlan], machine: Machine) -> None:
    for stage in stages if machine.devices else ():
        with replacing_file(folder / f"{stage.name}.hlo.txt") as file:
            file.write(stage.cost.main.text)
    figures = {
        stage.name: {
            "steps": stage.cost.steps,
            "flop": stage.cost.flop,
            "peak_bytes": stage.cost.peak_bytes,
            "disk_bytes": stage.disk_bytes,
            "least_seconds": stage.cost.least_seconds,
            "waiting_seconds": stage.waiting_seconds,
            "fits": not stage.advice,
            "advice": stage.advice or None,
            "main_program": {"peak_bytes": stage.cost.main.peak_bytes, "least_seconds": stage.cost.main.least_seconds},
        }
        for stage in stages
    }
    rates = {name: rate for name, rate in dataclasses.asdict(machine.rates).items() if math.isfinite(rate)}
    device = {"device": machine.kind, "devices": machine.count, "usable_bytes": machine.usable_bytes}
    write_json(folder / "plan.json", device | {"rates": rates, "stages": figures, "notes": _notes(machine)})


def _notes(machine: Machine) -> tuple[str, ...]:
    return NOTES if machine.devices else (UNCOMPILED_NOTE, *NOTES[1:])


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.2f}"


def duration(seconds: float) -> str:
    for unit, length in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds * 1000:.1f} ms"
