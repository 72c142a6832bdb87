"""Each library's usual way of doing the headline copies, on a stream of its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from numpy.typing import NDArray

import streamcopy as sc
from streamcopy import _system
from streamcopy._tools.bench.method import OURS, Trial

Call = Callable[[], Any]


class Library(ABC):
    name: str
    stream: Any

    @abstractmethod
    def to_device(self, host: NDArray[Any]) -> Call: ...

    @abstractmethod
    def upload(self, device: Any, host: NDArray[Any]) -> Call: ...

    @abstractmethod
    def download(self, host: NDArray[Any], device: Any) -> Call: ...

    def scope(self) -> AbstractContextManager[object]:
        """Makes the stream current, in a library that has the notion."""
        return nullcontext()

    def array(self, host: NDArray[Any]) -> Any:
        with self.scope():
            device = self.to_device(host)()
            self.stream.synchronize()
        return device

    def trial(self, call: Call, expected: NDArray[Any], target: Any = None) -> Trial:
        """The bytes arrive in `target`, or without one in what `call` returns."""

        def fetch(result: Any) -> NDArray[Any]:
            return sc.to_host(result if target is None else target)

        return Trial(call, self.stream.synchronize, fetch, expected, self.scope)


class Ours(Library):
    name = OURS

    def __init__(self) -> None:
        self.stream = sc.Stream()

    def to_device(self, host: NDArray[Any]) -> Call:
        return partial(sc.to_device, host, self.stream)

    def upload(self, device: Any, host: NDArray[Any]) -> Call:
        return partial(sc.copy, device, host, self.stream)

    def download(self, host: NDArray[Any], device: Any) -> Call:
        return partial(sc.copy, host, device, self.stream)


class Rmm(Library):
    name = "RMM"

    def __init__(self) -> None:
        import rmm
        from rmm.pylibrmm.stream import Stream

        self.rmm = rmm
        self.stream = Stream()
        pool = rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), initial_pool_size=1 << 30)
        rmm.mr.set_current_device_resource(pool)

    def to_device(self, host: NDArray[Any]) -> Call:
        return partial(self.rmm.DeviceBuffer.to_device, host, self.stream)

    def upload(self, device: Any, host: NDArray[Any]) -> Call:
        return partial(device.copy_from_host, host, self.stream)

    def download(self, host: NDArray[Any], device: Any) -> Call:
        return partial(device.copy_to_host, host, self.stream)


class CuPy(Library):
    name = "CuPy"

    def __init__(self) -> None:
        import cupy

        self.cupy = cupy
        self.stream = cupy.cuda.Stream(non_blocking=True)

    def scope(self) -> Any:
        return self.stream

    def to_device(self, host: NDArray[Any]) -> Call:
        return partial(self.cupy.asarray, host)

    def upload(self, device: Any, host: NDArray[Any]) -> Call:
        return partial(device.set, host, self.stream)

    def download(self, host: NDArray[Any], device: Any) -> Call:
        return partial(device.get, self.stream, out=host)


class PyTorch(Library):
    name = "PyTorch"

    def __init__(self) -> None:
        import torch

        self.torch = torch
        self.stream = torch.cuda.Stream()

    def scope(self) -> Any:
        return self.torch.cuda.stream(self.stream)

    def _source(self, host: NDArray[Any]) -> Any:
        """Pinned memory is PyTorch's own, since a copy of ours would pay for our guard."""
        tensor = self.torch.from_numpy(host)
        return tensor.clone().pin_memory() if tensor.is_pinned() else tensor

    def to_device(self, host: NDArray[Any]) -> Call:
        return partial(self._source(host).to, "cuda", non_blocking=True)

    def upload(self, device: Any, host: NDArray[Any]) -> Call:
        return partial(device.copy_, self._source(host), non_blocking=True)

    def download(self, host: NDArray[Any], device: Any) -> Call:
        return partial(self.torch.from_numpy(host).copy_, device)

    def pin_then_to_device(self, host: NDArray[Any]) -> Call:
        tensor = self.torch.from_numpy(host)
        return lambda: tensor.pin_memory().to("cuda", non_blocking=True)


def find_peers() -> tuple[list[Library], dict[str, str]]:
    """The libraries that work here, and why each other one does not."""
    found: list[Library] = []
    absent = {}
    for kind in (Rmm, CuPy, PyTorch):
        if _system.driver().simulated:
            absent[kind.name] = "it cannot run on the simulator"
            continue
        try:
            found.append(kind())
        except Exception as error:  # Each fails in its own way without CUDA support.
            absent[kind.name] = str(error).partition("\n")[0]
    return found, absent
