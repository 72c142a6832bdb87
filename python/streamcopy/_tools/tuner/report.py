"""The tuner's result as text."""

import csv
import io
import json

from tabulate import tabulate

from streamcopy._config import settings
from streamcopy._system import format_setting, format_size
from streamcopy._tools.tuner.result import Measurement, Tuning


def _spread(value: float, spread: float, scale: float = 1e3) -> str:
    return f"{value / scale:.2f} ({spread / scale:.2f})"


def _table(result: Tuning) -> str:
    nbytes = min(128 << 10, max(each.nbytes for each in result.measurements))
    cells = {
        (each.direction, each.route, each.loaded): each
        for each in result.measurements
        if each.nbytes == nbytes
    }
    fits = {(fit.direction, fit.route): fit for fit in result.fits if not fit.loaded}
    rows = []
    for (direction, route, loaded), idle in cells.items():
        if loaded:
            continue
        fit, busy = fits[direction, route], cells.get((direction, route, True))
        rows.append(
            (
                direction,
                route,
                f"{fit.latency_ns / 1e3:.2f}",
                f"{fit.gb_per_s:.1f}" if fit.gb_per_s else "-",
                _spread(idle.submit_ns, idle.submit_ns_spread),
                _spread(idle.device_ns, idle.device_ns_spread),
                _spread(idle.end_to_end_ns, idle.end_to_end_ns_spread),
                _spread(busy.kernel_slowdown, busy.kernel_slowdown_spread, 1) if busy else "-",
            )
        )
    headers = ["", "route", "latency", "GB/s", "submit", "device", "end to end", "slowdown"]
    note = (
        f"Times are in us. The last four columns are medians at {format_size(nbytes)}, with their "
        "interquartile ranges."
    )
    return f"{tabulate(rows, headers, disable_numparse=True)}\n{note}"


def summary(result: Tuning) -> str:
    units = {name: each.unit for name, each in settings.settings().items()}
    values = [f"  {name} = {format_setting(v, units[name])}" for name, v in result.settings.items()]
    saved = f"Saved to {result.saved_to}" if result.saved_to else "Add --save to use them."
    lines = ["Settings (the others keep their defaults):", *values, saved]
    return "\n\n".join([result.heading, _table(result), "\n".join(lines), result.threshold.verdict])


def to_json(result: Tuning) -> str:
    document = {
        **result.machine._asdict(),
        "settings": result.settings,
        "threshold": result.threshold._asdict(),
        "fits": [each._asdict() for each in result.fits],
        "measurements": [each._asdict() for each in result.measurements],
    }
    return json.dumps(document, indent=2) + "\n"


def to_csv(result: Tuning) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(("gpu", *Measurement._fields))
    writer.writerows((result.machine.gpu, *each) for each in result.measurements)
    return text.getvalue()
