"""Finding and reading config files, and applying --config.KEY=VALUE to them."""

import dataclasses
import inspect
import runpy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ceg_jax.errors import UserError, public
from ceg_jax.families.registry import family_named
from ceg_jax.settings import CegDefault, Settings, option_keys

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


@public
def load_config(name: str) -> ConfigDict:
    """Reads a config file, or a shipped config by name. What follows a colon is passed to its get_config."""
    if not isinstance(name, str | Path):
        raise UserError(f"A config is named by a text or a path, not {type(name).__name__}.")
    path, variant = split_name(str(name))
    contents = _run(path)
    get_config = contents.get("get_config")
    if not callable(get_config):
        raise UserError(f"{path} is not a config: it has no get_config().")
    if variant and not inspect.signature(get_config).parameters:
        raise UserError(f"{path} has no variants, so it has none called {variant}.")
    if variant and variant not in contents.get("VARIANTS", [variant]):
        raise UserError(f"{path} has no variant {variant}. It has: {', '.join(contents['VARIANTS'])}.")
    try:
        config = get_config(variant) if variant else get_config()
    except (AttributeError, KeyError, NameError, TypeError, ValueError) as error:
        raise UserError(f"{path}: {error}") from error
    if not isinstance(config, ConfigDict | Mapping):
        raise UserError(f"{path}: get_config() must return the config.")
    return ConfigDict(config)


def variants_of(name: str) -> list[str]:
    return list(_run(split_name(name)[0]).get("VARIANTS", ()))


def split_name(name: str) -> tuple[Path, str]:
    """The config's file, and its variant."""
    file, _, variant = (name, "", "") if Path(name).is_file() else name.partition(":")
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.py"))}
    if Path(file).is_file():
        return Path(file), variant
    if file in shipped:
        return shipped[file], variant
    raise UserError(f"{file}: no such config file. The shipped configs are {', '.join(shipped)}.")


def load_settings(name: str, overrides: Mapping[str, Any]) -> Settings:
    """A config may leave keys out: they keep the paper's values, or the family's own."""
    papers = _flat(load_config(str(SHIPPED / "joint.py")))
    changes = _flat(load_config(name), only_assigned=True) | dict(overrides)
    usual, family = (family_named(str(values["model.family"])) for values in (papers, papers | changes))
    # Every config starts from the paper's, so it holds keys that only CEG reads, and one that CEG does not.
    optional = [key for key in changes if key in papers and (usual.owns(key) or key == "data.graph")]
    unread = tuple(key for key in optional if not family.owns(key))
    shared = {key: value for key, value in papers.items() if family is usual or key not in option_keys(usual.Options)}
    settings = Settings.of(shared | {key: changes[key] for key in changes if key not in unread}, family.Options)
    return dataclasses.replace(settings, unread=tuple(key for key in unread if str(changes[key]) != str(papers[key])))


def implied_settings(family: str) -> dict[str, Any]:
    """What a run's record means where it lacks a key, which a later release must have added."""
    usual = {"model.family": load_config("joint").model.family}
    return load_settings("joint", {"model.family": family}).flat() | usual


def parse_overrides(arguments: Sequence[str]) -> dict[str, str]:
    """Takes `--config.KEY=VALUE` and `--config.KEY VALUE`; a bare `--config.KEY` is true."""
    overrides, waiting = {}, None
    for argument in arguments:
        if argument.startswith("--config."):
            key, has_value, value = argument.removeprefix("--config.").partition("=")
            overrides[key], waiting = (value, None) if has_value else ("true", key)
        elif waiting and not argument.startswith("--"):
            overrides[waiting], waiting = argument, None
        else:
            raise UserError(f"Unknown argument {argument}. Settings are changed with --config.KEY=VALUE.")
    return overrides


def _run(path: Path) -> dict[str, Any]:
    try:
        return runpy.run_path(str(path))
    except (ImportError, NameError, SyntaxError) as error:
        raise UserError(f"{path} is not a working Python config: {error}") from error


def _flat(config: ConfigDict, prefix: str = "", *, only_assigned: bool = False) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, field in config.items(preserve_field_references=True):
        if isinstance(config[key], ConfigDict):
            flat |= _flat(config[key], f"{prefix}{key}.", only_assigned=only_assigned)
        elif not (only_assigned and isinstance(field, CegDefault) and not field.is_assigned):
            flat[f"{prefix}{key}"] = config[key]
    return flat
