"""`stash(on="device")`."""

import numpy as np
import pytest

import streamcopy as sc
from streamcopy.testing import stall
from support.basics import MIB, drain, eventually, run_script
from support.memory import KINDS, Memory
from support.weights import bits_of, weights


def on_the_device(tree, stream=None):
    return sc.stash(tree, stream, compress=True, on="device")


def test_it_shrinks_takes_no_host_memory_and_gives_its_own_back(settled):
    tree = {"w": weights((300, 401), "bfloat16"), "steps": np.arange(7), "name": "mine"}
    source = sc.to_device_tree(tree)
    before = sc.stats().device_in_use
    (kept := on_the_device(source)).wait(60)
    assert (kept.nbytes, kept.host_nbytes) == (240656, 0)
    eventually(lambda: 0.68 < (sc.stats().device_in_use - before) / kept.nbytes < 0.73)
    assert repr(kept).endswith("on the device>")
    found = sc.to_host_async(kept.restore().result()).result(60)
    assert [bits_of(found[each]) for each in ("w", "steps")] == [
        bits_of(tree[each]) for each in ("w", "steps")
    ]
    kept.close()
    eventually(lambda: sc.stats().device_in_use <= before)


@pytest.mark.parametrize("kind", KINDS)
def test_views_of_any_memory_go_in_and_come_out(kind, stream):
    def view(each):
        return each[:120, 5:305]

    source = Memory(kind, weights((130, 310), "float32"), stream)
    target = Memory(kind, np.zeros((130, 310), "f4"), stream)
    on_the_device([source.view(view)], stream).restore(out=[target.view(view)]).result()
    view(target.model)[...] = view(source.model)
    target.check()


@pytest.mark.gpu
@pytest.mark.parametrize("strided", [False, True])
def test_several_chunks(strided):
    values = np.resize(weights(MIB + 3, "bfloat16"), (6400, 8192))
    out = sc.pinned_empty(values.shape[::-1], "bfloat16").T if strided else sc.to_device(0 * values)
    assert bits_of(on_the_device(values).restore(out=out).result()) == values.tobytes()


def test_a_dropped_one_lasts_until_its_restore_has_run(upload_stream):
    values = weights(40_000, "bfloat16")
    kept, out = on_the_device(values), sc.to_device(0 * values)
    drain(0)
    with stall(upload_stream):
        upload = kept.restore(out=out)
        del kept
        reusers = [sc.to_device(np.zeros(nbytes, "u1")) for nbytes in range(55_000, 65_000, 500)]
    assert bits_of(upload.result()) == values.tobytes()
    assert not any(sc.to_host(each).any() for each in reusers)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"on": "device"}, ValueError, "turn compress on"),
        ({"on": "gpu", "compress": True}, ValueError, "one of 'host', 'device'"),
    ],
)
def test_bad_arguments_are_refused(options, error, text):
    with pytest.raises(error, match=text):
        sc.stash(np.ones(4), **options)


def test_more_than_the_device_holds_is_refused_at_once():
    with pytest.raises(MemoryError, match="the device has room for"):
        on_the_device(np.broadcast_to(np.float32(1), 1 << 44))


def test_another_device_cannot_restore_it():
    script = """
        arrays = sc.stash(np.ones(4), compress=True, on="device")._arrays
        try:
            arrays.restore_bytes(other := sc.Stream(1), [sc.device_empty(32, stream=other)])
        except ValueError as error:
            print(error)
    """
    found = run_script(script, STREAMCOPY_DRIVER="sim", STREAMCOPY_SIM_DEVICES=2)
    assert "is on device 0 but the stream is on device 1" in found
