"""Messages between the hosts of a run. With one host, nothing is sent."""

import contextvars
import dataclasses
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from pydantic import TypeAdapter

from ceg_jax.errors import UserError

_alone = contextvars.ContextVar("alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """Within it, each host acts as the only one: it is the lead, and it sends nothing."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def count() -> int:
    return 1 if _alone.get() else jax.process_count()


def is_lead() -> bool:
    """The lead is the one host that writes logs and files."""
    return count() == 1 or jax.process_index() == 0


def on_lead(work: Callable[[], Any]) -> Any:
    """Runs `work` on the lead host alone. Every host waits, and gets its result (as JSON) or its refusal."""
    return on_each(lambda: work() if is_lead() else None)[0]


def on_each(work: Callable[[], Any]) -> list[Any]:
    """Runs `work` on every host. Every host waits, and gets all the results (as JSON) or the first refusal."""
    if count() == 1:
        return [work()]
    try:
        mine = {"result": work()}
    except (UserError, OSError) as error:
        mine = {"error": str(error)}
    outcomes = gather(mine)
    for outcome in outcomes:
        if "error" in outcome:
            raise UserError(outcome["error"])
    return [outcome["result"] for outcome in outcomes]


def gather(value: Any, kind: Any = Any) -> list[Any]:
    """Returns every host's value, in order of host. A value travels as JSON, and is built again as `kind`."""
    if count() == 1:
        return [value]
    mine = json.dumps(value, default=dataclasses.asdict).encode()
    sizes = multihost_utils.process_allgather(np.int32(len(mine)))
    room = 2 ** math.ceil(math.log2(max(sizes.max(), 1)))  # few sizes, so few compilations
    padded = multihost_utils.process_allgather(np.frombuffer(mine.ljust(room), np.uint8))
    return [TypeAdapter(kind).validate_python(json.loads(row.tobytes())) for row in padded]
