"""`copy_batch`, `copy_pointers` and `to_device_batch`."""

import mmap
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamcopy as sc
from streamcopy.testing import capture, stall
from support import driver, simulator
from support.basics import KIB, MIB, drain, pinned_filled, random_bytes, run_script, values_in
from support.memory import KINDS, Memory

SIZES = st.one_of(st.integers(0, 70), st.sampled_from([512, 4096, 4097, 70_001, 300_000]))
GAPS = st.sampled_from([0, 0, 1, 2, 4, 8, 16, 19])
PIECES = st.lists(
    st.tuples(st.sampled_from(KINDS), st.sampled_from(KINDS), SIZES, GAPS, GAPS), max_size=12
)


@given(
    PIECES,
    st.sampled_from([None, True, False]),
    st.sampled_from(["created", "legacy", "capturing", "no batch call"]),
    st.booleans(),
)
def test_mixed_pieces_arrive_and_their_neighbours_are_untouched(pieces, use_kernel, setting, bare):
    sc.configure(use_batch=setting != "no batch call")
    stream = 0 if setting == "legacy" else sc.Stream()
    if use_kernel:  # It reaches pageable memory only through staging.
        pieces = [each for each in pieces if "pageable" not in each[:2]]
    room = sum(each[2] + 19 for each in pieces) + 16
    dsts = {kind: Memory(kind, random_bytes(room, 1), stream) for kind in KINDS}
    srcs = {kind: Memory(kind, random_bytes(room, 2), stream) for kind in KINDS}
    table, to, of = [], 0, 0
    for dst_kind, src_kind, nbytes, dst_gap, src_gap in pieces:
        to, of = to + dst_gap, of + src_gap
        table.append((dsts[dst_kind], to, srcs[src_kind], of, nbytes))
        dsts[dst_kind].model[to : to + nbytes] = srcs[src_kind].model[of : of + nbytes]
        to, of = to + nbytes, of + nbytes
    with capture(stream) if setting == "capturing" else nullcontext() as graph:
        if bare:
            columns = [
                [d.address + i for d, i, *_ in table],
                [s.address + j for _, _, s, j, _ in table],
            ]
            sc.copy_pointers(*columns, [row[4] for row in table], stream, use_kernel=use_kernel)
        else:
            targets = [dst.bytes_at(i, nbytes) for dst, i, _, _, nbytes in table]
            sources = [src.bytes_at(j, nbytes) for _, _, src, j, nbytes in table]
            sc.copy_batch(targets, sources, stream, use_kernel=use_kernel)
    if graph:
        graph.launch()
    for each in dsts.values():
        each.check()


@pytest.mark.parametrize(("dst_kind", "src_kind"), [("device", "pinned"), ("pinned", "device")])
def test_the_kernel_is_right_at_every_pair_of_alignments(dst_kind, src_kind, stream):
    cases = [(i, j, n) for i in range(16) for j in range(16) for n in (1, 15, 33, 2100)]
    dst = Memory(dst_kind, random_bytes(len(cases) * 2176, 1), stream)
    src = Memory(src_kind, random_bytes(len(cases) * 2176, 2), stream)
    to, of, sizes = np.array(cases).T + np.outer([2176, 2176, 0], np.arange(len(cases)))
    sc.copy_pointers(dst.address + to, src.address + of, sizes, stream, use_kernel=True)
    for i, j, nbytes in zip(to, of, sizes, strict=True):
        dst.model[i : i + nbytes] = src.model[j : j + nbytes]
    dst.check()


class Scatter:
    """Pinned pieces that go to the device in reverse order."""

    def __init__(self, count, nbytes, stream, kind="pinned"):
        self.src = Memory(kind, random_bytes(count * nbytes).reshape(count, nbytes), stream)
        self.dst = Memory("device", np.zeros((count, nbytes), np.uint8), stream)
        self.dst.model[:] = self.src.model[::-1]
        offsets = np.arange(count) * nbytes
        self.table = (self.dst.address + offsets, self.src.address + offsets[::-1], nbytes, stream)


