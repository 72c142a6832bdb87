"""The figures that the docs show. `pytest benchmarks --write-docs` measures and writes them.

A table stands between `<!-- name -->` and `<!-- end -->`. Its rows map a workload to its label.
Each comes from one run, which it names. The README repeats some of their rows.
"""

import re
from pathlib import Path

from streamcopy._tools.bench.method import LIMIT, OURS, best_peer

ROOT = Path(__file__).parents[1]

SMALL = "copy, 4 KiB pinned"
UPLOAD = "one upload of 16 MiB after a CPU operation"
TRAINING = "ResNet-18, 40 steps, depth 2"
PREPARED = "prepared, 200 pinned tensors of 4 KiB"
KV_BLOCK = "one block of 64 KiB, page-first, until complete"
ADDING = "bfloat16 1,048,576 x 128, 100,000 Zipf"
OFFLOADING = "a 4 GB forward pass, bound by the link"
MOVING = "model.cuda(), 2 GB"
LLAMA = "a 16 GB Llama generates 4 tokens in {}% of its memory"

JOBS = {
    MOVING: "[`model.cuda()`](docs/pytorch.md#pytorchs-own-copies) of 2 GB, with no change to it",
    UPLOAD: "[Upload](docs/python.md) 16 MiB of ordinary host memory inside a PyTorch program",
    "load 2 GB": "[Load a 2 GB checkpoint](docs/pytorch.md) onto the GPU",
    OFFLOADING: "[Run a 4 GB model](docs/offload.md) whose weights stay on the host",
    LLAMA.format(85) + ", once": "[Generate](docs/offload.md#a-budget) in 85% of a Llama's 16 GB",
    PREPARED: "[Repeat a copy](docs/prepared.md) of 200 small tensors",
    KV_BLOCK: "[Swap out a KV cache block](docs/batches.md) of 32 layers",
    ADDING: "[Add a million rows](docs/adding-rows.md) of a skewed embedding gradient",
}
TABLES = {
    "pytorch": {
        MOVING: "`model.cuda()` of a 2 GB Llama",
        "model.cpu(), 2 GB": "`model.cpu()`",
        "load_state_dict(load_file(path)), 2 GB": "`load_state_dict(load_file(path))`",
        "from_pretrained, 2 GB": '`from_pretrained(path, device_map="cuda")`',
        "load_state_dict of 0.5 GB, from a cold cache": "Load 0.5 GB from a cold page cache",
        "model.cuda(), 1,000 small tensors": "`model.cuda()` of 1,000 tensors of 4 KiB to 2 MiB",
        "model.cpu(), 1,000 small tensors": "`model.cpu()` of those",
        'batch.to("cuda"), 38 MB': '`batch.to("cuda")` of 38 MB',
        "copy_ of 4 KiB pageable, passed on": "A copy of 4 KiB, which stays PyTorch's",
        "a ResNet-50 step under autocast": "A ResNet-50 step, which has no large copy",
    },
    "copies": {
        "to_device, 4 KiB pageable": "Upload 4 KiB",
        "to_device, 1 MiB pageable": "Upload 1 MiB",
        "to_device, 16 MiB pageable": "Upload 16 MiB",
        UPLOAD: "Upload 16 MiB once, after a PyTorch CPU operation",
        "to_device, 256 MiB pageable": "Upload 256 MiB",
        "download into 256 MiB pageable": "Download 256 MiB",
        "128 MiB up, with every core busy": "Upload 128 MiB while every core is busy",
        "3,200 uploads of 4 KiB from 16 threads": "3,200 uploads of 4 KiB from 16 threads",
        "pinned_empty of 2 GiB": "Allocate 2 GiB of pinned memory",
    },
    "pieces": {
        "to_device_tree, 200 x 4 KiB": "`to_device_tree` of 200 tensors of 4 KiB",
        PREPARED: "The same from pinned memory, prepared once",
        "copy_rows, upload, 10000 x 4 KiB": "`copy_rows` up, 10,000 shuffled rows of 4 KiB",
        KV_BLOCK: "Swap out one 64 KiB block of a KV cache's 32 layers",
        "4096 x 4096 x 3 B to planes, from pinned": "Upload a 48 MiB image, from HWC to CHW",
        "float32 1,048,576 x 128, 1,048,576 uniform": "`add_rows`, 1M x 128 `float32`, uniform",
        ADDING: "`add_rows`, 1M x 128 `bfloat16`, Zipf with exponent 1.1",
    },
    "models": {
        "load 2 GB": "Load a 2 GB checkpoint of 320 tensors",
        "load bfloat16 into a 2 GB bfloat16 model": "Load it into a model that exists",
        "load float32 into a 2 GB bfloat16 model": "The same from `float32`, with `cast=True`",
        "a step with async_save of 4 GB": "A training step that starts `async_save` of 4 GB",
    },
    "offloading": {
        "restore 4 GiB of compressed bfloat16": "Restore 4 GiB of weights from a compressed stash",
        OFFLOADING: "A forward pass of 256 tokens, with 4 GB of weights offloaded",
        "a 4 GB forward pass, bound by compute": "The same with 24,576 tokens",
        "ViT-L, batch 8, offloaded": "ViT-L on 8 images, offloaded",
        "T5-large, 8 tokens, offloaded": "T5-large generates 8 tokens, offloaded",
        "Whisper-large, 8 tokens, offloaded": "Whisper-large generates 8 tokens, offloaded",
        "a step of wide layers, with half of the activations offloaded": (
            "A training step of 24 wide layers, with half of the activations offloaded"
        ),
        "sleep and wake of 8 GiB": "`sleep` and `wake` of 8 GiB",
        "sleep and wake of 8 GiB again": "The same again, with `pinned_cache` raised to hold it",
    },
    "budgets": {
        LLAMA.format(85): "A 16 GB Llama generates 4 tokens in 85% of its memory",
        LLAMA.format(85) + ", once": "The same once, beside accelerate's `device_map`",
        LLAMA.format(50): "The same in 50% of its memory",
        LLAMA.format(50) + ", once": "That once, beside accelerate's `device_map`",
        "a LoRA step over a 3B base, 8,192 tokens": "A LoRA step over a 3B base, of 8,192 tokens",
        "a LoRA step over a 3B base, 512 tokens": "The same with 512 tokens",
        "8 of 128 experts, generating 16 tokens": "Generate 16 tokens with 8 of 128 experts",
        "8 of 128 experts, a pass of 8,192 tokens": "A pass of 8,192 tokens through that model",
    },
    "losses": {
        SMALL: "Copy 4 KiB from pinned memory",
        f"{SMALL} into PyTorch, two streams in turn": "The same into tensors, on two streams",
        "rmm.to_device, 4 KiB": "`streamcopy.rmm.to_device` of 4 KiB",
        "one upload of 1 MiB after an upload and a CPU operation": (
            "Upload 1 MiB once, between PyTorch CPU operations"
        ),
        "a CPU operation after an upload of 16 MiB": "A PyTorch CPU operation after our upload",
        "to_host, 16 MiB": "`to_host` of 16 MiB",
        "float32 4,096 x 128, 4,096 uniform": "`add_rows`, 4,096 x 128",
        "10,000 x 4 KiB down, host gaps, beside products": (
            "Download 10,000 scattered rows beside matrix products"
        ),
        TRAINING: "40 steps of ResNet-18 with `prefetch`",
    },
}
BARS = {
    MOVING: "model.cuda() under fast_copies",
    SMALL: "Copy 4 KiB from pinned memory",
    "to_device, 4 KiB pageable": "Upload 4 KiB",
    UPLOAD: "Upload 16 MiB after a CPU operation",
    "to_device, 256 MiB pageable": "Upload 256 MiB",
    "download into 256 MiB pageable": "Download 256 MiB into pageable memory",
    TRAINING: "ResNet-18 training step, with prefetch",
    "load 2 GB": "Load a 2 GB checkpoint",
    OFFLOADING: "Forward pass with offloaded weights",
    KV_BLOCK: "Offload one KV block of 32 layers",
}
WORKLOADS = {name for rows in TABLES.values() for name in rows}
TESTS = {
    "test_200_pinned_tensors",
    "test_a_batch",
    "test_a_call_that_is_passed_on",
    "test_a_forward_pass",
    "test_a_lora_step",
    "test_a_model_of_short_layers",
    "test_a_step_with_no_large_copy",
    "test_a_training_step",
    "test_a_tree_of_small_tensors",
    "test_adding",
    "test_against_the_link_and_the_batch_call",
    "test_experts",
    "test_from_pretrained",
    "test_generating",
    "test_headline",
    "test_hwc_to_chw",
    "test_in_a_program",
    "test_into_their_array",
    "test_loading",
    "test_loading_a_state_dict",
    "test_loading_from_a_cold_cache",
    "test_loading_into_a_model",
    "test_moving_a_model",
    "test_one_block",
    "test_pinning",
    "test_resnet",
    "test_restoring",
    "test_rmm_to_device",
    "test_sixteen_threads",
    "test_sleeping_again",
    "test_sleeping_and_waking",
    "test_the_step_after_a_save",
}
"""Those that measure the workloads. Some of the others take minutes to set up."""

