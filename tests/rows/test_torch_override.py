"""On the simulator, the override takes the place of the CPU kernels, for pinned tensors."""

import textwrap
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamcopy as sc
from streamcopy import _core, _system
from support.basics import PRELUDE, run

torch = pytest.importorskip("torch", reason="needs PyTorch")


def placed(values):
    """With the same strides, where the override can add to it."""
    if not _system.driver().simulated:
        whole = torch.empty(values.untyped_storage().nbytes(), dtype=torch.uint8, device="cuda")
    else:
        whole = torch.from_numpy(sc.pinned_empty(values.untyped_storage().nbytes() + 8)[:-8])
    whole.untyped_storage().copy_(values.untyped_storage())
    empty = torch.empty(0, dtype=values.dtype, device=whole.device)
    return empty.set_(
        whole.untyped_storage(), values.storage_offset(), values.shape, values.stride()
    )


@pytest.fixture
def taken(monkeypatch):
    """Lists the calls that the override has taken."""
    from streamcopy.torch import _aten_rows

    calls, simulated = [], _system.driver().simulated

    def add(*arguments):
        _core.add_like_aten(*arguments)
        calls.append(SimpleNamespace(width=arguments[0][3], deterministic=arguments[5]))
        if simulated:
            sc.keep_alive(0).wait(60)

    monkeypatch.setattr(_aten_rows, "_core", SimpleNamespace(add_like_aten=add))
    monkeypatch.setattr(sc.torch._override, "_LEAST_ELEMENTS", 1)
    if simulated:
        monkeypatch.setattr(sc.torch._override, "_KEY", torch.DispatchKey.CPU)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(_aten_rows, "_current_stream", lambda _: 0)
        wrap = _aten_rows._from_the_start
        monkeypatch.setattr(_aten_rows, "_from_the_start", lambda *given: placed(wrap(*given)))
    return calls


def outcome(work):
    try:
        result = work()
    except (RuntimeError, IndexError) as error:
        return type(error), str(error).partition("\n")[0]
    return result.dtype, result.stride(), result.tolist()


def counting(*shape, dtype=torch.float32):
    return (torch.arange(torch.Size(shape).numel()) % 7).to(dtype).view(shape)


@st.composite
def laid_out(draw, shape):
    order = draw(st.permutations(range(len(shape)))) if draw(st.booleans()) else range(len(shape))
    margins = [draw(st.sampled_from([0, 0, 0, 1])) for _ in shape]
    whole = counting(*(shape[axis] + margins[axis] for axis in order))
    whole = whole.permute([list(order).index(axis) for axis in range(len(shape))])
    return whole[tuple(slice(extent) for extent in shape)]


@given(st.data(), st.lists(st.integers(1, 4), min_size=1, max_size=4), st.booleans(), st.booleans())
def test_any_layout_gives_what_aten_gives(taken, data, shape, scatter, to_out):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    rows = torch.tensor(data.draw(st.lists(st.integers(0, shape[dim] - 1), max_size=5)), dtype=int)
    src_shape = list(shape)
    src_shape[dim] = len(rows)
    start, src, out = (data.draw(laid_out(each)) for each in (shape, src_shape, shape))
    if scatter:
        along = [len(rows) if axis == dim % len(shape) else 1 for axis in range(len(shape))]
        narrower = [max(each - data.draw(st.sampled_from([0, 0, 0, 1])), 1) for each in shape]
        narrower[dim] = len(rows)
        rows = rows.view(along).expand(narrower)
    name = "scatter_add" if scatter else "index_add"

    def work():
        arguments = placed(start), dim, placed(rows), placed(src)
        if to_out:
            return getattr(torch, name)(*arguments, out=placed(out))
        return getattr(torch.Tensor, name + "_")(*arguments)

    expected = outcome(work)
    with sc.torch.enabled():
        assert outcome(work) == expected


def scatter(dst, dim, src, index=(2, 0, 2)):
    along = [-1 if axis == dim % src.ndim else 1 for axis in range(src.ndim)]
    return dst.scatter_add_(dim, placed(torch.tensor(index)).view(along).expand_as(src), src)


