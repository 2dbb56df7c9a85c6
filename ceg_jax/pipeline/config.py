"""Finding and reading config files, and applying --config.KEY=VALUE to them."""

import dataclasses
import inspect
import runpy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict, FieldReference
from ml_collections.config_dict import placeholder

from ceg_jax.ceg.family import CegFamily
from ceg_jax.errors import UserError, public
from ceg_jax.family.registry import family_named
from ceg_jax.settings import ModelSettings, Settings, option_keys

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


class _FamilyDefault(FieldReference):
    """The default of one of a family's own keys. If a config changes its family, only assigned values carry over."""

    def __init__(self, default: Any) -> None:
        super().__init__(default, field_type=object)
        self.is_assigned = False

    def set(self, value: Any, type_safe: bool = True) -> None:
        super().set(value, type_safe)
        self.is_assigned = True

    def __deepcopy__(self, memo: dict[int, Any]) -> "_FamilyDefault":
        copied = _FamilyDefault(self.get())
        copied.is_assigned = self.is_assigned
        return copied


@public
def default_config(family: str = "ceg") -> ConfigDict:
    """Returns the default of every key that a run of this family has."""
    config, options = ConfigDict(), family_named(family).Options
    for key, value in settings_of({"model.family": family}).flat().items():
        group, _, name = key.rpartition(".")
        if group and group not in config:
            config[group] = ConfigDict()
        if key in option_keys(options):
            value = _FamilyDefault(value)
        (config[group] if group else config)[name] = placeholder(float) if value is None else value
    return config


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


@public
def variants_of(name: str) -> list[str]:
    """Lists the names that may follow this config's after a colon."""
    return list(_run(split_name(str(name))[0]).get("VARIANTS", ()))


def split_name(name: str) -> tuple[Path, str]:
    """Returns the config's file, and its variant."""
    file, _, variant = (name, "", "") if Path(name).is_file() else name.partition(":")
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.py"))}
    if Path(file).is_file():
        return Path(file), variant
    if file in shipped:
        return shipped[file], variant
    raise UserError(f"{file}: no such config file. The shipped configs are {', '.join(shipped)}.")


def load_settings(name: str, overrides: Mapping[str, Any]) -> Settings:
    return settings_of(_assigned(load_config(name)) | dict(overrides))


def settings_of(values: Mapping[str, Any]) -> Settings:
    """Sets aside the keys that only CEG or only a graph's reader has, so that one command line serves any family."""
    family = family_named(str(values.get("model.family", ModelSettings.family)))
    foreign = [key for key in values if (CegFamily.owns(key) or key == "data.graph") and not family.owns(key)]
    usual = Settings.of({}, CegFamily.Options).flat()
    settings = Settings.of({k: v for k, v in values.items() if k not in foreign or k not in usual}, family.Options)
    return dataclasses.replace(settings, unread=tuple(key for key in foreign if str(values[key]) != str(usual[key])))


def implied_settings(family: str) -> dict[str, Any]:
    """Returns what a run's record means where it lacks a key, which a later release must have added."""
    return settings_of({"model.family": family}).flat() | {"model.family": ModelSettings.family}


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


def _assigned(config: ConfigDict, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, field in config.items(preserve_field_references=True):
        if isinstance(config[key], ConfigDict):
            flat |= _assigned(config[key], f"{prefix}{key}.")
        elif not isinstance(field, _FamilyDefault) or field.is_assigned:
            flat[f"{prefix}{key}"] = config[key]
    return flat
