"""metrics.jsonl and the TensorBoard curves."""

import json
import os
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

from ceg_jax.files import replacing_file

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
    if not step or not path.exists():
        return []
    # A kill can cut the last line short.
    lines = [json.loads(text) for text in path.read_bytes().split(b"\n")[:-1]]
    return [line for line in lines if line["step"] <= step]
