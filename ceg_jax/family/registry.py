"""Finding a family by its name: one of ours, or `module:name`."""

import dataclasses
import importlib
import pkgutil
import sys
from pathlib import Path

from ceg_jax.errors import UserError
from ceg_jax.family.base import Family
from ceg_jax.settings import ModelSettings

# They are imported by name, as a user's own is, since a saved model may be of any of them.
SHIPPED_FAMILIES = {
    "ceg": "ceg_jax.ceg.family:CegFamily",
    "gpt2": "ceg_jax.baselines.gpt2.family:Gpt2Family",
    "grf": "ceg_jax.baselines.grf.family:GrfFamily",
    "iega": "ceg_jax.baselines.iega.family:IegaFamily",
    "seq2seq": "ceg_jax.baselines.seq2seq.family:Seq2SeqFamily",
    "tcvae": "ceg_jax.baselines.tcvae.family:TcvaeFamily",
}


def family_named(name: str) -> type[Family]:
    name = name.strip()
    if name in SHIPPED_FAMILIES:
        return pkgutil.resolve_name(SHIPPED_FAMILIES[name])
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
    full = f"{family.__module__}:{family.__name__}"
    return next((name for name, home in SHIPPED_FAMILIES.items() if home == full), full)
