"""Two GPUs: on the simulator, and on real ones where there are two."""

import pytest

from streamcopy import _system
from support.basics import run_script

ACROSS = """
    from support.memory import Foreign
    first, second = sc.Stream(0), sc.Stream(1)
    def round_trips():
        for nbytes in (64, MIB):
            data = random_bytes(nbytes)
            here = sc.to_device(data, first)
            there = sc.to_device(here, second)
            assert (here.device, there.device, there.__dlpack_device__()) == (0, 1, (2, 1))
            for stream in (first, second, None, 0, 2):
                sc.copy(there, bytes(nbytes), stream)
                assert values_in(there, stream) == {0}
                sc.copy(there, here, stream)
                assert np.array_equal(sc.to_host(there, stream), data)
            sc.copy_rows(there, here, second, src_index=np.arange(nbytes)[::-1])
            assert np.array_equal(sc.to_host(there), data[::-1])
            assert sc.to_device(there, 0).device == 1
    round_trips()
    if sc.can_access_peer(0, 1):
        for change in (sc.enable_peer_access, sc.disable_peer_access):
            for pair in [(0, 1), (1, 0)] * 2:
                change(*pair)
            round_trips()
    with stall(first):
        moved = sc.to_device(sc.to_device(pinned_filled(64, 7), first), second)
    assert values_in(moved) == {7} and not sc.can_access_peer(0, 0)
"""
TWO = {"STREAMCOPY_DRIVER": "sim", "STREAMCOPY_SIM_DEVICES": 2}


@pytest.mark.parametrize("peers", [0, 1])
def test_copies_cross_two_simulated_devices(peers):
    run_script(f"\n    simulator.knob('peer_access', {peers})" + ACROSS, **TWO)


@pytest.mark.gpu
def test_copies_cross_two_real_devices():
    if _system.driver().device_count < 2:
        pytest.skip("needs two GPUs")
    run_script(ACROSS)


def test_enabling_impossible_peer_access_says_that_copies_work_anyway():
    code = """
        simulator.knob("peer_access", 0)
        try:
            sc.enable_peer_access(0, 1)
        except sc.CudaError as error:
            print(error)
    """
    assert "copies between them work without peer access" in run_script(code, **TWO)


def test_the_callers_context_is_left_as_it_was():
    code = """
        from ctypes import byref, c_int, c_void_p
        from support import driver
        context, device = c_void_p(), c_int()
        driver.call("cuDevicePrimaryCtxRetain", byref(context), 1)
        driver.call("cuCtxSetCurrent", context)
        sc.to_host(sc.to_device(bytes(MIB), sc.Stream(0)))
        driver.call("cuCtxGetDevice", byref(device))
        print(device.value, sc.Stream().device, sc.device_empty(1).device)
    """
    assert run_script(code, **TWO) == "1 1 1"
