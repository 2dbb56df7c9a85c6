"""Short digests, by which a run knows its inputs again."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from ceg_jax.data.records import Story


def fingerprint(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(json.dumps(value).encode())
    return digest.hexdigest()[:16]


def story_fingerprint(story: Story) -> str:
    return fingerprint([story.context, story.ending])