@pytest.mark.parametrize(
    ("dst", "dim", "src", "width"),
    [
        (counting(4, 8), 0, counting(3, 8), 8),
        (counting(4, 2, 8), -3, counting(3, 2, 8), 16),
        (counting(1, 4, 8), 1, counting(1, 3, 8), 8),
        (counting(4, 8).T, -1, counting(3, 8).T, 8),
        (counting(4, 9)[:, :8], 0, counting(6, 8)[::2], 8),
        (counting(4, 8), 0, counting(1, 8).expand(3, 8), 8),
        (counting(4), 0, counting(3), 1),
        (counting(4, 8, dtype=torch.bfloat16), 0, counting(3, 8, dtype=torch.bfloat16), 8),
        (counting(2, 4, 8), 1, counting(2, 3, 8), None),
        (counting(4, 8), 0, counting(8, 3).T, None),
        (counting(4, 8), 0, counting(3, 8, dtype=torch.float64), None),
        (counting(4, 8, dtype=torch.int16), 0, counting(3, 8, dtype=torch.int16), None),
        (counting(4, 8, dtype=torch.int64), 0, counting(3, 8, dtype=torch.int64), None),
        (counting(1, 8).expand(4, 8), 0, counting(3, 8), None),
        (counting(4, 0), 0, counting(3, 0), None),
    ],
)
def test_which_layouts_are_taken(dst, dim, src, width, taken):
    def work():
        return scatter(placed(dst), dim, placed(src))

    expected = outcome(work)
    with sc.torch.enabled():
        assert outcome(work) == expected
    assert [each.width for each in taken] == ([width] if width else [])


def test_aten_keeps_shared_memory_alpha_and_small_calls(taken, monkeypatch):
    table, index = placed(counting(6, 8)), placed(torch.tensor([0, 0, 1]))
    with sc.torch.enabled():
        with pytest.raises(RuntimeError, match="refer to a single memory location"):
            scatter(table[:4], 0, table[3:])
        table.index_add_(0, index, placed(counting(3, 8)), alpha=2)
        monkeypatch.setattr(sc.torch._override, "_LEAST_ELEMENTS", 25)
        table.index_add_(0, index, placed(counting(3, 8)))
    assert (taken, table[0, :2].tolist()) == ([], [3, 10])


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_deterministic_mode_groups_even_a_small_call(taken, monkeypatch):
    monkeypatch.setattr(sc.torch._override, "_LEAST_ELEMENTS", 1 << 20)
    dst, src = (placed(torch.ones(rows, 8, dtype=torch.bfloat16)) for rows in (1, 1023))
    with sc.torch.enabled(), deterministic():
        scatter(dst, 0, src, [0] * 1023)
    assert ([each.deterministic for each in taken], dst.max().item()) == ([True], 1024)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_deterministic_mode_counts_a_negative_index_from_the_end(dtype, taken):
    dst, src = placed(torch.zeros(3, 2)), placed(torch.ones(3, 2))
    index = placed(torch.tensor([-1, 0, -3], dtype=dtype))
    with sc.torch.enabled(), deterministic():
        dst.index_add_(0, index, src)
    assert (len(taken), dst[:, 0].tolist(), index.tolist()) == (1, [2, 0, 1], [-1, 0, -3])


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="needs PyTorch 2.9")
def test_pytorch_may_switch_an_override_of_its_own_meanwhile(taken, monkeypatch):
    def install(label):
        below = torch.library.get_kernel("aten::scatter_add_", sc.torch._override._KEY.name)

        def kernel(keys, *arguments):
            routers.append(label)
            return below.call_boxed(keys, *arguments)

        library = torch.library.Library("aten", "IMPL")
        library.impl("scatter_add_", kernel, sc.torch._override._KEY.name, with_keyset=True)
        return library

    def work():
        return scatter(placed(counting(4, 8)), 0, placed(counting(3, 8)))[0, 0]

    monkeypatch.setattr(sc.torch._override, "_LEAST_ELEMENTS", 1 << 20)
    routers, theirs = [], install("first")
    try:
        with sc.torch.enabled():
            assert work() == 1
            theirs._destroy()
            theirs = install("second")
            assert work() == 1
        assert (work(), routers) == (1, ["first", "second", "second"])
    finally:
        theirs._destroy()


@pytest.mark.parametrize("device", ["meta", pytest.param("cpu", marks=pytest.mark.gpu)])
def test_other_devices_go_to_aten(device, taken):
    dst, src = torch.zeros(3, 2, device=device), torch.ones(1, 2, device=device)
    with sc.torch.enabled():
        assert dst.index_add(0, torch.tensor([1], device=device), src).shape == (3, 2)
    assert taken == []


def test_blocks_nest_and_leave_the_switch_as_it_was(taken):
    def is_on():
        taken.clear()
        scatter(placed(counting(4, 8)), 0, placed(counting(3, 8)))
        return bool(taken)

    with sc.torch.enabled():
        with sc.torch.enabled():
            assert is_on()
        assert is_on()
    assert not is_on()
    sc.torch.enable()
    sc.torch.enable()
    with sc.torch.enabled():
        pass
    assert is_on()
    sc.torch.disable()
    sc.torch.disable()
    assert not is_on()


