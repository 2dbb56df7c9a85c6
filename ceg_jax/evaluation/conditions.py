"""How a system was tested, from the record beside its endings, and what a table must say beside its scores."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, JsonValue, TypeAdapter, ValidationError

from ceg_jax import storage
from ceg_jax.data.endings import GENERATION
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

T = TypeVar("T")

_EVENT_CAVEATS = {
    "given": "read given events, which may hold the ending",
    "shuffled": "read other stories' events",
    "none": "read no events",
}


class Served(BaseModel, extra="allow"):
    """What a served model answered. The record also has its prompt."""

    answers: int
    unusable: dict[str, int]  # by fault


class EvaluationSettings(BaseModel):
    model: str = ""
    sample: bool = False
    events: Literal["generated", "given", "shuffled", "none"] = "generated"
    dtype: str = ""
    precision: str = ""
    decode: dict[str, JsonValue] = {}
    served: Served | None = None
    rated: str = ""  # by whom, and on how many stories


class Conditions(BaseModel):
    """The defaults stand for a file of endings that has no metrics.json."""

    stories: Annotated[int, Field(ge=0)] = 0
    seen_in_training: Annotated[int, Field(ge=0)] | None = None
    settings: EvaluationSettings = EvaluationSettings()


def read_conditions(folder: Place) -> Conditions:
    file = next(filter(storage.exists, (folder / "metrics.json", folder / GENERATION)), None)
    if not file:
        return Conditions()
    return checked(storage.read_json(file), Conditions, f"{file} is not the scores of an evaluation")


def checked(stored: Any, kind: type[T], refusal: str) -> T:
    """Turns the contents of a JSON file into `kind`, or refuses them with the first place that does not fit."""
    try:
        return TypeAdapter(kind).validate_python(stored)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"][:3])) or "the top"
        raise UserError(f"{refusal}: at {place}, {first['msg'][:1].lower()}{first['msg'][1:]}.") from None


def caveats(seeds: Sequence[Conditions], stories: int) -> list[str]:
    """Returns what makes a system's scores other than a fair test, on `stories` of those that it was evaluated on."""
    found = [text for events, text in _EVENT_CAVEATS.items() if any(seed.settings.events == events for seed in seeds)]
    # The count is over the whole evaluation, so for a part of its stories only bounds are known.
    counts = [(seed.seen_in_training or 0, max(seed.stories - stories, 0)) for seed in seeds]
    if most := min(max((seen for seen, _ in counts), default=0), stories):
        fewest = min(max(seen - left_out, 0) for seen, left_out in counts)
        start = "" if fewest >= most else f"{fewest:,} to " if fewest else "up to "
        found.append(f"trained on {start}{most:,} of these stories")
    served = [seed.settings.served for seed in seeds if seed.settings.served]
    if unusable := sum(sum(each.unusable.values()) for each in served):
        found.append(f"{unusable:,} of its {sum(each.answers for each in served):,} answers unusable, scored as empty")
    return found + sorted({seed.settings.rated for seed in seeds if seed.settings.rated})
