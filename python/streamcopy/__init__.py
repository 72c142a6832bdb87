"""Lifetime-safe asynchronous copies for CUDA. Importing it loads neither the driver nor NumPy."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from streamcopy._config.settings import Setting, configure, settings
from streamcopy._core import (
    DeviceArray,
    Prepared,
    Registration,
    Stream,
    Transfer,
    add_rows,
    batch_mem_op,
    can_access_peer,
    copy,
    copy_batch,
    copy_pointers,
    copy_rows,
    device_empty,
    disable_peer_access,
    enable_peer_access,
    explain,
    explain_add,
    explain_batch,
    explain_pointers,
    explain_rows,
    host_fence,
    keep_alive,
    memcpy_async,
    pinned_empty,
    prepare_rows,
    register,
    to_device,
    to_device_batch,
    to_host,
    trim,
    warm_up,
)
from streamcopy._mem_ops import (
    AtomicReduction,
    FlushRemoteWrites,
    MemOpFeatures,
    MemoryBarrier,
    WaitValue,
    WriteValue,
    mem_op_features,
)
from streamcopy._system import Stats, stats
from streamcopy._types import CudaError, Plan

__version__ = "0.4.0"

__all__ = [
    "AtomicReduction",
    "CudaError",
    "DeviceArray",
    "Download",
    "FlushRemoteWrites",
    "MemOpFeatures",
    "MemoryBarrier",
    "Plan",
    "Prefetcher",
    "Prepared",
    "Registration",
    "Setting",
    "Stash",
    "Stats",
    "Stream",
    "Transfer",
    "Upload",
    "WaitValue",
    "WriteValue",
    "add_rows",
    "batch_mem_op",
    "can_access_peer",
    "configure",
    "copy",
    "copy_batch",
    "copy_pointers",
    "copy_rows",
    "copy_tree",
    "device_empty",
    "disable_peer_access",
    "enable_peer_access",
    "explain",
    "explain_add",
    "explain_batch",
    "explain_pointers",
    "explain_rows",
    "host_fence",
    "keep_alive",
    "mem_op_features",
    "memcpy_async",
    "pinned_empty",
    "pinned_like",
    "prefetch",
    "prepare",
    "prepare_rows",
    "register",
    "settings",
    "stash",
    "stats",
    "to_device",
    "to_device_async",
    "to_device_batch",
    "to_device_tree",
    "to_host",
    "to_host_async",
    "trim",
    "tune",
    "warm_up",
]

_LOADED_ON_USE = {
    "Download": "_tree.pending",
    "Prefetcher": "_prefetch.prefetcher",
    "Stash": "_tree.stash",
    "Upload": "_tree.pending",
    "copy_tree": "_tree.calls",
    "pinned_like": "_tree.calls",
    "prefetch": "_prefetch.prefetcher",
    "prepare": "_tree.calls",
    "stash": "_tree.stash",
    "to_device_async": "_tree.calls",
    "to_device_tree": "_tree.calls",
    "to_host_async": "_tree.calls",
    "tune": "_tools.tuner",
}

if TYPE_CHECKING:
    from streamcopy._prefetch.prefetcher import Prefetcher, prefetch
    from streamcopy._tools.tuner import tune
    from streamcopy._tree.calls import (
        copy_tree,
        pinned_like,
        prepare,
        to_device_async,
        to_device_tree,
        to_host_async,
    )
    from streamcopy._tree.pending import Download, Upload
    from streamcopy._tree.stash import Stash, stash
else:

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

    def __getattr__(name: str) -> object:
        if name in _LOADED_ON_USE:
            found = getattr(_import_module(f"streamcopy.{_LOADED_ON_USE[name]}"), name)
            return globals().setdefault(name, found)
        if name in ("rmm", "testing", "torch"):
            return _import_module(f"streamcopy.{name}")
        raise AttributeError(f"module 'streamcopy' has no attribute {name!r}")
