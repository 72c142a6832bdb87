"""PyTorch under `fast_copies`, beside PyTorch alone."""

import copy
import threading
import warnings
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamcopy as sc
from streamcopy import _core
from streamcopy._interop import torch_copies
from support.basics import MIB, run_script, stalled_until_blocked
from support.libraries import library

torch = library("torch")
on_a_gpu = pytest.mark.gpu


@pytest.fixture
def every_size(monkeypatch):
    monkeypatch.setattr(torch_copies, "LEAST_BYTES", (0, 0))


@contextmanager
def taking(least_bytes=1, most_bytes=1 << 62):
    before = _core.copies_taken()[1]
    with sc.torch.fast_copies():
        yield
    assert least_bytes <= _core.copies_taken()[1] - before <= most_bytes


def described(result):
    if isinstance(result, list | tuple):
        return [*map(described, result)]
    if not torch.is_tensor(result):
        return repr(result)
    dense = result.detach().cpu().to_dense().resolve_conj().resolve_neg()
    bits = dense.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    facts = result.dtype, result.device, result.shape, result._version, type(result.grad_fn)
    return *facts, result.layout == torch.strided and result.stride(), bits.numpy().tobytes()


def outcome(work):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        try:
            result = work()
        except (RuntimeError, TypeError, ValueError) as error:
            result = error
    return result, [str(each.message) for each in seen]


def assert_as_pytorch(work):
    outcome(work)  # Some warnings come only the first time.
    expected = outcome(work)
    with sc.torch.fast_copies():
        torch.cuda.synchronize()
        found = outcome(work)
    assert (described(found[0]), found[1]) == (described(expected[0]), expected[1])


def test_each_switch_leaves_the_other_alone(monkeypatch):
    turns = []
    monkeypatch.setattr(sc.torch._override._switch, "_turn", lambda on: turns.append(("add", on)))
    monkeypatch.setattr(torch_copies._switch, "_turn", lambda on: turns.append(("copy", on)))
    with sc.torch.fast_copies():
        sc.torch.enable()
        sc.torch.disable()
    assert turns == [("copy", True), ("add", True), ("add", False), ("copy", False)]


def test_it_stays_on_if_its_result_is_dropped():
    code = """
        import gc
        from streamcopy._interop import torch_copies
        torch_copies._switch._turn = print
        torch_copies.fast_copies()
        gc.collect()
    """
    assert run_script(code) == "True"


@on_a_gpu
@pytest.mark.usefixtures("every_size")
@pytest.mark.parametrize(
    "name", ["to", "float", "half", "bfloat16", "long", "bool", "cfloat", "clone", "contiguous"]
)
def test_the_samples_of_pytorchs_own_database(name):
    pytest.importorskip("expecttest", reason="PyTorch's OpInfo database needs expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    info = next(each for each in op_db if each.name == name)
    dtypes = torch.float32, torch.bfloat16, torch.complex64, torch.int64, torch.bool
    before = _core.copies_taken()[0]
    for device, other in ("cpu", "cuda"), ("cuda", "cpu"):
        for dtype in info.supported_dtypes(device) & {*dtypes}:
            for sample in info.reference_inputs(device, dtype):

                def forms(given=sample, other=other):
                    result = info.op(given.input, *given.args, **given.kwargs)
                    torch.cuda.synchronize()  # A sample may ask for `non_blocking`.
                    moved = result.to(other, **({} if name == "to" else given.kwargs))
                    return result, moved, torch.empty_like(result, device=other).copy_(given.input)

                assert_as_pytorch(forms)
    assert _core.copies_taken()[0] > before


DTYPES = [
    "bool",
    "uint8",
    "int16",
    "int64",
    "float8_e4m3fn",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
]
VIEWS = {
    "whole": lambda t: t,
    "transposed": lambda t: t.mT.contiguous().mT,
    "with gaps": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "at an odd offset": lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape),
    "conjugated": lambda t: t.conj(),
    "negated": torch._neg_view,
    "broadcast": lambda t: t[:1].expand(t.shape),
}


@on_a_gpu
@given(
    shape=st.lists(st.integers(0, 90), min_size=2, max_size=3),
    dtypes=st.lists(st.sampled_from(DTYPES), min_size=1, max_size=2),
    views=st.tuples(*[st.sampled_from([*VIEWS])] * 2),
    source=st.sampled_from(["alike", "a row", "too short", "pinned", "with a gradient"]),
    up=st.booleans(),
    non_blocking=st.booleans(),
)
def test_any_copy_gives_what_pytorch_gives(shape, dtypes, views, source, up, non_blocking):
    def make(dtype, view, on_gpu, seed):
        dtype, generator = getattr(torch, dtype), torch.Generator().manual_seed(seed)
        size = *shape[:-1], shape[-1] * dtype.itemsize
        bits = torch.randint(2 if dtype == torch.bool else 64, size, generator=generator).byte()
        values = bits.view(dtype) if bits.numel() else torch.empty(shape, dtype=dtype)
        return VIEWS[view](values.cuda() if on_gpu else values)

    def work():
        dst, src = make(dtypes[0], views[0], up, 0), make(dtypes[-1], views[1], not up, 1)
        src = {
            "alike": lambda: src,
            "a row": lambda: src[:1],
            "too short": lambda: src[..., 2:],
            "pinned": lambda: src.pin_memory() if up else src,
            "with a gradient": src.requires_grad_,
        }[source]()
        results = dst.copy_(src, non_blocking), src.to(dst, non_blocking)
        torch.cuda.synchronize()
        return results

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_copies, "LEAST_BYTES", (0, 0))
        assert_as_pytorch(work)


