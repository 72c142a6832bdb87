"""Each function of the Python reference beside PyTorch's usual way, with odd shapes and dtypes."""

from collections import deque
from functools import partial

import numpy as np
import pytest

import streamcopy as sc
from contenders import peer
from streamcopy._system import format_size
from streamcopy._tools.bench.method import OURS, Trial
from targets import Benchmark, Target

PYTORCH = "PyTorch"


def each_of(tree, function):
    return {key: function(each) for key, each in tree.items()}


def filling(dst, copy):
    return lambda: (copy(), dst)[1]


def ways(name, host, torch):
    """Our call and PyTorch's. Each returns `host`'s values, in a tensor or in a dict of rows."""
    device, pinned = host.cuda(), host.pin_memory()
    rows = {str(i): each.clone() for i, each in enumerate(host.chunk(7))}
    device_rows = each_of(rows, torch.Tensor.cuda)

    def into(make, src, ours=sc.copy):
        mine, its = make(), make()
        return filling(mine, partial(ours, mine, src)), partial(its.copy_, src, non_blocking=True)

    def on_the_gpu(**options):
        return lambda: torch.zeros_like(device, **options)

    def transposed(like):
        return lambda: torch.zeros_like(like.mT, memory_format=torch.contiguous_format).mT

    def upload(tree):
        return each_of(tree, lambda each: each.to("cuda", non_blocking=True))

    def download(tree):
        return each_of(tree, lambda each: each.to("cpu", non_blocking=True))

    def copy_trees():
        mine, its = (each_of(device_rows, torch.zeros_like) for _ in range(2))
        return filling(mine, partial(sc.copy_tree, mine, rows)), lambda: {
            key: each.copy_(rows[key], non_blocking=True) for key, each in its.items()
        }

    def by_address(dst, src):
        sc.memcpy_async(dst.data_ptr(), src.data_ptr(), src.nbytes)

    def stash_and_restore():
        return sc.stash(device_rows).restore().result()

    def loop(batches):
        return deque(batches, 1)[0]

    def registered():
        with sc.register(host):
            return sc.to_device(host, like="torch")

    def registered_by_cuda():
        torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0)
        result = host.cuda()
        torch.cuda.cudart().cudaHostUnregister(host.data_ptr())
        return result

    def allocating(ours, theirs):
        return filling(device, ours), filling(device, theirs)

    return {
        "copy up": lambda: into(on_the_gpu(), host),
        "copy up, pinned": lambda: into(on_the_gpu(), pinned),
        "copy up, transposed": lambda: into(transposed(device), host),
        "copy up, cast": lambda: into(
            on_the_gpu(dtype=torch.float64), host, partial(sc.copy, cast=True)
        ),
        "copy down": lambda: into(partial(torch.zeros_like, host), device),
        "copy down, transposed": lambda: into(transposed(host), device),
        "copy on the device": lambda: into(on_the_gpu(), device),
        "copy on the device, transposed": lambda: into(transposed(device), device),
        "memcpy_async": lambda: into(on_the_gpu(), pinned, by_address),
        "to_device": lambda: (partial(sc.to_device, host, like="torch"), host.cuda),
        "to_host": lambda: (partial(sc.to_host, device, like="torch"), device.cpu),
        "to_device_tree": lambda: (partial(sc.to_device_tree, rows), partial(upload, rows)),
        "to_device_async": lambda: (
            lambda: sc.to_device_async(rows).result(),
            partial(upload, rows),
        ),
        "to_host_async": lambda: (
            lambda: sc.to_host_async(device_rows).result(),
            lambda: (download(device_rows), torch.cuda.synchronize())[0],
        ),
        "copy_tree": copy_trees,
        "stash and restore": lambda: (stash_and_restore, lambda: upload(download(device_rows))),
        "prefetch of 8 batches": lambda: (
            lambda: loop(sc.prefetch([rows] * 8)),
            lambda: loop(map(upload, [rows] * 8)),
        ),
        "keep_alive": lambda: allocating(
            partial(sc.keep_alive, None, device), lambda: torch.cuda.Event().record()
        ),
        "device_empty": lambda: allocating(
            partial(sc.device_empty, host.shape, "float16"), partial(torch.empty_like, device)
        ),
        "pinned_empty": lambda: allocating(
            partial(sc.pinned_empty, host.shape, "float16"),
            partial(torch.empty_like, host, pin_memory=True),
        ),
        "pinned_like": lambda: allocating(
            partial(sc.pinned_like, rows),
            partial(each_of, rows, partial(torch.empty_like, pin_memory=True)),
        ),
        "register, upload and close": lambda: (registered, registered_by_cuda),
    }[name]()


FUNCTIONS = [
    *(f"copy up{each}" for each in ("", ", pinned", ", transposed", ", cast")),
    *(f"copy {way}{each}" for way in ("down", "on the device") for each in ("", ", transposed")),
    *("memcpy_async", "to_device", "to_host", "to_device_tree", "to_device_async"),
    *("to_host_async", "copy_tree", "stash and restore", "prefetch of 8 batches", "keep_alive"),
    *("device_empty", "pinned_empty", "pinned_like", "register, upload and close"),
]


@pytest.mark.parametrize("nbytes", [4 << 10, 1 << 20, 64 << 20], ids=format_size)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function(name, nbytes, race):
    torch = peer(PYTORCH).torch
    host = torch.rand(nbytes // (2 * 11 * 13), 11, 13).half()

    def values(result):
        whole = torch.cat([*result.values()]) if isinstance(result, dict) else result
        return np.asarray(whole.cpu().half())

    trials = {
        way: Trial(call, torch.cuda.synchronize, values, host.numpy().copy())
        for way, call in zip((OURS, PYTORCH), ways(name, host, torch), strict=True)
    }
    title, target = f"{name}, {format_size(nbytes)}", Target(PYTORCH, 1)
    race(Benchmark(title, nbytes, trials.copy, target, round_seconds=0.002))
