"""`ceg sweep`: a config's variants or a grid of settings, each with several seeds."""

import argparse
from collections import defaultdict

from ceg_jax.cli.data_flags import names, whole_number
from ceg_jax.cli.launching import launch_all
from ceg_jax.errors import UserError
from ceg_jax.evaluation.tables import FORMATS, render_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", default="ablation", help="without --grid, one that has VARIANTS (%(default)s)")
    parser.add_argument(
        "--variants", type=names, metavar="A,B", help="default: the config's ablations; with --grid, none"
    )
    parser.add_argument(
        "--grid", action="append", default=[], metavar="KEY=A,B", help="values to try for a key; may be repeated"
    )
    parser.add_argument("--seeds", type=_seeds, metavar="1,2,3", help="default: the config's seed")
    parser.add_argument("--workdir", default="runs/sweep", help="the folder of all the runs (%(default)s)")
    parser.add_argument("--dry_run", action="store_true", help="print each run's command, and run none")
    parser.add_argument("--format", choices=FORMATS, default="text", help="default: text")
    parser.epilog = "--config.KEY=VALUE changes a setting of every run. Running the same command again continues."
    parser.set_defaults(overrides=[])


def run(args: argparse.Namespace) -> int:
    from ceg_jax.experiments.grid import parse_grid
    from ceg_jax.experiments.sweep import default_variants, plan_sweep, summarise
    from ceg_jax.pipeline.config import load_settings, parse_overrides, split_name, variants_of
    from ceg_jax.storage.run_folder import RunFolder

    overrides, grid = parse_overrides(args.overrides), parse_grid(args.grid)
    variants = args.variants or ([""] if grid else default_variants(args.config))
    if variants != [""] and (split_name(args.config)[1] or not variants_of(args.config)):
        raise UserError(
            f"{args.config} is not a config with VARIANTS, such as ablation. "
            "--variants chooses among them, and --grid varies any config's keys."
        )
    seeds = args.seeds or [load_settings(args.config, overrides).seed]
    root = RunFolder.at(args.workdir).root
    launches = plan_sweep(args.config, variants, seeds, overrides, root, grid)
    if args.dry_run:
        print("\n".join(launch.command for launch in launches))
        return 0

    if (status := launch_all(launches)) is not None:
        return status
    runs = defaultdict(list)
    for launch in launches:
        if launch.variant:
            runs[launch.variant].append(launch.workdir)
    print(render_table(*summarise(runs), args.format))
    if grid:
        from ceg_jax.experiments.sweep_figure import write_figures

        write_figures(launches, root)
    return 0


def _seeds(text: str) -> list[int]:
    return list(dict.fromkeys(map(whole_number, names(text))))
