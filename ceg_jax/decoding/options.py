"""The decoding settings: the config's `decode.*` keys and the commands' decoding flags."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ceg_jax.errors import UserError

GIVEN_CHOICES = ("given", "shuffled")  # under which the data's events are read
EVENT_CHOICES = ("generated", *GIVEN_CHOICES, "none")
_NEEDS = {"length_penalty": "beams", "top_p": "samples", "temperature": "samples"}


def _option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class DecodeOptions:
    """The defaults are the paper's: greedy, for events and for endings."""

    beams: int = _option(1, "beams for the ending")
    event_beams: int = _option(1, "beams for each event")
    length_penalty: float = _option(1.0, "an ending's score is its log-probability over length to this power")
    no_repeat_ngram: int = _option(0, "an ending repeats no n-gram of this size; 0 is off")
    max_new_tokens: int = _option(50, "the most tokens in an event or an ending")
    samples: int = _option(0, "sample this many endings and keep the one of minimum Bayes risk; 0 searches")
    top_p: float = _option(0.9, "sample from the likeliest tokens that hold this much probability")
    temperature: float = _option(1.0, "divides the logits when sampling")
    seed: int = _option(0, "for sampling, and for shuffled events")
    batch_size: int = _option(0, "stories decoded at once on each host; 0 is 64 a device, or fewer on a CPU")
    release_positions: bool = _option(False, "reproduce the release's position fault in events")

    def __post_init__(self) -> None:
        for name, lowest, highest in (
            ("beams", 1, 64),
            ("event_beams", 1, 16),
            ("length_penalty", -10, 10),
            ("no_repeat_ngram", 0, 16),
            ("max_new_tokens", 1, 1024),
            ("samples", 0, 256),
            ("top_p", 0.001, 1),
            ("temperature", 0.001, 100),
            ("seed", 0, 2**31 - 1),
            ("batch_size", 0, 65536),
        ):
            if not lowest <= getattr(self, name) <= highest:
                raise UserError(
                    f"The decoding setting {name} is {getattr(self, name)}; it runs from {lowest} to {highest}."
                )
        if self.samples and self.beams > 1:
            raise UserError("Endings are either sampled or searched for: set samples or beams, not both.")

    def changed(self, values: Mapping[str, Any]) -> "DecodeOptions":
        """Asking for beams ends sampling, and asking for samples ends the search."""
        displaced: dict[str, Any] = {"samples": 0} if "beams" in values else {}
        displaced |= {"beams": 1} if values.get("samples") else {}
        return replace(self, **(displaced | dict(values)))

    def reads(self, name: str) -> bool:
        """Whether this way of decoding uses that setting."""
        return {"beams": self.beams > 1, "samples": self.samples > 0, None: True}[_NEEDS.get(name)]

    def refuse_idle_changes(self, *changed: "DecodeOptions") -> None:
        """Refuses a change in the first that none of them reads, since equal scores would pass for a null result."""
        for name, needed in _NEEDS.items():
            if getattr(changed[0], name) != getattr(self, name) and not any(other.reads(name) for other in changed):
                raise UserError(f"The decoding setting {name} would change nothing without {needed}. Set {needed} too.")