@pytest.mark.parametrize(
    ("count", "nbytes", "use_kernel", "legacy", "api"),
    [
        (100, 4 * KIB, None, False, "kernel"),
        (100, 4 * KIB, None, True, "kernel"),
        (100, 4 * KIB, False, False, "memcpy_batch_async"),
        (100, 4 * KIB, False, True, "memcpy_async"),
        (2, 4 * KIB, None, False, "memcpy_batch_async"),
        (2, 4 * KIB, True, False, "kernel"),
        (16, 70_001, True, False, "kernel"),
        (17, 70_001, True, False, "kernel"),
        (4, 128 * KIB, None, False, "memcpy_batch_async"),
        (32, 128 * KIB, None, False, "kernel"),
        (8, MIB, None, False, "memcpy_batch_async"),
        (0, 8, None, False, "none"),
    ],
)
def test_the_route_follows_count_size_and_wish(count, nbytes, use_kernel, legacy, api, stream):
    job = Scatter(count, nbytes, 0 if legacy else stream)
    assert sc.explain_pointers(*job.table, use_kernel=use_kernel).api == api
    assert not sc.to_host(job.dst.real).any()
    sc.copy_pointers(*job.table, use_kernel=use_kernel)
    job.dst.check()


@pytest.mark.parametrize("position", [64, 100, 127, 199])
@pytest.mark.parametrize("odd_one", ["empty", "pageable", "long", "off the end"])
def test_one_odd_piece_in_a_long_table_is_noticed(odd_one, position, stream):
    job = Scatter(200, 8192, stream)
    to, of, sizes = job.table[0], job.table[1], np.full(200, 1000)
    job.dst.model[:, 1000:] = 0
    if odd_one == "empty":
        sizes[position] = job.dst.model[position] = 0
    elif odd_one == "pageable":
        other = job.dst.model[position, :1000] = random_bytes(1000, 5)
        of[position] = other.ctypes.data
    elif odd_one == "long":
        sizes[position], job.dst.model[position] = 8192, job.src.model[199 - position]
    else:
        sizes[position] = 1 << 40
        with pytest.raises(ValueError, match=rf"dst_ptrs\[{position}\] has {1 << 40} bytes"):
            sc.copy_pointers(to, of, sizes, stream)
        return
    assert sc.explain_pointers(to, of, sizes, stream).staged == (odd_one == "pageable")
    sc.copy_pointers(to, of, sizes, stream)
    job.dst.check()


def test_pageable_pieces_are_packed_and_do_not_wait(stream):
    job = Scatter(300, 5000, stream, "pageable")
    assert sc.explain_pointers(*job.table).staged
    with stall(stream):
        sc.copy_pointers(*job.table)
        job.src.real[:] = 0
    job.dst.check()


@pytest.mark.parametrize("use_kernel", [True, False])
def test_the_table_may_be_reused_at_once(use_kernel, stream):
    job = Scatter(50, 64, stream)
    with stall(stream):
        sc.copy_pointers(*job.table, use_kernel=use_kernel)
        job.table[0][:] = job.table[1][:] = 0
    job.dst.check()


@pytest.mark.parametrize(
    ("most", "nbytes", "fewest"),
    [
        (None, 64, 4),
        (None, 16 << 10, 4),
        (None, 64 << 10, 16),
        (None, 256 << 10, 64),
        ("4MiB", 64 << 10, 16),
        ("4MiB", 512 << 10, 64),
    ],
)
def test_larger_uploads_need_more_pieces_to_take_the_kernel(most, nbytes, fewest, stream):
    sc.configure(upload_kernel_max_size=most)
    device, host = sc.device_empty((fewest, nbytes)), sc.pinned_empty((fewest, nbytes))

    def takes_the_kernel(count):
        rows = np.arange(count)
        plan = sc.explain_rows(device, host, stream, dst_index=rows, src_index=rows[::-1])
        return plan.api == "kernel"

    assert (takes_the_kernel(fewest - 1), takes_the_kernel(fewest)) == (False, True)


def test_a_million_pieces_work(stream):
    job = Scatter(1_000_000, 8, stream)
    sc.copy_pointers(*job.table)
    job.dst.check()


