"""A further metric of several systems, with its significance where that is valid."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ceg_jax.data.likelihoods import LIKELIHOODS, read_likelihoods
from ceg_jax.data.records import Likelihood
from ceg_jax.evaluation.extra_metrics import PERPLEXITY, TITLES, Measured, perplexity
from ceg_jax.evaluation.results import Scoring
from ceg_jax.evaluation.significance import Tested, paired_bootstrap
from ceg_jax.evaluation.systems import System
from ceg_jax.storage import exists


@dataclass(frozen=True, slots=True)
class Column:
    key: str
    tests: dict[str, Tested]  # by the name of each system that has the metric
    paired: Sequence[str]  # those whose difference from the baseline means something
    note: str
    is_of_mixed_tokens: bool = False  # a perplexity of systems whose tokenizers differ

    @property
    def title(self) -> str:
        return TITLES[self.key]


def column_of(
    key: str, systems: Sequence[System], targets: Sequence[Sequence[str]], scoring: Scoring, baseline: str, seed: int
) -> Column:
    if key == PERPLEXITY:
        return _perplexities(systems, baseline, seed)
    measured = {system.name: [scoring.measure(key, run, targets) for run in system.runs] for system in systems}
    signature = measured[baseline][0].signature
    return Column(key, _tests(measured, baseline, seed), list(measured), signature and f"{TITLES[key]}: {signature}")


def _perplexities(systems: Sequence[System], baseline: str, seed: int) -> Column:
    known = {system.name: runs for system in systems if (runs := _likelihoods(system))}
    units = {name: {tuple((one.tokens, one.vocabulary) for one in run) for run in known[name]} for name in known}
    paired = [name for name in known if len(units[name]) == 1 and units[name] == units.get(baseline)]
    note = f"Perplexity is the gold endings', given the events that were read, from each system's {LIKELIHOODS}."
    if untested := [name for name in known if name not in paired]:
        note += f" Not tested, for want of a baseline with the same tokens: {', '.join(untested)}."
    measured = {name: list(map(perplexity, runs)) for name, runs in known.items()}
    is_mixed = len(set().union(*units.values())) > 1
    return Column(PERPLEXITY, _tests(measured, baseline, seed) if known else {}, paired, note, is_mixed)


def _likelihoods(system: System) -> list[list[Likelihood]]:
    files = [folder / LIKELIHOODS for folder in system.folders]
    return list(map(read_likelihoods, files, system.runs)) if all(map(exists, files)) else []


def _tests(measured: dict[str, list[Measured]], baseline: str, seed: int) -> dict[str, Tested]:
    names = list(measured)
    statistics = [np.stack([run.statistics for run in runs]) for runs in measured.values()]
    place = names.index(baseline) if baseline in names else 0
    tests = paired_bootstrap(statistics, measured[names[0]][0].score, place, seed)
    return {name: test for name, [test] in zip(names, tests, strict=True)}
