"""`ceg plan`: whether a config fits a machine, and what it costs there."""

import argparse

from ceg_jax.cli.data_flags import whole_number
from ceg_jax.cli.model_flags import start_jax
from ceg_jax.errors import UserError
from ceg_jax.hardware import gpu_compiler
from ceg_jax.hardware.gpus import GPUS
from ceg_jax.storage import locate
from ceg_jax.storage.run_folder import PREPARING, TRAINING

PLANNED_STAGES = (*PREPARING, *TRAINING)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help="a config file, or a shipped one: joint, gpu_80gb, ...")
    parser.add_argument(
        "--device", type=gpu_name, choices=GPUS, help="a GPU that need not be here (the devices present)"
    )
    parser.add_argument("--devices", type=whole_number, metavar="N", help="how many (1 of --device, or all present)")
    parser.add_argument(
        "--stages", default=",".join(PLANNED_STAGES), metavar="NAMES", help="which to plan (%(default)s)"
    )
    parser.add_argument("--output", type=locate, metavar="DIR", help="write plan.json and each stage's main program")
    parser.epilog = "--config.KEY=VALUE changes a setting. Nothing is trained, and no weights are read."
    parser.set_defaults(overrides=[])


def gpu_name(text: str) -> str:
    return text.lower().replace("_", "-")


def run(args: argparse.Namespace) -> None:
    wanted = [name.strip() for name in args.stages.split(",")]
    if unknown := [name for name in wanted if name not in PLANNED_STAGES]:
        raise UserError(f"There is no stage {unknown[0]!r}. The stages are {', '.join(PLANNED_STAGES)}.")
    if args.devices == 0:
        raise UserError("--devices must be at least 1.")
    if args.device:
        gpu_compiler.enable()
    else:
        start_jax(args)

    from ceg_jax.hardware.machine import Machine
    from ceg_jax.hardware.plan import plan_stages
    from ceg_jax.hardware.plan_report import describe, write_plan
    from ceg_jax.pipeline.config import load_settings, parse_overrides

    settings = load_settings(args.config, parse_overrides(args.overrides))
    if args.output:
        args.output.mkdir(parents=True, exist_ok=True)  # a bad path should not wait for the compiler
    if args.device:
        machine = Machine.described(args.device, args.devices or 1)
    else:
        machine = Machine.present(settings.model.compute, args.devices)
    stages = list(plan_stages(settings, machine, [name for name in PLANNED_STAGES if name in wanted]))
    print(describe(stages, machine))
    if args.output:
        write_plan(args.output, stages, machine)
