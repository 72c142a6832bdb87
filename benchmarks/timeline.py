"""Draws what the GPU does in an offloaded forward pass, with and without overlap.

python benchmarks/timeline.py docs/timeline.png [weights.safetensors]
"""

import sys

import torch
from matplotlib.figure import Figure
from torch.profiler import ProfilerActivity, profile

import streamcopy as sc
from transformer import inputs, load_weights, transformer

COLOURS = {"layers": "#2a7ab0", "decoding": "#444444", "link": "#e08a1e"}


def spans_of_a_pass(model, x):
    """For each row, the start and length of its work in milliseconds."""
    for _ in range(2):
        model(x)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        model(x)
        torch.cuda.synchronize()
    events = [each for each in recorded.events() if each.device_type.name == "CUDA"]
    first, rows = min(each.time_range.start for each in events), {name: [] for name in COLOURS}
    for each in events:
        row = (
            "link"
            if "HtoD" in each.name
            else "decoding"
            if "decode_blocks" in each.name
            else "layers"
        )
        start, end = each.time_range.start, each.time_range.end
        rows[row].append(((start - first) / 1000, (end - start) / 1000))
    return rows


def draw(passes, path):
    figure = Figure(figsize=(8, 1.5 * len(passes)), layout="constrained")
    for axes, (title, rows) in zip(
        figure.subplots(len(passes), sharex=True), passes.items(), strict=True
    ):
        for place, (name, spans) in enumerate(rows.items()):
            axes.broken_barh(spans, (place - 0.4, 0.8), color=COLOURS[name])
        axes.set_yticks(range(len(rows)), rows)
        axes.set_title(title, loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Milliseconds, on an {torch.cuda.get_device_name()}")
    figure.savefig(path, dpi=110)


@torch.no_grad()
def main(path, weights=None):
    fill, x, passes = load_weights(weights), inputs(12, 1024), {}
    for title, options in {
        "Without overlap: ahead=0, compress=False": {"ahead": 0, "compress": False},
        "The defaults": {},
    }.items():
        with sc.torch.offload(model := transformer(8, fill), **options):
            passes[title] = spans_of_a_pass(model, x)
    draw(passes, path)


if __name__ == "__main__":
    main(*sys.argv[1:])
