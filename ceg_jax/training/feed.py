"""Building the next batches in a thread while the devices work. A fork could deadlock once JAX has started."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

AHEAD = 2


def prefetch(build: Callable[[int], T], steps: Iterable[int]) -> Iterator[T]:
    with ThreadPoolExecutor(max_workers=1) as thread:
        futures = (thread.submit(build, step) for step in steps)
        queue = collections.deque(itertools.islice(futures, AHEAD))
        while queue:
            queue.extend(itertools.islice(futures, 1))
            yield queue.popleft().result()
