"""The training step that follows `async_save` of 4 GB, beside PyTorch's own stagers."""

import statistics
import time
from contextlib import closing
from functools import partial

import pytest

import streamcopy as sc
from contenders import peer
from streamcopy._tools.bench.method import LIMIT, OURS

ROUNDS = 2  # The first pins memory.


@pytest.mark.filterwarnings("ignore")
def test_the_step_after_a_save(tmp_path, note, compare, figure):
    torch = peer("PyTorch").torch
    dcp = pytest.importorskip("torch.distributed.checkpoint", reason="needs torch.distributed")
    make = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    state, inputs = {f"{i:03}": make(4096, 4096) for i in range(120)}, make(8192, 4096)

    def milliseconds(start=int, waits_for_staging=False):
        began, saving = time.perf_counter(), start()
        for weight in [*state.values()] * 3:
            inputs @ weight
        if waits_for_staging:
            saving.staging_completion.result(120)
        for weight in state.values():
            weight.neg_()
        torch.cuda.current_stream().synchronize()
        return 1e3 * (time.perf_counter() - began), saving

    def with_a_save(stager):
        expected = state["119"].cpu()
        save = partial(dcp.async_save, state, checkpoint_id=tmp_path, async_stager=stager)
        taken, saving = milliseconds(save, isinstance(stager, dcp.staging.DefaultStager))
        getattr(saving, "upload_completion", saving).result(120)
        dcp.load(loaded := {"119": torch.empty_like(expected)}, checkpoint_id=tmp_path)
        assert torch.equal(loaded["119"], expected)
        return taken

    def with_a_new_default_stager():
        """In PyTorch 2.11 it fails on a second save, so it pins anew for each."""
        options = dcp.staging.StagingOptions(True, False)
        with closing(dcp.staging.DefaultStager(options)) as stager:
            return with_a_save(stager)

    ways = {
        OURS: partial(with_a_save, sc.torch.Stager()),
        "the default": partial(with_a_save, None),
        "DefaultStager": with_a_new_default_stager,
    }
    alone = statistics.median(milliseconds()[0] for _ in range(5))
    times = {name: min(each() for _ in range(ROUNDS)) for name, each in ways.items()}
    compare(lambda: {"no save": alone / ways[OURS]()})
    seconds = {name: each / 1e3 for name, each in (times | {LIMIT: alone}).items()}
    figure("a step with async_save of 4 GB", seconds)
    met = times[OURS] <= 1.1 * alone and times[OURS] == min(times.values())
    shown = ", ".join(f"{each:.0f} with {name}" for name, each in times.items())
    note(
        f"A step takes {alone:.0f} ms with no save. With async_save of 4 GB, the best of {ROUNDS} "
        f"is {shown}: {'met' if met else 'MISSED'}, {times[OURS] / alone:.2f} times as long."
    )
