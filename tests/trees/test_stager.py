"""`Stager` under `torch.distributed.checkpoint`, and trees of `DTensor`s."""

import inspect
import io
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

import streamcopy as sc
from streamcopy.testing import stall
from support.basics import PRELUDE, run

torch = pytest.importorskip("torch", reason="needs PyTorch")
dcp = pytest.importorskip("torch.distributed.checkpoint", reason="needs torch.distributed")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

takes_a_stager = pytest.mark.skipif(
    "async_stager" not in inspect.signature(dcp.async_save).parameters,
    reason="this PyTorch's async_save takes no stager",
)


class Schedule:
    def __init__(self):
        self.rates = [1]


def test_the_snapshot_has_ties_and_host_objects_as_of_the_call():
    weight, schedule, raw = torch.ones(4, device=DEVICE), Schedule(), io.BytesIO(b"a")
    state = {"model": {"a": weight, "b": weight.detach()}, "rest": [schedule, raw, (1, [2])]}
    staged = sc.torch.Stager().stage(state)
    weight.add_(1)
    schedule.rates.append(2)
    raw.write(b"b")
    state["rest"][2][1].clear()
    model, (schedule, raw, numbers) = staged.result(60).values()
    assert (model["a"] is model["b"], model["a"].tolist(), model["a"].is_cpu) == (
        True,
        [1] * 4,
        True,
    )
    assert (schedule.rates, raw.getvalue(), numbers) == ([1], b"a", (1, [2]))


@takes_a_stager
@pytest.mark.gpu
@pytest.mark.parametrize("count", [64, 20 << 20])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_save_does_not_wait_for_the_stream_and_follows_its_order(count, tmp_path):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        state = {"w": torch.zeros(count, device="cuda").add_(0)}
        sc.torch.Stager().stage(state).result(60)
        with stall(side):
            state["w"].add_(1)
            saving = dcp.async_save(state, checkpoint_id=tmp_path, async_stager=sc.torch.Stager())
            state["w"].add_(1)
        saving.upload_completion.result(60)
    dcp.load(loaded := {"w": torch.zeros(count)}, checkpoint_id=tmp_path)
    assert loaded["w"].unique().tolist() == [1]


RESUME = """
    import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate

    folder, device, rank, ranks = *sys.argv[1:3], *map(int, sys.argv[3:])
    backend = "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
    mesh = init_device_mesh(device, (ranks,))

    def build(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Embedding(7, 4), torch.nn.Linear(4, 7))
        model[1].weight = model[0].weight
        fully_shard(model.to(device), mesh=mesh)
        return model, torch.optim.Adam(model.parameters(), 0.1)

    def train(model, optimizer):
        for _ in range(2):
            model(torch.arange(7, device=device)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return [each.full_tensor().tolist() for each in model.parameters()]

    def state_of(model, optimizer):
        return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer)))

    train(*(first := build(0)))
    saving = dcp.async_save(
        state_of(*first),
        checkpoint_id=f"{folder}/saved",
        async_stager=sc.torch.Stager(),
        process_group=dist.new_group(backend="gloo"),
    )
    host = sc.pinned_like(first[0].state_dict())
    snapshot = sc.to_host_async(first[0].state_dict(), out=host)
    expected = train(*first)
    saving.upload_completion.result(120)

    dcp.load(state := state_of(*(second := build(1))), checkpoint_id=f"{folder}/saved")
    set_state_dict(*second, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    sc.copy_tree((third := build(2))[0].state_dict(), snapshot.result(60)).wait(60)
    for ours, theirs in zip(third[0].parameters(), second[0].parameters()):
        assert torch.equal(ours.to_local(), theirs.to_local())
    assert train(*second) == expected != train(*build(1))

    weight = second[0][0].weight
    try:
        sc.copy_tree([weight], [weight.redistribute(placements=[Replicate()])])
    except ValueError as error:
        print(error)
    dist.destroy_process_group()
"""


@takes_a_stager
@pytest.mark.parametrize(
    ("device", "ranks"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)]
)
def test_sharded_training_resumes_as_if_it_had_gone_on(device, ranks, tmp_path):
    def run_rank(rank):
        script = PRELUDE + textwrap.dedent(RESUME)
        return run("-c", script, tmp_path, device, rank, ranks, GLOO_SOCKET_IFNAME="lo")

    with ThreadPoolExecutor(ranks) as pool:
        for each in pool.map(run_rank, range(ranks)):
            assert each.returncode == 0, each.stderr
            assert "redistribute it first" in each.stdout