def test_the_kernel_uses_the_device_address_of_registered_memory(stream):
    host = np.frombuffer(mmap.mmap(-1, 8192), np.uint8)
    host[:] = 7
    devices = [sc.device_empty(100, stream=stream) for _ in range(8)]
    with driver.registered(host):
        sc.copy_batch(devices, [host[i * 200 :][:100] for i in range(8)], use_kernel=True).wait()
    assert [values_in(each) for each in devices] == [{7}] * 8


def test_insisting_on_the_kernel_raises_where_it_cannot_reach(stream):
    device = sc.device_empty(8, stream=stream)
    with capture(stream), pytest.raises(ValueError, match=r"cannot reach srcs\[0\]"):
        sc.copy_batch([device], [bytes(8)], stream, use_kernel=True)


def test_to_device_batch_makes_aligned_arrays_in_one_allocation(stream):
    pinned = pinned_filled(300, 7)
    sources = [
        np.arange(6.0).reshape(2, 3).T,
        b"",
        pinned,
        np.int16(5),
        sc.to_device(b"ab", stream),
    ]
    arrays = sc.to_device_batch(iter(sources), stream)
    assert [each.ptr and each.ptr - arrays[0].ptr for each in arrays] == [0, 0, 256, 768, 1024]
    assert arrays[0].ptr % 256 == 0
    assert [sc.to_host(each).tolist() for each in arrays] == [
        [[0, 3], [1, 4], [2, 5]],
        [],
        [7] * 300,
        5,
        [97, 98],
    ]
    assert sc.to_device_batch([], stream) == []


def test_one_array_of_a_batch_keeps_the_allocation(stream):
    last = sc.to_device_batch([bytes([i]) * 100 for i in range(8)], stream)[-1]
    drain(stream)
    reusers = sc.to_device_batch([b"\xff" * 100] * 8, stream)
    assert (values_in(last), values_in(reusers[-1])) == ({7}, {255})


@pytest.mark.simulator
class TestDriverCalls:
    def test_to_device_batch_is_one_transfer(self, stream):
        with simulator.logged() as log:
            sc.to_device_batch([bytes(100 + i) for i in range(50)], stream)
        assert (log.queued(), log.sizes("piece")) == ({"cuMemcpyBatchAsync"}, [49 * 256 + 149])

    def test_pieces_are_dropped_merged_and_flagged_by_size(self, stream):
        job = Scatter(1, MIB, stream)
        offsets = np.array([0, 100, 500, 1000, 200_000])
        sizes = [100, 50, 0, 131072, 131073]
        with simulator.logged() as log:
            table = (job.dst.address + offsets, job.src.address + offsets, sizes)
            sc.copy_pointers(*table, stream, use_kernel=False).wait()
        pieces = [(size, flags) for name, size, flags in log if name == "piece"]
        assert pieces == [(150, 1), (131072, 1), (131073, 0)]

    def test_a_large_batch_is_split_and_memory_is_looked_up_once(self, stream):
        job = Scatter(20_000, 8, stream)
        with simulator.logged() as log:
            sc.copy_pointers(*job.table, use_kernel=False)
        assert log.sizes("cuMemcpyBatchAsync") == [8192, 8192, 3616]
        assert len(log.sizes("cuPointerGetAttributes")) == 2
        job.dst.check()

    def test_host_traffic_takes_one_launch_of_few_blocks(self, stream):
        job = Scatter(2000, 64, stream)
        with simulator.logged() as log:
            sc.copy_pointers(*job.table).wait()
        assert (log.queued(), log.sizes("cuLaunchKernel")) == ({"cuLaunchKernel"}, [16])

    def test_an_old_driver_declines_the_kernel_and_says_why(self):
        code = """
            pairs = [sc.device_empty(8) for _ in range(9)], [pinned_filled(8, 7) for _ in range(9)]
            sc.copy_batch(*pairs)
            print(sc.warm_up(), sc.explain_batch(*pairs).api, values_in(pairs[0][8]))
            try:
                sc.copy_batch(*pairs, use_kernel=True)
            except sc.CudaError as error:
                print(error.name)
        """
        assert run_script(code, STREAMCOPY_SIM_VERSION=12040).splitlines() == [
            "the kernel needs a CUDA 12.8 or later driver memcpy_async {7}",
            "CUDA_ERROR_NOT_SUPPORTED",
        ]
