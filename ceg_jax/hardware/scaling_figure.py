"""The scaling figure: time, efficiency and memory against devices, from plans and from measurements alike."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

from matplotlib.figure import Figure

from ceg_jax import storage
from ceg_jax.data.tables import read_table, whole_number
from ceg_jax.errors import UserError
from ceg_jax.storage import Place

SETTINGS = ("device", "size", "dtype", "remat", "micro_batch_size", "fsdp", "hosts", "devices", "batch_size")

Curves = dict[str, dict[int, float]]  # by label, then by the number of devices


def curves_of(tables: Iterable[Place], column: str) -> Curves:
    """Returns a column at each fixed batch, and at each fixed batch a device. Repeats give their median."""
    fixed, shared = (defaultdict[str, dict[int, list[float]]](lambda: defaultdict(list)) for _ in range(2))
    rows = [row for table in tables for row in read_table(table, (*SETTINGS, column)) if row[column]]
    planned = list(dict.fromkeys(row["estimate_of"] for row in rows if "estimate_of" in row))
    kinds = {run: f" (estimate {n})" if len(planned) > 1 else " (estimate)" for n, run in enumerate(planned, 1)}
    for row in rows:
        try:
            value = float(row[column].replace(",", "."))  # it is written with no thousands separator
        except ValueError:
            raise UserError(f"{row.origin}: {column} is not a number.") from None
        devices, batch_size = whole_number(row, "devices"), whole_number(row, "batch_size")
        model = f"{row['device']}, {row['size']}, {row['dtype']}, fsdp {row['fsdp']}"
        model += ", remat" * (row["remat"].lower() == "true")
        model += f", micro {row['micro_batch_size']}" * bool(whole_number(row, "micro_batch_size"))
        kind = kinds[row["estimate_of"]] if "estimate_of" in row else ""
        fixed[f"{model}, {batch_size} a step{kind}"][devices].append(value)
        shared[f"{model}, {batch_size / devices:g} a device{kind}"][devices].append(value)
    several = {label: points for label, points in (fixed | shared).items() if len(points) > 1}
    return {label: {n: statistics.median(own[n]) for n in sorted(own)} for label, own in (several or fixed).items()}


def efficiency(speeds: dict[int, float]) -> dict[int, float]:
    """Returns each speed a device, over that with the fewest devices."""
    fewest = min(speeds)
    return {n: (speed / n) / (speeds[fewest] / fewest) for n, speed in speeds.items()}


def draw_scaling(tables: Sequence[Place], output: Place) -> None:
    speeds, memory = curves_of(tables, "stories_per_second"), curves_of(tables, "peak_gb")
    if not speeds:
        raise UserError("There is no successful measurement to draw.")
    figure = Figure(figsize=(12, 4 + 0.1 * len(speeds)), layout="constrained")
    time, share, bytes_ = panels = figure.subplots(1, 3)
    counts = sorted({count for points in speeds.values() for count in points})
    for number, (label, own) in enumerate(speeds.items()):
        style = {"color": f"C{number}", "marker": "o", "linestyle": "--" if "(estimate" in label else "-"}
        time.plot(list(own), [1000 / speed for speed in own.values()], label=label.replace("$", r"\$"), **style)
        share.plot(list(own), list(efficiency(own).values()), **style)
        bytes_.plot(list(memory.get(label, {})), list(memory.get(label, {}).values()), **style)
    best = max(speed / count for own in speeds.values() for count, speed in own.items())
    time.plot(counts, [1000 / (best * count) for count in counts], ":", color="grey", label="ideal")
    share.axhline(1, linestyle=":", color="grey")
    titles = "Seconds for 1,000 stories", "Efficiency, against the fewest devices", "Memory of a device, GB"
    for axes, title in zip(panels, titles, strict=True):
        axes.set_xscale("log", base=2)
        axes.set(title=title, xlabel="devices", xticks=counts, xticklabels=counts)
    time.set_yscale("log")
    share.set_ylim(bottom=0)
    bytes_.set_ylim(bottom=0)
    figure.legend(loc="outside lower center", ncols=2, fontsize="small", frameon=False)
    with storage.replacing(output) as draft:
        figure.savefig(draft)
