"""Building the next batches in a thread while the devices work. A fork could deadlock once JAX has started."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

S = TypeVar("S")
T = TypeVar("T")

AHEAD = 2


def prefetch(build: Callable[[S], T], steps: Iterable[S]) -> Iterator[T]:
    with ThreadPoolExecutor(max_workers=1) as thread:
        futures = (thread.submit(build, step) for step in steps)
        queue = collections.deque(itertools.islice(futures, AHEAD))
        while queue:
            queue.extend(itertools.islice(futures, 1))
            yield queue.popleft().result()
