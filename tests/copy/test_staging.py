"""Promises 3 to 5: when a source is read, and when a call waits."""

import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes.util import find_library
from pathlib import Path

import numpy as np
import pytest

import streamcopy as sc
from streamcopy.testing import capture, stall
from support.basics import (
    MIB,
    device_filled,
    drain,
    eventually,
    pageable_filled,
    pinned_filled,
    random_bytes,
    run_script,
    stalled_until_blocked,
    values_in,
)


@pytest.mark.parametrize("nbytes", [8, 200_000, 9 * MIB])
@pytest.mark.parametrize(
    ("make", "read", "arrives"),
    [
        (pageable_filled, "auto", 7),
        (pageable_filled, "now", 7),
        (pinned_filled, "auto", 9),
        (pinned_filled, "now", 7),
        (pinned_filled, "stream", 9),
    ],
)
def test_the_source_is_read_when_promised_and_nothing_waits(
    make, read, arrives, nbytes, any_stream
):
    source = make(nbytes, 7)
    with stall(any_stream):
        single = sc.to_device(source, any_stream, read=read)
        batched = sc.to_device_batch([source], any_stream, read=read)
        source[:] = 9
    assert values_in(single, any_stream) == values_in(batched[0], any_stream) == {arrives}


def blocks_until_the_stall_ends(stream, work, meanwhile=lambda: None):
    """The main thread goes on during `work`, so the GIL is free too."""
    thread = threading.Thread(target=work)
    with stall(stream):
        thread.start()
        thread.join(0.05)
        meanwhile()
        assert thread.is_alive()
    thread.join()


@pytest.mark.parametrize(
    "upload", [sc.copy, lambda dst, src, *more, **read: sc.copy_batch([dst], [src], *more, **read)]
)
def test_a_pageable_source_can_be_read_in_stream_order(upload, stream):
    source, device = pageable_filled(64, 7), sc.device_empty(64, stream=stream)
    blocks_until_the_stall_ends(
        stream, lambda: upload(device, source, stream, read="stream"), lambda: source.fill(9)
    )
    assert values_in(device) == {9}


@pytest.mark.parametrize("nbytes", [8, 9 * MIB])
def test_a_pageable_download_is_complete_on_return(nbytes, stream):
    device, host, seen = device_filled(nbytes, 7, stream), pageable_filled(nbytes, 0), []

    def download():
        transfer = sc.copy(host, device, stream)
        seen.extend([host.min(), transfer.done()])

    blocks_until_the_stall_ends(stream, download)
    assert seen == [7, True]


def test_a_pinned_download_is_complete_with_its_transfer(stream):
    device, host = device_filled(64, 7, stream), pinned_filled(64, 0)
    with stall(stream):
        transfer = sc.copy(host, device, stream)
        assert (transfer.done(), host.max()) == (False, 0)
    transfer.wait()
    assert host.tolist() == [7] * 64


def test_an_upload_past_the_budget_waits_in_bounded_memory(stream):
    drain(stream)
    eventually(sc.trim)
    sc.configure(staging_budget="8MiB")
    source, device = random_bytes(40 * MIB), sc.device_empty(40 * MIB, stream=stream)
    blocks_until_the_stall_ends(
        stream,
        lambda: sc.copy(device, source, stream),
        lambda: eventually(lambda: sc.stats().staging_in_use == 8 * MIB),
    )
    assert np.array_equal(sc.to_host(device), source)
    assert sc.stats().staging_bytes == 8 * MIB


def test_an_upload_that_runs_far_ahead_of_the_stream_arrives_intact(stream):
    source = random_bytes(64 * MIB + 5)[1:]
    with stall(stream, timeout=60):
        device = sc.to_device(source, stream)
    assert np.array_equal(sc.to_host(device), source)


def test_an_upload_does_not_wait_for_a_stall_that_begins_among_its_chunks(stream):
    source, device = random_bytes(128 * MIB), sc.device_empty(128 * MIB, stream=stream)
    sc.copy(device, source).wait(60)  # Pinning can wait for a stall.
    with stall(stream, timeout=60):
        sc.copy(device, source)
    with ThreadPoolExecutor(1) as pool:
        for delay_s in 0.001, 0.003, 0.02:
            drain(stream)
            copying = pool.submit(sc.copy, device, source)
            time.sleep(delay_s)
            with stall(stream, timeout=60):
                copying.result(30)
    assert np.array_equal(sc.to_host(device), source)


