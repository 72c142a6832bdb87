"""Import, exit, fork and Ctrl-C. `run_script` insists on status 0 and no noise."""

import pytest

from support.basics import run, run_script


def test_import_loads_neither_the_driver_nor_numpy():
    code = (
        "import sys, threading, streamcopy; maps = open('/proc/self/maps').read();"
        "print('numpy' in sys.modules, 'libcuda' in maps, '_sim' in maps, threading.active_count())"
    )
    assert run("-c", code).stdout == "False False False 1\n"


EXITS = {
    "copies pending": """
        stream = sc.Stream()
        kept = [sc.to_device(pinned_filled(MIB, 1), stream) for _ in range(200)]
    """,
    "a wait pending": """
        stream, flag = sc.Stream(), sc.pinned_empty(1, "u4")
        flag[0] = 0
        sc.batch_mem_op([sc.WaitValue(flag, 1)], stream)
        kept = sc.to_device(bytes(MIB), stream)
        kept.ptr
    """,
    "waits pending on per-thread streams": """
        flag, queued = pinned_filled(4, 0).view("u4"), threading.Event()
        def wait():
            sc.batch_mem_op([sc.WaitValue(flag, 1)], 2)
            queued.set()
        threading.Thread(target=wait, daemon=True).start()
        queued.wait()
        wait()
        import signal
        signal.alarm(9)  # A thread gives up on its stream after 10 s; exit must not try.
    """,
    "an open stall": """
        stream = sc.Stream()
        held = stall(stream)
        held.__enter__()
        sc.to_device(bytearray(64), stream)
    """,
    "a live graph": """
        stream = sc.Stream()
        with capture(stream) as graph:
            kept = sc.to_device(pinned_filled(64, 1), stream)
        graph.launch(stream)
        capsule = kept.__dlpack__()
    """,
    "daemon threads mid-copy": """
        class Slow:
            @property
            def __cuda_array_interface__(self):
                time.sleep(0.001)
                return shared.__cuda_array_interface__
        def forever(source):
            stream = sc.Stream()
            while True:
                sc.to_host(sc.to_device(source, stream))
                started.release()
        shared, started = sc.device_empty(64), threading.Semaphore(0)
        for source in (bytes(8), bytes(8 * MIB), bytearray(MIB), Slow()):
            threading.Thread(target=forever, args=[source], daemon=True).start()
        for _ in range(50):
            started.acquire()
    """,
    "first use in an exit handler": """
        import atexit
        atexit.register(lambda: sc.to_host(sc.to_device(bytes(MIB))))
    """,
    "use after our own exit handler": """
        import atexit
        atexit.register(lambda: sc.to_host(sc.to_device(bytes(MIB))))
        sc.to_device(b"a")
    """,
}


@pytest.mark.parametrize("code", EXITS.values(), ids=EXITS)
def test_exit_is_clean(code):
    for _ in range(3):
        assert run_script(code) == ""


def test_import_and_then_fork_works():
    code = """
        if os.fork() == 0:
            print(values_in(sc.to_device(pageable_filled(MIB, 7))))
            sys.exit()
        assert os.wait()[1] == 0
        print(values_in(sc.to_device(pageable_filled(MIB, 8))))
    """
    assert run_script(code, PYTHONWARNINGS="ignore").split() == ["{7}", "{8}"]


def test_a_child_forked_after_first_use_gets_an_error_and_exits_cleanly():
    code = """
        stream = sc.Stream()
        with stall(stream):
            device = sc.to_device(pageable_filled(MIB, 7), stream)
            transfer = sc.keep_alive(stream, device.ptr)
            if os.fork() == 0:
                for call in (lambda: sc.to_host(device), lambda: sc.pinned_empty(1), transfer.wait):
                    try:
                        call()
                    except sc.CudaError as error:
                        print("spawn" in str(error))
                sys.exit()
            assert os.wait()[1] == 0
        print(values_in(device))
    """
    assert run_script(code, PYTHONWARNINGS="ignore").split() == ["True"] * 3 + ["{7}"]


@pytest.mark.parametrize(
    "call",
    [
        "sc.keep_alive(stream).wait()",
        "stream.synchronize()",
        "sc.to_host(device, stream)",
        "sc.copy(device, source, stream)",
        "sc.copy_batch([device], [source], stream)",
    ],
)
def test_ctrl_c_interrupts_and_leaves_the_library_usable(call):
    code = f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sc.configure(staging_budget="4MiB")
        stream, source = sc.Stream(), pageable_filled(32 * MIB, 7)
        device = sc.device_empty(32 * MIB, stream=stream)
        with stall(stream):
            try:
                threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
                {call}
            except KeyboardInterrupt:
                print("interrupted")
        sc.copy(device, source, stream)
        print(values_in(device))
        eventually(lambda: sc.stats().pending == sc.stats().staging_in_use == 0)
    """
    assert run_script(code).split() == ["interrupted", "{7}"]


def test_first_use_after_the_main_thread_has_ended_still_releases():
    code = """
        def work():
            threading.main_thread().join()
            source = pinned_filled(64, 7)
            watch = weakref.ref(source)
            sc.to_device(source, sc.Stream())
            del source
            eventually(lambda: watch() is None)
            print("released")
        threading.Thread(target=work).start()
    """
    assert run_script(code) == "released"


LONG_CALLS = {
    "copy_rows": "sc.copy_rows(device, host, stream, dst_index=order, src_index=order)",
    "copy_pointers": "sc.copy_pointers(to, of, 4, stream, keep=(device, host))",
}


@pytest.mark.parametrize("call", LONG_CALLS.values(), ids=LONG_CALLS)
def test_ctrl_c_stops_a_call_of_ten_million_rows_before_its_end(call):
    code = f"""
        import signal
        count, stream = 10_000_000, sc.Stream()
        host, order = np.ones(count, "u4"), np.arange(count)[::-1].copy()
        device = sc.to_device(np.zeros(count, "u4"), stream)
        to, of = device.ptr + 4 * order, host.ctypes.data + 4 * order
        sc.copy_pointers(to[:0], of[:0], 4, stream)  # Or the signal would land in an import.
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            {call}
        except KeyboardInterrupt:
            print(values_in(device))
    """
    assert run_script(code) in ("{0}", "{0, 1}")