def test_rocm_is_left_alone(taken, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with sc.torch.enabled():
        assert scatter(placed(counting(4, 8)), 0, placed(counting(3, 8)))[0, 0] == 1
    assert taken == []


@pytest.mark.gpu
def test_a_copy_on_write_tensor_stays_shared(taken):
    src = placed(counting(3, 8))._lazy_clone()
    with sc.torch.enabled():
        scatter(placed(counting(4, 8)), 0, src)
    assert (taken, torch._C._is_cow_tensor(src)) == ([], True)


def as_rows(sample):
    """The database has no index that is constant along a slice, and no `alpha` of 1."""
    dim, index, src = sample.args
    if index.ndim > 1 and index.numel():
        line = [slice(None) if axis == dim % index.ndim else slice(1) for axis in range(index.ndim)]
        index = index[tuple(line)].expand_as(index)
    return SimpleNamespace(input=sample.input, args=(dim, index, src), kwargs={})


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["scatter_add", "index_add"])
def test_the_samples_of_pytorchs_own_database(name, taken):
    pytest.importorskip("expecttest", reason="PyTorch's OpInfo database needs expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    info = next(each for each in op_db if each.name == name)
    for dtype in info.supported_dtypes("cuda"):
        samples = list(info.reference_inputs("cuda", dtype))
        for sample in [*samples, *map(as_rows, samples)]:

            def forms(given=sample):
                rest, options = given.args, given.kwargs
                out = torch.empty_like(given.input)
                return [
                    info.op(given.input, *rest, **options),
                    info.op(given.input, *rest, **options, out=out),
                    info.inplace_variant(given.input.clone(), *rest, **options),
                ]

            expected = forms()
            with sc.torch.enabled():
                loose = (
                    {"atol": 0.5, "rtol": 0.02}
                    if dtype.is_floating_point and dtype.itemsize == 2
                    else {}
                )
                loose = {"atol": 0.1, "rtol": 0.01} if dtype == torch.complex32 else loose
                torch.testing.assert_close(forms(), expected, check_stride=True, **loose)
    assert taken
    for wrong in info.error_inputs("cuda") if info.error_inputs_func else ():
        sample = wrong.sample_input
        with sc.torch.enabled(), pytest.raises(wrong.error_type, match=wrong.error_regex):
            info.op(sample.input, *sample.args, **sample.kwargs)


def pooled(weight, index):
    messages = weight.index_select(0, index) * 2
    expanded = index[:, None].expand_as(messages)
    return torch.zeros_like(weight).scatter_add(0, expanded, messages).square().sum()


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["eager", "autocast", "compiled", "graph break"])
def test_training_gives_the_same_gradients(how, taken):
    index = placed(torch.tensor([3, 0, 3, 1]))

    def beside_a_break(*arguments):
        return torch.compiler.disable(pooled, recursive=False)(*arguments) + 0

    model = {
        "eager": pooled,
        "autocast": torch.autocast("cuda", torch.bfloat16)(pooled),
        "compiled": torch.compile(pooled, backend="aot_eager", fullgraph=True),
        "graph break": torch.compile(beside_a_break, backend="eager"),
    }[how]
    weight = placed(counting(5, 8)).requires_grad_()
    expected = torch.autograd.grad(pooled(weight, index), weight)
    with sc.torch.enabled():
        assert torch.equal(torch.autograd.grad(model(weight, index), weight)[0], expected[0])
    assert len(taken) == 2


@pytest.mark.gpu
def test_a_cuda_graph_replays_it(taken):
    dst, src = torch.zeros(100, 128, device="cuda"), torch.ones(50_000, 128, device="cuda")
    index = torch.zeros(50_000, dtype=torch.int64, device="cuda")
    with sc.torch.enabled(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dst.index_add_(0, index, src)
    graph.replay()
    index.copy_(torch.arange(50_000) % 100)
    graph.replay()
    assert (len(taken), dst[:2, 0].tolist()) == (1, [50_500, 500])


@pytest.mark.parametrize("deterministic", [False, True])
def test_an_index_out_of_range_is_a_device_side_assertion(deterministic):
    script = f"""
    from streamcopy import _core
    dst, index = sc.to_device(np.zeros(8, "f4")), sc.to_device(np.array([1]))
    sides = (dst.ptr, 1, 16, 4), (dst.ptr + 16, 1, 16, 4), (index.ptr, 1, 8, 8)
    try:
        _core.add_like_aten(*sides, 2, 0, {deterministic})
        sc.keep_alive(0).wait(60)
    except sc.CudaError as error:
        print(error.name)
    """
    assert run("-c", PRELUDE + textwrap.dedent(script)).stdout.strip() == "CUDA_ERROR_ASSERT"
