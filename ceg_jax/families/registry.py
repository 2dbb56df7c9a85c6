"""Finding a family by its name: a folder here, or `module:name`."""

import dataclasses
import importlib
import sys
from pathlib import Path

from ceg_jax.errors import UserError
from ceg_jax.families.base import Family
from ceg_jax.settings import ModelSettings

SHIPPED_FAMILIES = sorted(path.parent.name for path in Path(__file__).parent.glob("*/family.py"))


def family_named(name: str) -> type[Family]:
    name = name.strip()
    if name in SHIPPED_FAMILIES:
        return importlib.import_module(f"{__package__}.{name}.family").FAMILY
    home, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in (*home.split("."), attribute)) or home.endswith(".py"):
        raise UserError(
            f"There is no family {name!r}. Choose from {', '.join(SHIPPED_FAMILIES)}, or name your own as "
            "module:name, such as mine:Mine for a class Mine in mine.py."
        )
    if (here := str(Path.cwd())) not in sys.path:  # `python train.py` looks there, and `ceg` would not
        sys.path.append(here)
    try:
        family = getattr(importlib.import_module(home), attribute)
    except (AttributeError, ImportError, SyntaxError) as error:
        raise UserError(
            f"The family {name} could not be imported: {error}. Its file must be in this folder or on PYTHONPATH."
        ) from error
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise UserError(f"{name} is not a subclass of ceg_jax.SimpleFamily.")
    if missing := sorted(family.__abstractmethods__):
        raise UserError(f"The family {name} lacks these methods: {', '.join(missing)}.")
    if not dataclasses.is_dataclass(family.Options):
        raise UserError(f"The Options of {name} must be a dataclass.")
    for option in dataclasses.fields(family.Options):
        if option.name in ModelSettings.__dataclass_fields__:
            raise UserError(f"The Options of {name} cannot have {option.name}: every family has model.{option.name}.")
    return family


def name_of(family: type[Family]) -> str:
    shipped = {f"{__package__}.{name}.family": name for name in SHIPPED_FAMILIES}
    return shipped.get(family.__module__, f"{family.__module__}:{family.__name__}")
