import weakref

import numpy as np
import pytest

import streamcopy as sc
from streamcopy.testing import capture, stall
from support import driver, simulator
from support.basics import MIB, drain, eventually, let_releases_run, run_script
from support.memory import Foreign


def word(value=0, dtype="u4"):
    array = sc.pinned_empty(1, dtype)
    array[0] = value
    return array


def require(feature):
    if not getattr(sc.mem_op_features(), feature):
        pytest.skip(f"this device and driver lack {feature}")


@pytest.mark.parametrize(
    ("dtype", "value"), [("u4", 2**32 - 1), ("i4", -5), ("u8", 2**64 - 1), ("i8", -(2**63))]
)
def test_a_write_has_the_width_of_its_target(dtype, value, any_stream):
    pinned, device = sc.pinned_empty(3, dtype), sc.to_device(np.zeros(1, dtype), any_stream)
    pinned[:] = 1
    ops = [sc.WriteValue(pinned[1:2], value), sc.MemoryBarrier(), sc.WriteValue(device, value)]
    sc.batch_mem_op(ops, any_stream).wait()
    assert (pinned.tolist(), sc.to_host(device).tolist()) == ([1, value, 1], [value])


def test_a_bare_address_takes_a_dtype(stream):
    target = word(2**64 - 1, "u8")
    sc.batch_mem_op([sc.WriteValue(target.ctypes.data, 7, dtype="u32")], stream).wait()
    assert target[0] == 0xFFFFFFFF00000007
    sc.batch_mem_op([sc.WriteValue(np.uint64(target.ctypes.data), 7, "u64")], stream).wait()
    assert target[0] == 7


@pytest.mark.parametrize("dtype", ["u4", "u8"])
@pytest.mark.parametrize(
    ("condition", "value", "blocks", "passes"),
    [(">=", 5, 4, 6), (">=", -2, -3, 1), ("==", 5, 6, 5), ("and", 4, 3, 6), ("nor", -2, 1, 2)],
)
def test_a_wait_holds_the_stream_until_its_condition(
    condition, value, blocks, passes, dtype, stream
):
    if condition == "nor":
        require("wait_nor")
    modulus = np.iinfo(dtype).max + 1
    flag, before, after = word(blocks % modulus, dtype), word(), word()
    wait = sc.WaitValue(flag, value % modulus, condition=condition)
    transfer = sc.batch_mem_op([sc.WriteValue(before, 1), wait, sc.WriteValue(after, 1)], stream)
    try:
        eventually(lambda: before[0] == 1)
        with pytest.raises(TimeoutError):
            transfer.wait(0.01)
        assert after[0] == 0
    finally:
        flag[0] = passes
    transfer.wait(20)
    assert after[0] == 1


def test_any_number_of_operations_run_in_order(stream):
    target = word()
    ops = [
        op for i in range(400) for op in (sc.WriteValue(target, i), sc.WaitValue(target, i, "=="))
    ]
    sc.batch_mem_op(ops, stream).wait(20)
    sc.batch_mem_op([], stream).wait(20)
    assert target[0] == 399


@pytest.mark.simulator
def test_operations_are_split_at_255(stream):
    with simulator.logged() as log:
        sc.batch_mem_op([sc.MemoryBarrier("device")] * 511, stream)
    assert log.sizes("cuStreamBatchMemOp") == [255, 255, 1]


def test_one_stream_can_signal_another_through_a_device_flag(stream, other):
    flag = sc.to_device(np.zeros(1, "u4"), stream)
    waiting = sc.batch_mem_op([sc.WaitValue(flag, 1)], stream)
    try:
        assert not waiting.done()
    finally:
        sc.batch_mem_op([sc.WriteValue(flag, 1)], other)
    waiting.wait(20)


def test_a_target_is_held(stream):
    target = word()
    watch = weakref.ref(target)
    with stall(stream):
        sc.batch_mem_op([sc.WriteValue(target, 1)], stream)
        del target
        let_releases_run()
        assert watch() is not None
    eventually(lambda: watch() is None)


def test_captured_operations_run_at_each_launch(stream):
    target = word()
    with capture(stream) as graph:
        sc.batch_mem_op([sc.WriteValue(target, 7)], stream)
    for _ in range(2):
        assert target[0] == 0
        graph.launch()
        drain(stream)
        assert target[0] == 7
        target[0] = 0


def test_a_flush_works_where_it_exists(stream):
    require("flush")
    target = word(1)
    ops = [sc.WaitValue(target, 1, flush=True), sc.FlushRemoteWrites(), sc.WriteValue(target, 2)]
    sc.batch_mem_op(ops, stream).wait(20)
    assert target[0] == 2


ATOMICS = """
    for dtype, big in (("u4", 0), ("u8", 2**40)):
        counter = sc.to_device(np.array([big + 5], dtype))
        steps = [(big + 9, "add"), (2 * big + 7, "and"), (17, "or")]
        sc.batch_mem_op([sc.AtomicReduction(counter, value, op=op) for value, op in steps])
        assert sc.to_host(counter).tolist() == [2 * big + 23]
"""


def test_atomics_on_a_13_1_simulator():
    run_script(ATOMICS, STREAMCOPY_DRIVER="sim", STREAMCOPY_SIM_VERSION=13010)


