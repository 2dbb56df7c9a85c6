"""Prompt files: the turns of a chat, with slots such as <story>."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ceg_jax import storage
from ceg_jax.data.lines import read_lines
from ceg_jax.errors import UserError

Chat = list[dict[str, str]]

SHIPPED = Path(__file__).with_name("prompts")
SLOTS = {"ending": ("story",), "event": ("story", "question"), "rating": ("story", "ending")}  # by task
_SLOT = re.compile("<(story|question|ending)>", re.IGNORECASE)
_ROLE = re.compile(r"^[ \t]*\[(system|user|assistant)\]:?", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class Prompt:
    turns: tuple[tuple[str, str], ...]  # each has a role and a text; the last is the user's, and has the slots

    @classmethod
    def read(cls, task: str, name: str | None = None) -> "Prompt":
        """Reads the user's file, or else the task's own. Text before any [role] is the user's turn."""
        path = storage.locate(name) if name else SHIPPED / f"{task}.txt"
        parts = ["user", *_ROLE.split("\n".join(line.rstrip() for line in read_lines(path)))]
        pairs = zip(parts[::2], parts[1::2], strict=True)
        turns = tuple((role.lower(), text.strip()) for role, text in pairs if text.strip())
        slots = [{slot.lower() for slot in _SLOT.findall(text)} for _, text in turns]
        if not turns or turns[-1][0] != "user" or slots[-1] != set(SLOTS[task]) or any(slots[:-1]):
            wanted = " and ".join(f"<{slot}>" for slot in SLOTS[task])
            raise UserError(
                f"{path}: this prompt must end with a [user] turn that holds {wanted}, and have no other slot. "
                f"{SHIPPED / task}.txt is an example."
            )
        return cls(turns)

    def chat(self, values: Mapping[str, str], shots: Sequence[tuple[Mapping[str, str], str]] = ()) -> Chat:
        """Each shot repeats the last turn with its own values, and is followed by its answer."""

        def asking(own: Mapping[str, str]) -> tuple[str, str]:
            return "user", _SLOT.sub(lambda slot: own[slot[1].lower()], self.turns[-1][1])

        examples = [turn for own, answer in shots for turn in (asking(own), ("assistant", answer))]
        return [{"role": role, "content": text} for role, text in (*self.turns[:-1], *examples, asking(values))]
