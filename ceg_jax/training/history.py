"""metrics.jsonl, and its curves in TensorBoard and Weights & Biases."""

import json
import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from ceg_jax import storage
from ceg_jax.storage import Place
from ceg_jax.storage.mirror import Mirror
from ceg_jax.training.tracking import track

log = logging.getLogger(__name__)

LOG = "metrics.jsonl"

Line = dict[str, Any]


class History:
    """Opens at a step and forgets what an earlier attempt logged after it, so that each step appears once."""

    def __init__(
        self,
        folder: Place,
        step: int,
        dev_lines: Sequence[Line] = (),
        standing: Callable[[list[Line]], list[Line]] = list,
    ) -> None:
        """`dev_lines` were kept elsewhere too, and are put back if the log has lost them.

        `standing` chooses the dev lines that still count. If the step's own does not, its pass is logged anew.
        """
        lines = read_up_to(folder / LOG, step, dev_lines)
        self.earlier_dev_lines = standing([line for line in lines if "loss" not in line])
        if all(line["step"] != step for line in self.earlier_dev_lines):
            lines = [line for line in lines if "loss" in line or line["step"] != step]
        if not has_every_step(lines, step):
            log.warning("%s has lost lines, so its curves have a gap.", folder / LOG)
        self._stage, self._stack = folder.name, ExitStack()
        self._mirror = self._stack.enter_context(Mirror(folder))
        path = self._mirror.local / LOG
        write_log(path, lines)
        self.first_step: Line | None = next((line for line in lines if "loss" in line), None)
        self._file = self._stack.enter_context(path.open("a", encoding="utf-8", buffering=1))
        # SummaryWriter writes in a thread, which dies on a full disk and leaves training waiting for it for ever.
        self._curves = EventsWriter(str(path.parent / "events"))
        self._stack.callback(self._curves.close)
        self._draw(step + 1, session_log=SessionLog(status=SessionLog.START))  # hides earlier attempts from there on

    def add(self, line: Line) -> None:
        self._file.write(json.dumps(line) + "\n")
        for key, value in line.items():
            if key != "step":
                self._draw(line["step"], summary=summary.scalar(key, value))
        self._curves.flush()
        track(self._stage, line)
        self._mirror.push_if_due()

    def add_texts(self, step: int, texts: list[str]) -> None:
        for number, text in enumerate(texts, 1):
            self._draw(step, summary=summary.text(f"dev_story_{number}", text))

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self._curves.flush()
        self._mirror.push()

    def close(self) -> None:
        self._stack.close()

    def _draw(self, step: int, **content: Any) -> None:
        self._curves.write_event(Event(step=step, wall_time=time.time(), **content))


def write_log(path: Place, lines: list[Line]) -> None:
    with storage.replacing_file(path) as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def read_up_to(path: Place, step: int, dev_lines: Sequence[Line] = ()) -> list[Line]:
    """Returns the log's lines in order, with `dev_lines` in their places."""
    lines = []
    for text in storage.read_bytes(path).split(b"\n") if step and storage.exists(path) else ():
        with suppress(ValueError):  # a kill can cut the last line short, and a lost machine can garble it
            if isinstance(line := storage.parse_json(text), dict) and isinstance(line.get("step"), int):
                lines.append(line)
    by_place = {(line["step"], "loss" not in line): line for line in (*lines, *dev_lines) if line["step"] <= step}
    return [by_place[place] for place in sorted(by_place)]


def has_every_step(lines: Sequence[Line], steps: int) -> bool:
    return sum("loss" in line for line in lines) == steps
