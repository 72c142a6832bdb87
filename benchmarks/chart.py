"""The README's chart: how many times as fast as the best peer."""

from matplotlib.figure import Figure

from streamcopy import _system
from streamcopy._tools.bench.method import LIMIT, OURS

LABELS = {
    "copy, 4 KiB pinned": "Copy 4 KiB from pinned memory",
    "to_device, 4 KiB pageable": "Upload 4 KiB",
    "one upload of 16 MiB after a CPU operation": "Upload 16 MiB after a CPU operation",
    "to_device, 256 MiB pageable": "Upload 256 MiB",
    "download into 256 MiB pageable": "Download 256 MiB into pageable memory",
    "ResNet-18, 40 steps, depth 2": "ResNet-18 training step, with prefetch",
    "load 2 GB": "Load a 2 GB checkpoint",
    "one block of 64 KiB, page-first, until complete": "Offload one KV block of 32 layers",
}


def draw(results, path):
    speeds = {}
    for name, label in LABELS.items():
        if timings := results.get(name):
            peers = [each.seconds for peer, each in timings.items() if peer not in (OURS, LIMIT)]
            speeds[label] = min(peers, default=0) / timings[OURS].seconds
    figure = Figure(figsize=(8, 1.2 + 0.32 * len(speeds)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7ab0" if each >= 1 else "#999999" for each in speeds.values()]
    axes.bar_label(axes.barh(list(speeds), speeds.values(), color=colours), fmt="%.2fx", padding=3)
    axes.axvline(1, color="0.2", lw=1, zorder=0)
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Speed relative to the best peer, on an {_system.device().name}")
    figure.savefig(path, dpi=110)
