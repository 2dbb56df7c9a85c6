"""A further metric of several systems, with its significance where that is valid."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ceg_jax.data.likelihoods import LIKELIHOODS, read_likelihoods
from ceg_jax.data.records import Likelihood
from ceg_jax.errors import UserError
from ceg_jax.evaluation.extra_metrics import BERTSCORE, PERPLEXITY, TITLES, Measured, mean_of, perplexity
from ceg_jax.evaluation.metrics import SCORE_KEYS, USUAL_KEYS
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
        return TITLES.get(self.key, self.key)

    @property
    def digits(self) -> int:
        """Ours run to 100, and a user's own often to 1 or 5."""
        return 2 if self.key in TITLES else 3


def metric_keys(names: Iterable[str]) -> list[str]:
    """Finds our metrics however they are spelled. Any other name stays as it is: it is one of the user's own."""
    ours = {key: [key] for key in (*USUAL_KEYS, *TITLES)} | {_plain(title): [key] for key, title in TITLES.items()}
    ours["all"] = [*SCORE_KEYS, *(key for key in TITLES if key != BERTSCORE)]
    return list(dict.fromkeys(key for name in names for key in ours.get(_plain(name), [name])))


def refuse_hidden_scores(systems: Sequence[System], chosen: Sequence[str]) -> None:
    """A user who asks for a score of their own must not get our metric of that name."""
    for system in systems:
        for name in _own_names([system]):
            if (keys := set(metric_keys([name]))) <= set(chosen) and keys <= {*USUAL_KEYS, *TITLES}:
                raise UserError(f"{system.name} has a score {name!r}, which is the name of a metric here. Rename it.")


def column_of(
    key: str, systems: Sequence[System], targets: Sequence[Sequence[str]], scoring: Scoring, baseline: str, seed: int
) -> Column:
    if key == PERPLEXITY:
        return _perplexities(systems, baseline, seed)
    if key not in TITLES:
        return _own_scores(key, systems, baseline, seed)
    measured = {system.name: [scoring.measure(key, run, targets) for run in system.runs] for system in systems}
    signature = measured[baseline][0].signature
    return Column(key, _tests(measured, baseline, seed), list(measured), signature and f"{TITLES[key]}: {signature}")


def _own_scores(key: str, systems: Sequence[System], baseline: str, seed: int) -> Column:
    if not (having := [system for system in systems if key in _own_names([system])]):
        raise UserError(
            f"The metric {key!r} is not one of bleu_N, distinct_N, {', '.join(TITLES)} or all. The numbers in these "
            f"systems' own `scores` are: {', '.join(map(repr, _own_names(systems))) or 'none'}. "
            "A number in quotes does not count."
        )
    for system in having:
        for place, run in zip([*system.folders, system.name], system.runs, strict=False):  # a lone file has no folder
            if lacking := [number for number, line in enumerate(run, 1) if key not in line.scores]:
                raise UserError(
                    f"{place}: story {lacking[0]} has no number for {key!r} in its `scores` ({len(lacking):,} of "
                    f"{len(run):,} have none). A mean over other stories would not compare."
                )
    measured = {system.name: [mean_of([line.scores[key] for line in run]) for run in system.runs] for system in having}
    note = f"{key} is the mean of the scores that came with the endings."
    if baseline not in measured:
        return Column(key, _tests(measured, baseline, seed), [], f"{note} It is not tested: {baseline} has none.")
    return Column(key, _tests(measured, baseline, seed), list(measured), note)


def _own_names(systems: Sequence[System]) -> list[str]:
    return sorted({name for system in systems for run in system.runs for line in run for name in line.scores})


def _plain(name: str) -> str:
    return name.lower().replace("-", "_")


def _perplexities(systems: Sequence[System], baseline: str, seed: int) -> Column:
    known = {system.name: runs for system in systems if (runs := likelihoods_of(system))}
    units = {name: {tuple((one.tokens, one.vocabulary) for one in run) for run in known[name]} for name in known}
    paired = [name for name in known if len(units[name]) == 1 and units[name] == units.get(baseline)]
    note = f"Perplexity is the gold endings', given the events that were read, from each system's {LIKELIHOODS}."
    if untested := [name for name in known if name not in paired]:
        note += f" Not tested, for want of a baseline with the same tokens: {', '.join(untested)}."
    if lacking := [system.name for system in systems if system.name not in known and not system.is_floor]:
        note += f" That file is missing, for one seed or all, from: {', '.join(lacking)}."
    measured = {name: list(map(perplexity, runs)) for name, runs in known.items()}
    is_mixed = len(set().union(*units.values())) > 1
    return Column(PERPLEXITY, _tests(measured, baseline, seed) if known else {}, paired, note, is_mixed)


def likelihoods_of(system: System) -> list[list[Likelihood]]:
    files = [folder / LIKELIHOODS for folder in system.folders]
    return list(map(read_likelihoods, files, system.runs)) if all(map(exists, files)) else []


def _tests(measured: dict[str, list[Measured]], baseline: str, seed: int) -> dict[str, Tested]:
    names = list(measured)
    statistics = [np.stack([run.statistics for run in runs]) for runs in measured.values()]
    place = names.index(baseline) if baseline in names else 0
    tests = paired_bootstrap(statistics, measured[names[0]][0].score, place, seed)
    return {name: test for name, [test] in zip(names, tests, strict=True)}
