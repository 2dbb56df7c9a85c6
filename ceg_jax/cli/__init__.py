"""The `ceg` command. Each subcommand is a module with `add_arguments` and `run`, imported only when called."""

import argparse
import importlib
import io
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from ceg_jax.console import log_to_stderr
from ceg_jax.errors import UserError
from ceg_jax.storage.buckets import reaching
from ceg_jax.version import __version__

COMMANDS = {
    "train": "train and test CEG, with its teacher and labels, or a baseline",
    "evaluate": "score a model, or a file of endings",
    "generate": "write a story's events and its ending",
    "import": "turn a checkpoint of the authors' release into a saved model",
    "export": "write a saved model for PyTorch",
    "parity": "check that this is the model that PyTorch computes",
    "plan": "estimate a run's memory, disk and time, here or on GPUs that are not at hand",
    "check": "check this machine's devices against its CPU, and measure them",
    "sweep": "run ablations over several seeds",
    "reproduce": "train every system of the paper's tables, and write the tables",
    "compare": "put systems in one table, with significance",
    "report": "write an HTML page of scores, curves and stories",
    "score-events": "score a model's events on GLUCOSE's test key",
    "cloze": "measure Story Cloze accuracy",
    "sheet": "make a blind sheet for raters",
    "judge": "have a served language model fill in a sheet",
    "ratings": "read the raters' sheets back",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    log_to_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII locale cannot print ± or a story's curly quote
    try:
        with reaching("a bucket"):
            return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print(f"error: {place}{error.strerror or error}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 2


def _dispatch(argv: list[str]) -> int:
    listing = "\n".join(f"  {name:14}{summary}" for name, summary in COMMANDS.items())
    parser = Parser(
        prog="ceg",
        description="Infer the causal events behind a story and write its ending.",
        epilog=f"commands:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="`ceg COMMAND --help` lists its flags")
    name = parser.parse_args(argv[:1] or ["--help"]).command

    module = importlib.import_module(f"{__name__}.{'import_' if name == 'import' else name.replace('-', '_')}")
    command = Parser(prog=f"ceg {name}", description=COMMANDS[name], allow_abbrev=False)
    module.add_arguments(command)
    arguments = [_with_home(argument) for argument in argv[1:]]
    for before, argument in zip(argv, arguments, strict=False):
        if re.fullmatch(r"--\w+=", argument) or (not argument and re.fullmatch(r"--\w+", before)):
            command.error(f"{argument.rstrip('=') or before} is empty")
    # A command that takes --config.KEY=VALUE says so with a default for `overrides`.
    if command.get_default("overrides") is None:
        return module.run(command.parse_args(arguments)) or 0
    args, overrides = command.parse_known_args(arguments)
    args.overrides = overrides
    return module.run(args) or 0


def _with_home(argument: str) -> str:
    """A shell leaves the ~ of --output=~/x as it is."""
    flag, _, value = argument.partition("=")
    is_path = flag.startswith("--") and flag != "--story" and value.startswith("~")
    return f"{flag}={os.path.expanduser(value)}" if is_path else argument  # noqa: PTH111 (Path's raises on ~nobody)
