"""PyTorch's CPU tensors as operands."""

import numpy as np
import pytest

import streamcopy as sc
from streamcopy.testing import capture
from support.basics import eventually, let_releases_run, run_script


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs PyTorch")


@pytest.mark.parametrize("name", ["float32", "bool", "bfloat16", "float8_e4m3fn", "complex64"])
def test_dtypes_and_views_round_trip(name, torch, stream):
    dtype = getattr(torch, name)
    source = torch.arange(12.0).reshape(3, 4).to(dtype).T[1:]
    device = sc.device_empty(source.shape, dtype, stream)
    target = torch.zeros(source.shape).to(dtype)
    sc.copy(device, source)
    sc.copy(target, device)
    assert (device.dtype.name, target.tolist()) == (name, source.tolist())


def test_a_tensor_that_requires_grad_works(torch, stream):
    weights = torch.nn.Parameter(torch.ones(2))
    assert sc.to_host(sc.to_device(weights * 2, stream)).tolist() == [2, 2]
    sc.copy(weights, np.array([3, 4], "f4"), stream)
    assert weights.tolist() == [3, 4]


def test_a_pytorch_without_the_c_functions_works_through_dlpack(torch, stream):
    older = type("Older", (torch.Tensor,), {"__dlpack_c_exchange_api__": None})
    tensor = torch.ones(2, requires_grad=True).as_subclass(older)
    assert sc.to_host(sc.to_device(tensor, stream)).tolist() == [1, 1]


def test_tensors_serve_as_indices_and_tables(torch, stream):
    table, rows = sc.to_device(np.arange(4, dtype="u1"), stream), np.zeros(2, "u1")
    sc.copy_rows(rows, table, src_index=torch.tensor([3, 1]))
    sc.copy_pointers([rows.ctypes.data], torch.tensor([table.ptr + 2]), 1, keep=table)
    assert rows.tolist() == [2, 1]


def test_tensors_whose_memory_is_not_their_values_are_refused(torch, stream):
    lazy = torch.ones(9, dtype=torch.complex64).conj()
    for tensor in (lazy, lazy.imag, lazy.imag[0]):
        with pytest.raises(ValueError, match="resolve_conj"):
            sc.to_device(tensor, stream)
    for tensor in (torch.eye(2).to_sparse(), torch.empty(2, device="meta")):
        with pytest.raises(TypeError, match="src is no dense array"):
            sc.to_device(tensor, stream)


@pytest.mark.parametrize("with_c_functions", [True, False])
def test_a_contiguous_tensor_with_its_negative_bit_set_is_refused(with_c_functions, torch, stream):
    tensor = torch._neg_view(torch.ones(64))
    if not with_c_functions:
        older = type("Older", (torch.Tensor,), {"__dlpack_c_exchange_api__": None})
        tensor = tensor.as_subclass(older)
    assert tensor.is_contiguous()
    with pytest.raises(ValueError, match="resolve_neg"):
        sc.to_device(tensor, stream)


@pytest.mark.parametrize("hold", [sc.to_device, lambda tensor, on: sc.keep_alive(on, tensor)])
def test_the_storage_is_held_when_a_tensor_is_pointed_elsewhere(hold, torch, stream):
    weights = torch.nn.Parameter(torch.full((64,), 7.0))
    gone = torch.multiprocessing.reductions.StorageWeakRef(weights.untyped_storage()).expired
    with capture(stream) as graph:  # A graph reads a pageable source late.
        hold(weights, stream)
    weights.data = torch.zeros(64)
    let_releases_run()
    assert not gone()
    graph.close()
    eventually(gone)


WRAPPERS = """
    import torch
    from torch.distributed._functional_collectives import AsyncCollectiveTensor
    from torch.testing._internal.two_tensor import TwoTensor
    values = torch.arange(4096.0)
    def attempt(tensor):
        try:
            print(sc.to_host(sc.to_device(tensor))[:1])
        except TypeError as error:
            print(error)
        return values
"""


def test_a_tensor_that_only_wraps_others_gives_its_values_or_the_way_out(torch):
    code = """
    attempt(AsyncCollectiveTensor(values)[1024:])
    attempt(TwoTensor(values, values + 1)[1024:])
    torch.vmap(attempt)(values.view(2, -1)[:, 1024:])
    attempt(torch._efficientzerotensor(4096)[1024:])
    freed = values.clone()[1024:]
    freed.untyped_storage().resize_(0)
    attempt(freed)
    """
    collective, *refused = run_script(WRAPPERS + code, PYTHONWARNINGS="ignore").splitlines()
    assert collective == "[1024.]"
    assert "this TwoTensor has no storage of its own; pass the plain tensor" in refused[0]
    assert [each.startswith("src is no dense array") for each in refused] == [True] * 4


def test_a_dtensor_is_refused_with_to_local(torch):
    code = """
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    attempt(DTensor.from_local(values, init_device_mesh("cpu", (1,)))[1024:])
    dist.destroy_process_group()
    """
    assert run_script(WRAPPERS + code, PYTHONWARNINGS="ignore").endswith("pass to_local()")
