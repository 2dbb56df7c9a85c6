"""JSON Lines files, read as records whose fields are checked as they are taken."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from ceg_jax.data.lines import filled_lines
from ceg_jax.errors import UserError
from ceg_jax.storage import Place, parse_json


@dataclass(frozen=True, slots=True)
class Record:
    fields: dict[str, Any]
    origin: str

    def __contains__(self, key: str) -> bool:
        return self.fields.get(key) is not None

    def text(self, key: str) -> str:
        value = self._value(key)
        if not isinstance(value, str):
            raise self._wrong(key, "text in double quotes")
        self._check_characters(key, value)
        return value

    def texts(self, key: str) -> tuple[str, ...]:
        if None in (texts := self.texts_or_nulls(key)):
            raise self._wrong(key, "a list of texts")
        return cast(tuple[str, ...], texts)

    def texts_or_nulls(self, key: str) -> tuple[str | None, ...]:
        value = self._value(key)
        if not isinstance(value, list) or not set(map(type, value)) <= {str, type(None)}:
            raise self._wrong(key, "a list of texts")
        self._check_characters(key, "".join(filter(None, value)))
        return tuple(value)

    def number(self, key: str) -> float:
        if not _is_number(value := self._value(key)):
            raise self._wrong(key, "a number")
        return float(value)

    def numbers(self, key: str) -> tuple[float, ...]:
        if not isinstance(value := self._value(key), list) or not all(map(_is_number, value)):
            raise self._wrong(key, "a list of numbers")
        return tuple(value)

    def named_numbers(self, key: str) -> dict[str, float]:
        """Returns the entries that are numbers, true or false. Whoever needs one of the others can say so."""
        entries = value.items() if isinstance(value := self.fields.get(key), dict) else ()
        return {name: float(number) for name, number in entries if _is_number(number) or type(number) is bool}

    def integer(self, key: str) -> int:
        value = self._value(key)
        if type(value) not in (int, float) or value % 1 != 0:  # pandas writes 2 as 2.0
            raise self._wrong(key, "a whole number")
        return int(value)

    def _value(self, key: str) -> Any:
        if key not in self.fields:
            present = ", ".join(repr(name[:40]) for name in list(self.fields)[:10]) or "none"
            raise UserError(f'{self.origin}: the key "{key}" is missing. The keys are: {present}.')
        return self.fields[key]

    def _wrong(self, key: str, wanted: str) -> UserError:
        return UserError(f'{self.origin}: "{key}" must be {wanted}, not {json.dumps(self.fields[key])[:80]}.')

    def _check_characters(self, key: str, text: str) -> None:
        # JSON can spell half of a surrogate pair, which the tokenizer would crash on much later.
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f'{self.origin}: "{key}" holds half of a character, such as a cut emoji.') from error


def read_records(path: Place) -> Iterator[Record]:
    for line, origin in filled_lines(path):
        try:
            fields = parse_json(line, object_pairs_hook=_without_repeats)
        except ValueError as error:
            cause = f"{error.msg}, at character {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise UserError(f"{origin}: not valid JSON ({cause}). Each line must be one whole {{...}}.") from error
        if not isinstance(fields, dict):
            raise UserError(f"{origin}: each line must be one JSON object, {{...}}, not {line[:40]!r}.")
        yield Record(fields, origin)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a key appears twice")
    return fields