def test_a_stalled_stream_with_all_the_staging_memory_starves_nobody(stream, other):
    sc.configure(staging_budget="4MiB")
    source = random_bytes(4 * MIB)
    with stall(stream):
        held_up = sc.to_device(source, stream)
        assert sc.stats().staging_in_use == 4 * MIB
        assert np.array_equal(sc.to_host(sc.to_device(source, other)), source)
    assert np.array_equal(sc.to_host(held_up), source)


def test_a_full_driver_queue_blocks_without_the_gil(stream):
    source, device = pinned_filled(8, 7), sc.device_empty(8, stream=stream)
    blocks_until_the_stall_ends(
        stream, lambda: [sc.copy(device, source, stream) for _ in range(3000)]
    )
    assert values_in(device) == {7}


@pytest.mark.parametrize(("threads", "chunk"), [(1, "64KiB"), (3, "1MiB"), (8, 100_001)])
def test_any_staging_settings_give_the_same_bytes(threads, chunk, stream):
    sc.configure(staging_threads=threads, chunk_size=chunk)
    source = random_bytes(7 * MIB + 11)
    assert np.array_equal(sc.to_host(sc.to_device(source[3:], stream)), source[3:])


def test_workers_start_lazily_and_all_threads_sleep_when_idle():
    run_script(
        """
        import glob
        def switches():
            tasks = glob.glob("/proc/self/task/*")
            tasks = [task for task in tasks if open(task + "/comm").read().startswith("sc-")]
            return [open(task + "/status").read().partition("voluntary")[2] for task in tasks], [
                open(task + "/stat").read().split()[13:15] for task in tasks]
        def still():
            before = switches()
            time.sleep(0.1)
            return switches() == before
        sc.to_device(bytes(4096))
        assert sc.stats().threads == 0
        sc.to_host(sc.to_device(bytes(8 * MIB)))
        assert sc.stats().threads == 3
        eventually(still)
        """,
        STREAMCOPY_STAGING_THREADS=4,
    )


def test_workers_are_sized_from_the_cpus_that_the_process_may_use():
    code = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(sc.settings()["staging_threads"].value)
    """
    assert run_script(code) == "1"


WORKERS = """
from pathlib import Path
def workers():
    names = Path("/proc/self/task").glob("*/comm")
    return [int(each.parent.name) for each in names if each.read_text() == "sc-stage\\n"]
def upload_from_sleep():
    for _ in range(3):
        sc.to_host(sc.to_device(bytes(32 * MIB)))
        time.sleep(0.05)
"""
needs_two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")


@needs_two_cpus
@pytest.mark.skipif(not find_library("gomp"), reason="needs libgomp")
def test_the_cpus_are_the_processs_although_openmp_has_bound_this_thread():
    code = """
import ctypes
given = os.sched_getaffinity(0)
ctypes.CDLL("libgomp.so.1")
[bound] = os.sched_getaffinity(0)
upload_from_sleep()
sets = [os.sched_getaffinity(each) for each in workers()]
print(len(sets) > 0, any(bound in each for each in sets), set().union(*sets) < given, end=" ")
print(sum(map(len, sets)) == len(set().union(*sets)))
"""
    printed = run_script(WORKERS + code, OMP_PROC_BIND="true", OMP_PLACES=None)
    assert printed == "True False True True"


def test_no_openmp_runtime_is_loaded():
    code = """
upload_from_sleep()
print([each for each in open("/proc/self/maps") if "omp" in Path(each.split()[-1]).name[:8]])
"""
    assert run_script(WORKERS + code, OMP_PROC_BIND="true") == "[]"


@needs_two_cpus
def test_the_workers_keep_off_the_callers_cpu_as_it_moves():
    code = """
