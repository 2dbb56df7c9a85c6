"""metrics.jsonl and the TensorBoard curves."""

import json
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

from ceg_jax.files import replacing_file

log = logging.getLogger(__name__)

Line = dict[str, Any]


class History:
    """Opens at a step and forgets what an earlier attempt logged after it, so that each step appears once."""

    def __init__(self, folder: Path, step: int) -> None:
        path = folder / "metrics.jsonl"
        lines = _read_up_to(path, step)
        with replacing_file(path) as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)
        self.earlier_dev_lines = [line for line in lines if "loss" not in line]
        self._file = path.open("a", encoding="utf-8", buffering=1)
        self._curves = SummaryWriter(str(folder), purge_step=step + 1)

    def add(self, line: Line) -> None:
        self._file.write(json.dumps(line) + "\n")
        for key, value in line.items():
            if key != "step" and value is not None:
                self._curves.add_scalar(key, value, line["step"])

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self._curves.flush()

    def close(self) -> None:
        self._curves.close()
        self._file.close()


def _read_up_to(path: Path, step: int) -> list[Line]:
    lines = []
    for text in path.read_bytes().split(b"\n") if step and path.exists() else ():
        with suppress(ValueError):  # a kill can cut the last line short, and a lost machine can garble it
            lines.append(json.loads(text))
    lines = [line for line in lines if line["step"] <= step]
    if sum("loss" in line for line in lines) < step:
        log.warning("%s has lost lines. A dev score among them no longer counts for the best model.", path)
    return lines