_NO_PEERS = "use_batch off", "compress=False"
_PEER_LABELS = {
    "and a side stream": "pin_memory=True and a side stream",
    "by hand": "a double buffer in PyTorch",
    "compress=True": "ours with compress=True",
    "driver": "cudaMemcpyAsync",
    "pinned already": "PyTorch, from pinned memory",
}


def _time(seconds):
    for scale, unit in (1e6, "us"), (1e3, "ms"):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def _markdown(rows):
    head = ["Work", OURS, "Best other way", "Speed-up", "Limit"][: len(rows[0])]
    return "\n".join(f"| {' | '.join(each)} |" for each in [head, ["---"] * len(head), *rows])


def _cells(seconds):
    against = "", ""
    if peer := best_peer({name: each for name, each in seconds.items() if name not in _NO_PEERS}):
        theirs = f"{_time(seconds[peer])}, {_PEER_LABELS.get(peer, peer)}"
        against = theirs, f"{seconds[peer] / seconds[OURS]:,.2f}x"
    return [_time(seconds[OURS]), *against, _time(seconds[LIMIT]) if LIMIT in seconds else ""]


def _cells_in(page):
    """Those after the label, by workload."""
    rows = (line[2:-2].split(" | ") for line in page.splitlines() if line.startswith("| "))
    found = {label: cells for label, *cells in rows}
    return {name: found[label] for rows in TABLES.values() for name, label in rows.items()}


