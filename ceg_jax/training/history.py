"""metrics.jsonl and the TensorBoard curves."""

import json
import logging
import os
from contextlib import ExitStack, suppress
from typing import Any

from tensorboardX import SummaryWriter

from ceg_jax import storage
from ceg_jax.storage import Place

log = logging.getLogger(__name__)

LOG = "metrics.jsonl"

Line = dict[str, Any]


class History:
    """Opens at a step and forgets what an earlier attempt logged after it, so that each step appears once."""

    def __init__(self, folder: Place, step: int) -> None:
        lines = read_up_to(folder / LOG, step)
        self._stack = ExitStack()
        self._mirror = self._stack.enter_context(storage.Mirror(folder))
        path = self._mirror.local / LOG
        write_log(path, lines)
        self.earlier_dev_lines = [line for line in lines if "loss" not in line]
        self.first_step: Line | None = next((line for line in lines if "loss" in line), None)
        self._file = self._stack.enter_context(path.open("a", encoding="utf-8", buffering=1))
        self._curves = self._stack.enter_context(SummaryWriter(str(path.parent), purge_step=step + 1))

    def add(self, line: Line) -> None:
        self._file.write(json.dumps(line) + "\n")
        for key, value in line.items():
            if key != "step":
                self._curves.add_scalar(key, value, line["step"])
        self._mirror.push_if_due()

    def add_texts(self, step: int, texts: list[str]) -> None:
        for number, text in enumerate(texts, 1):
            self._curves.add_text(f"dev_story_{number}", text, step)

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self._curves.flush()
        self._mirror.push()

    def close(self) -> None:
        self._stack.close()


def write_log(path: Place, lines: list[Line]) -> None:
    with storage.replacing_file(path) as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def read_up_to(path: Place, step: int) -> list[Line]:
    lines = []
    for text in storage.read_bytes(path).split(b"\n") if step and storage.exists(path) else ():
        with suppress(ValueError):  # a kill can cut the last line short, and a lost machine can garble it
            lines.append(json.loads(text))
    lines = [line for line in lines if line["step"] <= step]
    if sum("loss" in line for line in lines) < step:
        log.warning("%s has lost lines. A dev score among them no longer counts for the best model.", path)
    return lines