@pytest.mark.gpu
def test_atomics_on_a_gpu_that_has_them():
    require("atomic_reduction")
    run_script(ATOMICS)


@pytest.mark.parametrize(
    ("version", "attribute", "feature", "op", "needs"),
    [
        (13000, 148, "atomic_reduction", "AtomicReduction(a, 1)", "13.1 driver; this one is 13.0"),
        (13010, 148, "atomic_reduction", "AtomicReduction(a, 1)", "ATOMIC_REDUCTION_SUPPORTED"),
        (13000, 122, "wide_values", "WriteValue(b, 1)", "CAN_USE_64_BIT_STREAM_MEM_OPS"),
        (13000, 123, "wait_nor", "WaitValue(a, 1, 'nor')", "CAN_USE_STREAM_WAIT_VALUE_NOR"),
        (13000, 98, "flush", "WaitValue(a, 1, flush=True)", "CAN_FLUSH_REMOTE_WRITES"),
        (13000, 98, "flush", "FlushRemoteWrites()", "CAN_FLUSH_REMOTE_WRITES"),
    ],
)
def test_an_unsupported_operation_names_what_it_needs(version, attribute, feature, op, needs):
    code = f"""
        simulator.knob("clear_attribute", {attribute})
        a, b = pinned_filled(4, 0).view("u4"), pinned_filled(8, 0).view("u8")
        try:
            sc.batch_mem_op([sc.WriteValue(a, 1)] * 300 + [sc.{op}])
        except sc.CudaError as error:
            drain(None)
            print(a[0], sc.mem_op_features().{feature}, error)
    """
    printed = run_script(code, STREAMCOPY_DRIVER="sim", STREAMCOPY_SIM_VERSION=version)
    assert printed.startswith("0 False ops[300] is")
    assert needs in printed


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: sc.WriteValue(sc.pinned_empty(8)[1:5].view("u4"), 1), ValueError, "not aligned"),
        (lambda: sc.WriteValue(np.zeros(1, "u4"), 1), ValueError, "pageable"),
        (lambda: sc.WriteValue(read_only(word()), 1), ValueError, "read-only"),
        (lambda: sc.WriteValue(word(), 2**32), ValueError, "does not fit in 32 bits"),
        (lambda: sc.WriteValue(word(0, "i4"), 2**31), ValueError, "does not fit in int32"),
        (lambda: sc.WriteValue(word(0, "u8"), 2**64), ValueError, "from 0 to"),
        (lambda: sc.WriteValue(word(), -1), ValueError, "from 0 to"),
        (lambda: sc.WriteValue(word(), 1.0), TypeError, "integer"),
        (lambda: sc.WriteValue(word(0, "f4"), 1), TypeError, "64-bit integers"),
        (lambda: sc.WriteValue(word(0, "u2"), 1), TypeError, "64-bit integers"),
        (lambda: sc.WriteValue(sc.pinned_empty(2, "u4"), 1), ValueError, "2 elements"),
        (lambda: sc.WriteValue(word(), 1, dtype="u64"), ValueError, "32 bits"),
        (lambda: sc.WriteValue(4096, 1), TypeError, "add dtype"),
        (lambda: sc.WriteValue(0, 1, dtype="u32"), ValueError, "null"),
        (lambda: sc.WaitValue(word(), 1, condition=">"), ValueError, "condition '>'; use one of"),
        (lambda: sc.AtomicReduction(word(), 1, op="xor"), ValueError, "op 'xor'"),
        (lambda: sc.MemoryBarrier("block"), ValueError, "scope"),
        (lambda: (word(), 1), TypeError, "use WaitValue"),
    ],
)
def test_a_bad_operation_is_named_and_none_is_queued(make, error, text, stream):
    first = word()
    with pytest.raises(error, match=rf"ops\[1\] .*{text}"):
        sc.batch_mem_op([sc.WriteValue(first, 1), make()], stream)
    drain(stream)
    assert first[0] == 0


def test_managed_and_pool_memory_are_refused(stream):
    with driver.managed(4096) as address, pytest.raises(ValueError, match=r"ops\[0\] .* managed"):
        sc.batch_mem_op([sc.WriteValue(Foreign(address, (1,), "<u4"), 1)], stream)
    large = sc.device_empty(MIB, stream=stream)
    with pytest.raises(ValueError, match="stream-ordered pool"):
        sc.batch_mem_op([sc.WriteValue(large.ptr, 1, "u32")], stream)


def test_operations_are_immutable_and_go_in_a_list(stream):
    op = sc.WriteValue(word(), 1)
    with pytest.raises(AttributeError):
        op.value = 2
    with pytest.raises(TypeError, match="put it in a list"):
        sc.batch_mem_op(op, stream)


def test_a_pending_wait_deadlocks_neither_trim_nor_kernel_loading():
    run_script("""
        stream, other = sc.Stream(), sc.Stream()
        pairs = [sc.device_empty(8) for _ in range(9)], [pinned_filled(8, 7) for _ in range(9)]
        pinned_filled(8 * MIB, 0)
        with stall(stream):
            assert sc.trim() is False
            assert "memory wait is pending" in sc.warm_up()
            sc.copy_batch(*pairs, other).wait()
        drain(stream)
        assert sc.warm_up() is None and sc.trim() and values_in(pairs[0][8]) == {7}
    """)
