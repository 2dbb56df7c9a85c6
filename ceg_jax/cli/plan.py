"""`ceg plan`: whether a config fits a machine, what it costs there, and how that changes with its size."""

import argparse
import os

from ceg_jax.cli.data_flags import names, whole_number
from ceg_jax.cli.model_flags import start_jax
from ceg_jax.errors import UserError
from ceg_jax.hardware import gpu_compiler
from ceg_jax.hardware.accelerators import GPUS, TPUS
from ceg_jax.storage import locate
from ceg_jax.storage.run_folder import PREPARING, TRAINING

PLANNED_STAGES = (*PREPARING, *TRAINING)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help="a config file, or a shipped one: joint, gpu_80gb, tpu, ...")
    parser.add_argument(
        "--device", type=device_name, choices=[*GPUS, *TPUS], help="it need not be here (those present)"
    )
    parser.add_argument("--devices", type=sizes, metavar="1,8,32", help="how many (1 of --device, or all present)")
    parser.add_argument("--batch_sizes", type=sizes, metavar="64,256", help="of the joint stage (the config's)")
    parser.add_argument(
        "--stages", default=",".join(PLANNED_STAGES), metavar="NAMES", help="which to plan (%(default)s)"
    )
    parser.add_argument(
        "--output", type=locate, metavar="DIR", help="for plan.json, each stage's main program, and the figure"
    )
    parser.epilog = (
        "--config.KEY=VALUE changes a setting. Nothing is trained, and no weights are read. Given several sizes, it "
        "compares the joint stage at each, and plans the other stages at the one that it recommends."
    )
    parser.set_defaults(overrides=[])


def device_name(text: str) -> str:
    return text.lower().replace("_", "-")


def sizes(text: str) -> list[int]:
    if 0 in (found := sorted(set(map(whole_number, names(text))))):
        raise argparse.ArgumentTypeError("each must be at least 1")
    return found


def run(args: argparse.Namespace) -> None:
    wanted = [name.strip() for name in args.stages.split(",")]
    if unknown := [name for name in wanted if name not in PLANNED_STAGES]:
        raise UserError(f"There is no stage {unknown[0]!r}. The stages are {', '.join(PLANNED_STAGES)}.")
    if args.device in GPUS:
        gpu_compiler.enable()
    elif args.device:
        os.environ["JAX_PLATFORMS"] = "cpu"  # a TPU that is present is left alone
    else:
        start_jax(args)

    from ceg_jax.hardware import scaling
    from ceg_jax.hardware.machine import Machine
    from ceg_jax.hardware.plan import Memo, plan_stages
    from ceg_jax.hardware.plan_report import describe, write_plan
    from ceg_jax.pipeline.config import load_settings, parse_overrides
    from ceg_jax.pipeline.experiment import open_run
    from ceg_jax.progress import never_silent

    settings = load_settings(args.config, parse_overrides(args.overrides))
    if args.output:
        args.output.mkdir(parents=True, exist_ok=True)  # a bad path should not wait for the compiler
    machines = [
        Machine.described(args.device, count or 1) if args.device else Machine.present(settings.model.compute, count)
        for count in args.devices or [None]
    ]
    for machine in machines:
        machine.mesh(settings.mesh.fsdp)  # nor should a mesh that cannot be made
    batch_sizes, memo = args.batch_sizes or [settings.joint.batch_size], Memo()
    with never_silent():
        run = open_run(settings, estimate=True)
        machine, batch_size = machines[0], batch_sizes[0]
        if len(machines) * len(batch_sizes) > 1:
            points = scaling.plan_points(run, machines, batch_sizes, args.output, memo)
            print(scaling.describe_points(points), end="\n\n", flush=True)
            if args.output:
                from ceg_jax.hardware.scaling_figure import draw_scaling

                draw_scaling([args.output / scaling.TABLE], args.output / scaling.FIGURE)
            chosen = scaling.recommended(points) or min(points, key=lambda point: point.peak_gb)
            machine, batch_size = next(m for m in machines if m.count == chosen.devices), chosen.batch_size
        ordered = [name for name in PLANNED_STAGES if name in wanted]
        stages = list(plan_stages(scaling.resized(run, batch_size), machine, ordered, memo))
    print(describe(stages, machine))
    if args.output:
        write_plan(args.output, stages, machine)