@on_a_gpu
def test_large_pageable_copies_are_taken_and_no_others():
    host, small = torch.rand(4 * MIB), torch.rand(1000)
    pinned = host.pin_memory()
    with taking(32 * MIB, 32 * MIB):
        results = [each.cuda() for each in (host, small, pinned)]
        assert torch.equal(results[0].cpu(), host)
        assert torch.equal(results[2].clone().to("cpu", non_blocking=True).cuda(), results[0])


@on_a_gpu
@pytest.mark.parametrize("non_blocking", [False, True])
def test_copies_keep_their_place_in_the_current_stream(non_blocking):
    host, device, back = torch.ones(4 * MIB), torch.zeros(4 * MIB).cuda(), torch.zeros(4 * MIB)
    device.add_(0).mul_(1)
    torch.cuda.synchronize()
    with taking(32 * MIB), torch.cuda.stream(side := torch.cuda.Stream()):
        with stalled_until_blocked(side):
            device.add_(5)
            device.copy_(host, non_blocking)
            host.zero_()
        with stalled_until_blocked(side):
            device.mul_(3)
            back.copy_(device, non_blocking)
    assert back.unique().tolist() == [3]


@on_a_gpu
def test_a_graph_reads_its_source_at_each_replay():
    host, device = torch.ones(MIB).pin_memory(), torch.zeros(MIB, device="cuda")
    with taking(0, 0), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        device.copy_(host, non_blocking=True)
    host.fill_(2)
    graph.replay()
    assert device.unique().tolist() == [2]


@on_a_gpu
def test_gradients_cross_the_link_on_autograds_thread():
    host = torch.rand(MIB, requires_grad=True)
    with taking(8 * MIB):
        (host.cuda() * 3).sum().backward()
    assert host.grad.unique().tolist() == [3]


@on_a_gpu
def test_it_may_be_switched_beside_a_loader_and_a_backward_pass():
    data, ended = torch.rand(32, MIB), threading.Event()
    weight = torch.ones(MIB, requires_grad=True)

    def switch():
        while not ended.wait(0.0002):
            with sc.torch.fast_copies():
                ended.wait(0.0002)

    (thread := threading.Thread(target=switch)).start()
    try:
        for batch in torch.utils.data.DataLoader(data, num_workers=2, pin_memory=True):
            weight.grad = None
            (weight.cuda() * batch.cuda()).sum().backward()
            assert torch.equal(weight.grad, batch[0])
    finally:
        ended.set()
        thread.join()


@on_a_gpu
def test_compiled_code_and_autocast():
    layer, host = torch.nn.Linear(1024, 1024).cuda(), torch.rand(1024, 1024)

    @torch.compile(fullgraph=True)
    def work(x):
        with torch.autocast("cuda", torch.bfloat16):
            return layer(x.cuda()).cpu()

    expected = work(host)
    with taking(2 * MIB):
        assert torch.equal(work(host), expected)


@on_a_gpu
@pytest.mark.parametrize("compress", [False, True])
def test_an_offloaded_model(compress):
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(3)))
    resident, x = copy.deepcopy(model).cuda(), torch.rand(1024, 1024)
    state = {key: 2 * each for key, each in model.state_dict().items()}
    resident.load_state_dict(state)
    with taking(12 * MIB), torch.no_grad(), sc.torch.offload(model, compress=compress):
        model.load_state_dict(state)
        assert torch.equal(model(x.cuda()).cpu(), resident(x.cuda()).cpu())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@on_a_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_from_pretrained_of_a_sharded_model(dtype, tmp_path):
    transformers, _ = library("transformers"), library("accelerate")
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=2048)
    (model := transformers.LlamaForCausalLM(config)).save_pretrained(
        tmp_path, max_shard_size="30MB"
    )
    with taking(sum(each.numel() for each in model.parameters())):
        loaded = type(model).from_pretrained(tmp_path, device_map="cuda", dtype=dtype)
    expected = model.to(dtype).cuda().state_dict()
    torch.testing.assert_close(loaded.state_dict(), expected, rtol=0, atol=0)


@on_a_gpu
@pytest.mark.parametrize("mmap", [False, True])
def test_torch_save_and_load(mmap, tmp_path):
    values = torch.rand(2 * MIB, device="cuda")
    with taking(16 * MIB):
        torch.save({"w": values}, tmp_path / "w.pt")
        assert torch.equal(torch.load(tmp_path / "w.pt", mmap=mmap)["w"], values)


@on_a_gpu
@pytest.mark.parametrize("nbytes", [4096, 8 * MIB])
def test_pytorchs_own_copies_may_outlast_a_tensor_in_our_pinned_memory(nbytes):
    side, device = torch.cuda.Stream(), torch.zeros(2, nbytes, dtype=torch.uint8, device="cuda")
    src, dst = (sc.pinned_empty(nbytes, like="torch").fill_(7) for _ in range(2))
    torch.cuda.synchronize()
    with stalled_until_blocked(side), torch.cuda.stream(side):
        device[0].copy_(src, non_blocking=True)
        dst.copy_(device[1], non_blocking=True)
        del src, dst
        others = [sc.pinned_empty(nbytes, like="torch").fill_(9) for _ in range(4)]
    side.synchronize()
    assert device[0].unique().tolist() == [7]
    assert torch.cat(others).unique().tolist() == [9]


@on_a_gpu
def test_pytorchs_graph_holds_the_pinned_memory_that_it_copies():
    src, graph = sc.pinned_empty(4096, like="torch").fill_(7), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        device = src.to("cuda", non_blocking=True)
    del src
    others = [sc.pinned_empty(4096, like="torch").fill_(9) for _ in range(4)]
    graph.replay()
    assert (device.unique().tolist(), torch.cat(others).unique().tolist()) == ([7], [9])
