"""`prepare` and `prepare_rows`."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import streamcopy as sc
from streamcopy.testing import capture, stall
from support import simulator
from support.basics import (
    MIB,
    device_filled,
    drain,
    eventually,
    let_releases_run,
    pageable_filled,
    pinned_filled,
    random_bytes,
    run_script,
    values_in,
)
from support.memory import DLPackOnly, Foreign

PLACES = {
    "pageable": lambda shape: np.zeros(shape, "u1"),
    "pinned": sc.pinned_empty,
    "device": sc.device_empty,
}
each_direction = pytest.mark.parametrize(("to", "of"), [(to, of) for to in PLACES for of in PLACES])


def refill(array, seed):
    values = random_bytes(array.nbytes, seed).reshape(array.shape)
    sc.copy(array, values).wait(60)
    return values


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs PyTorch")


@pytest.mark.parametrize("nbytes", [0, 64, MIB + 3])
@each_direction
def test_each_run_copies_the_values_of_that_moment(to, of, nbytes, any_stream):
    dst, src = PLACES[to](nbytes), PLACES[of](nbytes)
    prepared = sc.prepare(dst, src)
    assert prepared.nbytes == nbytes
    for seed in range(2):
        expected = refill(src, seed)
        prepared.run(any_stream).wait(60)
        assert np.array_equal(sc.to_host(dst), expected)


@pytest.mark.parametrize("count", [0, 3, 40])
@each_direction
def test_lists_are_copied_pair_by_pair(to, of, count, stream):
    dsts, srcs = ([PLACES[place](1 + 97 * i) for i in range(count)] for place in (to, of))
    prepared = sc.prepare(dsts, tuple(srcs))
    for seed in range(2):
        expected = [refill(each, seed + i).tolist() for i, each in enumerate(srcs)]
        prepared.run(stream).wait(60)
        assert [sc.to_host(each).tolist() for each in dsts] == expected


@pytest.mark.parametrize("place", ["pageable", "pinned"])
def test_a_transposed_view_goes_through_scratch_memory_on_each_run(place, stream, other):
    host, device = PLACES[place]((1100, 1000)), sc.device_empty((1000, 1100))
    prepared = sc.prepare(device, host.T)
    for seed, on in enumerate([stream, other]):
        expected = refill(host, seed).T
        prepared.run(on).wait(60)
        assert np.array_equal(sc.to_host(device), expected)


def test_the_gaps_of_a_record_are_left_alone(stream):
    table = sc.pinned_empty(3, [("a", "u1"), ("b", "u1"), ("c", "u1")])
    table.view("u1")[:] = 1
    outer = table[["a", "c"]]
    source = pageable_filled(9, 7).view(outer.dtype)
    sc.prepare(outer, source).run(stream).wait(60)
    assert table.view("u1").tolist() == [7, 1, 7] * 3


@pytest.mark.parametrize(
    ("make", "read", "expected"),
    [(pageable_filled, "auto", 1), (pinned_filled, "auto", 2), (pinned_filled, "now", 1)],
)
def test_a_source_is_read_by_the_rules_of_read(make, read, expected, stream):
    source, device = make(64, 0), device_filled(64, 0)
    prepared = sc.prepare(device, source, read=read)
    source[:] = 1
    with stall(stream):
        prepared.run(stream)
        source[:] = 2
    assert values_in(device) == {expected}


@pytest.mark.parametrize("end", ["close", "drop"])
def test_a_queued_run_outlives_its_prepared_and_then_lets_go(end, stream, other, settled):
    sources = [pinned_filled(128, 7)[:64] for _ in range(40)]
    results = [pinned_filled(128, 0)[:64] for _ in sources]
    before, watch = sc.stats().device_in_use, weakref.ref(sources[0])
    prepared = sc.prepare(results, sources)
    del sources
    with stall(stream):
        prepared.run(stream)
        prepared.close() if end == "close" else (prepared := None)
        let_releases_run()
        reusers = [pinned_filled(128, 9) for _ in range(40)]
        reusers += [sc.to_device(bytes(40 * 24), other) for _ in range(4)]
        assert watch() is not None
    drain(stream)
    assert np.unique(results).tolist() == [7]
    del reusers
    eventually(lambda: watch() is None and sc.stats().device_in_use <= before)


def test_an_export_is_held_until_it_is_closed(stream):
    data = bytearray(64)
    with sc.prepare(sc.device_empty(64), data) as prepared:
        prepared.run(stream).wait(60)
        with pytest.raises(BufferError):
            data.clear()
    data.clear()
    prepared.close()
    assert prepared.nbytes == 64
    with pytest.raises(ValueError, match="closed; prepare the copy again"):
        prepared.run(stream)


def test_an_operand_that_holds_its_prepared_is_collected():
    holder = Foreign.over(sc.device_empty(64))
    holder.prepared, watch = sc.prepare(holder, bytes(64)), weakref.ref(holder)
    del holder
    gc.collect()
    assert watch() is None


WRAPPERS = {
    "DeviceArray": lambda array, stream: array,
    "array interface": lambda array, stream: Foreign.over(array, stream=stream.handle),
    "DLPack": lambda array, stream: DLPackOnly(array),
}


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_run_waits_for_the_producer_unless_told_not_to(wrap, waits, stream, other):
    array, result = device_filled(64, 1, other), pinned_filled(64, 0)
    prepared = sc.prepare(result, wrap(array, other))
    with stall(other):
        sc.copy(array, pinned_filled(64, 7), other)
        transfer = prepared.run(stream, wait_producer=waits)
        if not waits:
            transfer.wait(20)
    transfer.wait(20)
    assert set(result.tolist()) == {7 if waits else 1}


def test_none_is_the_first_operands_stream(stream):
    prepared = sc.prepare([device_filled(64, 0, stream)], [pinned_filled(64, 7)])
    with stall(stream):
        assert not prepared.run(wait_producer=False).done()


def test_threads_share_one(stream):
    table, results = (
        sc.to_device(random_bytes(64 * 256).reshape(64, 256)),
        sc.pinned_empty((64, 256)),
    )
    prepared = sc.prepare_rows(results, table)

    def work(rank):
        own, rows = sc.Stream(), list(range(rank, 64, 8))
        for _ in range(40):
            transfer = prepared.run(own, dst_index=rows, src_index=rows)
        transfer.wait(60)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert np.array_equal(results, sc.to_host(table))


@pytest.mark.parametrize("make", [pageable_filled, pinned_filled])
def test_a_graph_holds_a_run_and_reads_at_each_launch(make, stream):
    pool, devices = make(40 * 128, 1), [device_filled(64, 0, stream) for _ in range(40)]
    prepared = sc.prepare(devices, [pool[at : at + 64] for at in range(0, len(pool), 128)])
    with capture(stream) as graph:
        assert prepared.run(stream).captured
    pool[:] = 3
    prepared.run(stream).wait(60)
    assert values_in(devices[-1]) == {3}
    prepared.close()
    pool[:] = 7
    del pool
    let_releases_run()
    reusers = [make(40 * 128, 9) for _ in range(8)]
    graph.launch(stream)
    assert ([values_in(each, stream) for each in devices], reusers[0][0]) == ([{7}] * 40, 9)


def test_a_run_sees_that_its_source_was_registered_or_unregistered(stream):
    source, device = pageable_filled(MIB, 0), device_filled(MIB, 0, stream)
    prepared = sc.prepare(device, source)

    def arrives_if_overwritten():
        source[:] = 1
        with stall(stream):
            prepared.run(stream)
            source[:] = 2
        return values_in(device)

    with sc.register(source):
        assert (arrives_if_overwritten(), arrives_if_overwritten()) == ({2}, {2})
    assert arrives_if_overwritten() == {1}


def refused_as_moved(prepared, name, stream):
    with pytest.raises(ValueError, match=rf"memory of {name} has moved.*prepare the copy again"):
        prepared.run(stream)


@pytest.mark.parametrize("nbytes", [MIB, 60], ids=["moved", "smaller in place"])
def test_a_numpy_array_that_was_resized_is_refused(nbytes, stream):
    source, device = pageable_filled(128, 7), device_filled(64, 1, stream)
    prepared = sc.prepare([device], [source[32:96]])
    source.resize(nbytes, refcheck=False)
    refused_as_moved(prepared, r"srcs\[0\]", stream)
    assert values_in(device) == {1}


def test_an_interface_with_another_address_is_refused(stream):
    first, second = device_filled(64, 1, stream), device_filled(64, 1, stream)
    target = Foreign.over(first)
    prepared = sc.prepare(target, bytes(64))
    target.__cuda_array_interface__ = Foreign.over(second).__cuda_array_interface__
    refused_as_moved(prepared, "dst", stream)
    assert (values_in(first), values_in(second)) == ({1}, {1})


MOVES = {
    "resize_": lambda tensor: tensor.resize_(MIB),
    "share_memory_": lambda tensor: tensor.share_memory_(),
    "a freed storage": lambda tensor: tensor.untyped_storage().resize_(0),
    "a smaller storage": lambda tensor: tensor.untyped_storage().resize_(0).resize_(60),
}


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("move", MOVES)
def test_a_tensor_whose_memory_moved_is_refused(move, place, torch, stream):
    if (move, place) == ("share_memory_", "cuda"):
        pytest.skip("it does nothing to a tensor on the GPU")
    tensors = [torch.full((64,), 7, dtype=torch.uint8, device=place) for _ in range(3)]
    devices = [device_filled(64, 1, stream) for _ in tensors]
    prepared = sc.prepare(devices, tensors)
    MOVES[move](tensors[2])
    refused_as_moved(prepared, r"srcs\[2\]", stream)
    assert [values_in(each) for each in devices] == [{1}] * 3


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_tensors_memory_is_held_as_by_a_view(place, torch, stream):
    weight = torch.nn.Parameter(torch.full((64,), 7.0, device=place))
    result = sc.pinned_empty(64, "f4")
    prepared = sc.prepare(result, weight)
    weight.data = torch.zeros(64)
    reusers = [torch.full((64,), 9.0, device=place) for _ in range(8)]
    prepared.run(stream).wait(60)
    assert (set(result.tolist()), reusers[0][0]) == ({7}, 9)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_run_waits_for_the_stream_that_is_current_then(library, stream):
    module = pytest.importorskip(library, reason=f"needs {library}")
    side = module.cuda.Stream() if library == "torch" else module.cuda.Stream(non_blocking=True)
    options = {"device": "cuda"} if library == "torch" else {}
    arrays = [module.zeros(64, dtype=module.uint8, **options) for _ in range(3)]
    results = [pinned_filled(64, 1) for _ in arrays]
    prepared = sc.prepare(results, arrays)
    drain(0)
    with module.cuda.stream(side) if library == "torch" else side, stall(side):
        sc.copy(arrays[2], pinned_filled(64, 7))
        transfer = prepared.run(stream)
    transfer.wait(20)
    assert [set(each.tolist()) for each in results] == [{0}, {0}, {7}]


@pytest.mark.parametrize("index", [list, np.array, lambda rows: sc.to_device(np.array(rows))])
@pytest.mark.parametrize("place", PLACES)
def test_each_run_of_layers_takes_its_own_indices(place, index, stream):
    cache = [sc.device_empty((2, 8, 48)) for _ in range(5)]
    pool = PLACES[place]((5, 2, 6, 48))
    expected, values = (
        refill(pool, 0),
        np.stack([refill(each, 1 + i) for i, each in enumerate(cache)]),
    )
    swap = sc.prepare_rows(pool, cache, axis=2)
    assert swap.nbytes == pool.nbytes
    for pages, blocks in ([1, 5], [7, 2]), ([0], [3]), ([4, 2, 3], [1, 1, 0]):
        swap.run(stream, dst_index=index(pages), src_index=index(blocks)).wait(60)
        expected[:, :, pages] = values[:, :, blocks]
        assert np.array_equal(sc.to_host(pool), expected)


@each_direction
def test_plain_rows_take_one_index_or_none(to, of, stream):
    dst, src = PLACES[to]((600, 24)), PLACES[of]((600, 24))
    prepared, values = sc.prepare_rows(dst, src), refill(src, 0)
    order = np.random.default_rng(0).permutation(600)
    prepared.run(stream, src_index=order).wait(60)
    assert np.array_equal(sc.to_host(dst), values[order])
    prepared.run(stream).wait(60)
    assert np.array_equal(sc.to_host(dst), values)


def test_whole_layers_can_be_chosen(stream):
    layers, pool = [device_filled(8, value, stream) for value in range(4)], sc.pinned_empty((2, 8))
    sc.prepare_rows(pool, layers).run(stream, src_index=[3, 1]).wait(60)
    assert pool[:, 0].tolist() == [3, 1]


def test_a_captured_swap_reads_its_device_index_at_each_launch(stream):
    table = sc.to_device(np.arange(8, dtype="u1").repeat(16).reshape(8, 16), stream)
    result, index = sc.pinned_empty((2, 16)), sc.to_device(np.array([0, 0]), stream)
    swap = sc.prepare_rows(result, table)
    stream.synchronize()
    with capture(stream) as graph:
        swap.run(stream, src_index=index)
    swap.close()
    sc.copy(index, np.array([6, 3]), stream)
    graph.launch(stream)
    drain(stream)
    assert result[:, 0].tolist() == [6, 3]


@pytest.mark.parametrize(
    ("indices", "error", "words"),
    [
        ({"dst_index": [0, 4], "src_index": [0, 1]}, IndexError, r"dst_index\[1\] is 4"),
        ({"dst_index": [0], "src_index": [-1]}, IndexError, r"src_index\[0\] is -1"),
        ({"dst_index": [1, 1], "src_index": [2, 3]}, ValueError, "are both 1"),
        ({"dst_index": [0, 1], "src_index": [1, 2]}, ValueError, "row 1 of src overlaps row 1"),
        ({"dst_index": [0]}, ValueError, "gives 1 rows but src gives 4"),
        ({"dst_index": [0.5], "src_index": [1]}, TypeError, "dst_index"),
        ({"dst_index": [True], "src_index": [0]}, TypeError, "dst_index"),
    ],
)
def test_bad_indices_queue_nothing(indices, error, words, stream):
    values = np.arange(32, dtype="u1").reshape(4, 8)
    table = sc.to_device(values, stream)
    with pytest.raises(error, match=words):
        sc.prepare_rows(table, table).run(stream, **indices)
    assert np.array_equal(sc.to_host(table), values)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda d: sc.prepare(d, bytes(9)), ValueError, "src has 9 bytes but dst has 8"),
        (lambda d: sc.prepare(bytes(8), d), ValueError, "dst is read-only"),
        (lambda d: sc.prepare([d, d], [bytes(8)] * 2), ValueError, "overlap"),
        (lambda d: sc.prepare([d], []), ValueError, "dsts has 1 pieces but srcs has 0"),
        (lambda d: sc.prepare(d, [0] * 8), TypeError, "src is a list but dst is not"),
        (lambda d: sc.prepare([d], [range(8)]), TypeError, r"srcs\[0\] is a range"),
        (lambda d: sc.prepare(d, bytes(8), read="later"), ValueError, "read is 'later'"),
        (lambda d: sc.prepare(d, bytes(8)).run(dst_index=[0]), ValueError, "only a copy from"),
        (lambda d: sc.prepare_rows(d, bytes(8), axis=1), np.exceptions.AxisError, "axis is 1"),
        (lambda d: sc.Prepared(), TypeError, "cannot create"),
    ],
)
def test_bad_operands_are_refused(make, error, words):
    with pytest.raises(error, match=words):
        make(sc.device_empty(8))


@pytest.mark.simulator
def test_a_run_does_without_scratch_memory_that_is_not_free(stream, settled):
    host, device = sc.pinned_empty((1100, 1000)), sc.device_empty((1000, 1100), stream=stream)
    prepared, expected = sc.prepare(device, host.T), refill(host, 0).T
    eventually(sc.trim)
    with simulator.knobs(device_limit=0):
        prepared.run(stream).wait(60)
    assert np.array_equal(sc.to_host(device), expected)


@pytest.mark.simulator
def test_one_runs_on_streams_of_two_devices_in_turn():
    code = """
        streams, source = [sc.Stream(0), sc.Stream(1)], pinned_filled(40 * 128, 0)
        devices = [sc.device_empty(64, stream=streams[1]) for _ in range(40)]
        prepared = sc.prepare(devices, [source[at : at + 64] for at in range(0, 40 * 128, 128)])
        for value, stream in enumerate([*streams, None, *streams]):
            source[:] = value
            prepared.run(stream).wait(60)
            assert values_in(devices[-1]) == {value}
        print(simulator.knob("violations"))
    """
    assert run_script(code, STREAMCOPY_SIM_DEVICES=2) == "0"
