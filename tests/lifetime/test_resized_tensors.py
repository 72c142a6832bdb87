"""`resize_(0)` frees a tensor's memory while we hold the tensor, as FSDP does."""

import pytest

import streamcopy as sc
from streamcopy.testing import stall
from support import driver
from support.basics import MIB, drain, pinned_filled, values_in
from support.libraries import library

torch = library("torch")
pytestmark = pytest.mark.gpu


def filled(value):
    return torch.full((4 * MIB,), value, dtype=torch.uint8, device="cuda")


@pytest.fixture
def tensor():
    """The allocator has blocks to spare, so that nothing below needs the driver for one."""
    torch.cuda.empty_cache()
    made, *_ = (filled(1) for _ in range(8))
    torch.cuda.synchronize()
    return made


def free_and_allocate(tensor):
    tensor.untyped_storage().resize_(0)
    others = [filled(9) for _ in range(7)]
    torch.cuda.current_stream().synchronize()
    return others


READS = {
    "copy": sc.copy,
    "copy_batch": lambda dst, src, stream: sc.copy_batch([dst], [src], stream),
    "copy_tree": lambda dst, src, stream: sc.copy_tree({"t": dst}, {"t": src}, stream),
    "prepare": lambda dst, src, stream: sc.prepare(dst, src).run(stream),
}


STREAMS = {
    "ours": sc.Stream,
    "PyTorch's": lambda: torch.cuda.Stream(),
    "a bare handle": lambda: torch.cuda.Stream().cuda_stream,
    "per-thread": lambda: 2,
}


@pytest.fixture(params=STREAMS.values(), ids=STREAMS)
def side(request):
    """The per-thread stream would otherwise hold up the legacy one, and so the allocations."""
    with torch.cuda.stream(torch.cuda.Stream()):
        yield request.param()


@pytest.mark.parametrize("copy", READS.values(), ids=READS)
def test_a_source_keeps_its_values(copy, side, tensor):
    host = pinned_filled(4 * MIB, 0)
    copy(host, filled(0), side).wait(60)
    with stall(side):
        copy(host, tensor, side)
        free_and_allocate(tensor)
    drain(side)
    assert values_in(host) == {1}


@pytest.mark.parametrize("copy", READS.values(), ids=READS)
def test_a_destinations_memory_goes_to_no_other_tensor(copy, side, tensor):
    host = pinned_filled(4 * MIB, 5)
    copy(filled(0), host, side).wait(60)
    with stall(side):
        copy(tensor, host, side)
        others = free_and_allocate(tensor)
    drain(side)
    assert [values_in(each) for each in others] == [{9}] * 7


def test_each_run_of_a_prepared_copy_is_covered(side, tensor):
    prepared = sc.prepare(host := pinned_filled(4 * MIB, 0), tensor)
    prepared.run(side).wait(60)
    with stall(side):
        prepared.run(side)
        free_and_allocate(tensor)
    drain(side)
    assert values_in(host) == {1}


def test_a_bare_handle_may_be_destroyed_before_the_tensor_is_freed(tensor):
    host, handle = pinned_filled(4 * MIB, 0), driver.create_stream()
    sc.copy(host, tensor, handle).wait(60)
    driver.destroy_stream(handle)
    assert [values_in(each) for each in (host, *free_and_allocate(tensor)[:1])] == [{1}, {9}]


def test_a_restore_overwrites_no_other_tensor(tensor, upload_stream):
    (kept := sc.stash(filled(5))).restore(out=filled(0)).wait(60)
    with stall(upload_stream):
        kept.restore(out=tensor)
        others = free_and_allocate(tensor)
    drain(upload_stream)
    assert [values_in(each) for each in others] == [{9}] * 7


def test_a_stream_of_ours_may_be_dropped_before_the_tensor(tensor):
    host = pinned_filled(4 * MIB, 0)
    for _ in range(8):
        sc.copy(host, tensor, sc.Stream()).wait(60)
    assert [values_in(each) for each in (host, *free_and_allocate(tensor)[:1])] == [{1}, {9}]