def fill(page, blocks):
    """The page with those of its marked blocks replaced."""

    def replaced(at):
        return f"{at[1]}\n{blocks[at[2]]}\n\n{at[3]}" if at[2] in blocks else at[0]

    return re.sub(r"(?s)(<!-- (\w+) -->\n).*?(<!-- end -->)", replaced, page)


def draw(results, gpu, path):
    """A bar for each headline workload that was measured beside a peer."""
    _draw({name: _cells(each) for name, each in results.items() if name in BARS}, gpu, path)


def _draw(cells, gpu, path):
    from matplotlib.figure import Figure

    speeds = {
        label: float(cells[name][2].strip("x").replace(",", ""))
        for name, label in BARS.items()
        if name in cells and cells[name][2]
    }
    figure = Figure(figsize=(8, 1.2 + 0.32 * len(speeds)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7ab0" if each >= 1 else "#999999" for each in speeds.values()]
    axes.bar_label(axes.barh(list(speeds), speeds.values(), color=colours), fmt="%.2fx", padding=3)
    axes.axvline(1, color="0.2", lw=1, zorder=0)
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Speed relative to the best other way, on an {gpu}")
    figure.savefig(path, dpi=110)


def write(results, gpu, machine, root=ROOT):
    """`results` has each workload's seconds, by contender. It writes only whole tables."""
    tables = {
        name: _markdown([[label, *_cells(results[each])] for each, label in rows.items()])
        for name, rows in TABLES.items()
        if rows.keys() <= results.keys()
    }
    if not tables:
        raise ValueError(f"no table is whole, since the run lacks {sorted(WORKLOADS - {*results})}")
    page, readme = root / "docs/performance.md", root / "README.md"
    page.write_text(fill(page.read_text(), {k: f"{v}\n\n{machine}" for k, v in tables.items()}))
    cells = _cells_in(page.read_text())
    jobs = _markdown([[label, *cells[each][:3]] for each, label in JOBS.items()])
    readme.write_text(fill(readme.read_text(), {"jobs": jobs}))
    _draw(cells, gpu, root / "docs/speed.png")
