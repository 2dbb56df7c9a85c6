"""The word-level baselines once chose their checkpoint by BLEU-1. Work that began that way goes on that way."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from ceg_jax import storage
from ceg_jax.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

KEY, FORMER, FAMILIES = "joint.select_by", "bleu_1", ("seq2seq", "iega", "tcvae")


def with_former_choice(overrides: Mapping[str, Any], runs: Iterable[RunFolder]) -> dict[str, Any]:
    """Adds the former choice to overrides that make none, if one of `runs` has trained with it.

    `runs` is the run that is continued, or all the seeds of its system, which must agree.
    """
    for run in runs:
        if KEY not in overrides and storage.exists(run.record) and run.has_joint_work:
            begun = run.read_record()["settings"]
            if begun.get("model.family") in FAMILIES and begun.get(KEY, FORMER) == FORMER:
                log.info("%s began with %s=%s, so that is kept.", run.root, KEY, FORMER)
                return {**overrides, KEY: FORMER}
    return dict(overrides)