upload_from_sleep()
for cpu in sorted(os.sched_getaffinity(0))[:3]:
    os.sched_setaffinity(0, {cpu})
    upload_from_sleep()
    assert not any(cpu in os.sched_getaffinity(each) for each in workers())
print(len(workers()))
"""
    assert run_script(WORKERS + code, STREAMCOPY_STAGING_THREADS=2) == "1"


def test_a_worker_asks_for_short_time_slices_and_keeps_its_priority():
    code = """
os.nice(3)
upload_from_sleep()
[worker] = workers()
lines = Path(f"/proc/self/task/{worker}/sched").read_text().splitlines()
print(*[each.split()[-1] for each in lines if "se.slice" in each], end=" ")
print(os.getpriority(os.PRIO_PROCESS, worker) == os.nice(0))
"""
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    if release < (6, 12) or not Path("/proc/self/sched").exists():
        pytest.skip("this kernel has no time slices to choose, or does not show them")
    assert run_script(WORKERS + code, STREAMCOPY_STAGING_THREADS=2) == "1000000 True"


def test_trim_returns_unused_memory_only():
    run_script("""
        kept = pinned_filled(64, 7)
        sc.to_host(sc.to_device(pinned_filled(8 * MIB, 1)))
        eventually(lambda: sc.stats().pending == 0)
        assert sc.stats().staging_bytes > 0 and sc.trim()
        assert (sc.stats().staging_bytes, sc.stats().pinned_bytes) == (0, 2 * MIB)
        assert values_in(sc.to_device(kept)) == {7}
    """)


def test_workers_sleep_when_idle_and_are_not_woken_for_a_lone_small_call():
    code = """
        from pathlib import Path
        def workers():
            states = [each.read_text() for each in Path("/proc/self/task").glob("*/status")]
            return [each for each in states if "sc-stage" in each]
        def switches():
            time.sleep(0.2)
            assert all("State:\\tS" in each for each in workers())
            return [each.partition("voluntary_ctxt")[2] for each in workers()]
        sc.warm_up()
        small, large, before = random_bytes(MIB // 4), random_bytes(8 * MIB), switches()
        for _ in range(10):
            sc.to_device(small)
            time.sleep(0.002)
        after_small = switches()
        sc.to_device(large)
        print(len(before), after_small == before, switches() == before)
    """
    if not re.search(r"voluntary_ctxt_switches:\s+[1-9]", Path("/proc/self/status").read_text()):
        pytest.skip("this kernel does not count context switches")
    assert run_script(code, STREAMCOPY_STAGING_THREADS=4) == "3 True False"


def test_workers_stay_on_the_cpus_that_they_were_given():
    code = """
        allowed = set(sorted(os.sched_getaffinity(0))[:2])
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), allowed)
        for cpu in [*allowed] * 3:
            sc.to_device(random_bytes(8 * MIB))
            os.sched_setaffinity(0, {cpu})
            time.sleep(0.01)
        threads = map(int, os.listdir("/proc/self/task"))
        print(all(os.sched_getaffinity(each) <= allowed for each in threads))
    """
    assert run_script(code, STREAMCOPY_STAGING_THREADS=4) == "True"


@pytest.mark.simulator
def test_each_gpu_stages_on_its_own_numa_node():
    code = """
        far = sc.to_device(random_bytes(MIB), sc.Stream(1))
        print(simulator.knob("host_nodes"), sc.stats().staging_bytes // MIB)
        sc.to_host(far)
        sc.to_device(random_bytes(MIB), sc.Stream(0))
        print(sc.stats().staging_bytes // MIB)
    """
    assert run_script(code, STREAMCOPY_SIM_DEVICES=2).split() == ["2", "4", "8"]


def test_a_download_leaves_its_destination_alone_until_the_stream_reaches_it(stream):
    host = pageable_filled(8 * MIB, 5)
    earlier, device = device_filled(8 * MIB, 0), device_filled(8 * MIB, 7)
    with capture(stream) as graph:
        sc.copy(earlier, host, stream)
    with stalled_until_blocked(stream):
        graph.launch()
        sc.copy(host, device, stream)
    assert (values_in(earlier, stream), values_in(host)) == ({5}, {7})
