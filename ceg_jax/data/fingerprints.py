"""Short digests, by which a run knows its inputs again."""

import hashlib
import json
from collections.abc import Iterable, Set
from typing import Any

from ceg_jax import storage
from ceg_jax.data.records import Story
from ceg_jax.data.splits import story_keys
from ceg_jax.storage import Place


def fingerprint(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(json.dumps(value).encode())
    return digest.hexdigest()[:16]


def story_digests(story: Story) -> frozenset[str]:
    """Two stories share one if their contexts or whole texts have the same letters and digits."""
    return frozenset(fingerprint([key])[:12] for key in story_keys(story))


def count_seen(stories: Iterable[Story], seen: Set[str] | None) -> int | None:
    """Returns how many of the stories are among a model's digests, if it has any."""
    return None if seen is None else sum(not story_digests(story).isdisjoint(seen) for story in stories)


def file_fingerprint(path: Place) -> str:
    with storage.on_disk(path) as local, local.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def story_fingerprint(story: Story) -> str:
    return fingerprint([story.context, story.ending])
