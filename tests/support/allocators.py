"""Libraries that `like` can name: the real ones, and a stand-in that works on the simulator.

`like` is the argument, `side_stream` makes a new stream current, `stream` is the current one's
handle, and `values` reads an array on that stream with no ordering of ours.
"""

import math
from contextlib import contextmanager

import numpy as np
import pytest

import streamcopy as sc
from streamcopy import _interop
from streamcopy._interop.base import Library, Maker
from support import consumers
from support.memory import Foreign


class Array(Foreign):
    """Its memory is reused as soon as it is dropped, for the stream that it was made on."""

    def __init__(self, library, shape, strides, dtype):
        self.library, self.shape, self.dtype = library, shape, dtype
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.strides = tuple(each * dtype.itemsize for each in strides)
        self.free = library.free.setdefault((library.stream, self.nbytes), [])
        self.block = self.free.pop() if self.free else sc.pinned_empty(self.nbytes or 1)
        self.address = self.block.ctypes.data

    @property
    def __cuda_array_interface__(self):
        described = Foreign(self.address, self.shape, self.dtype.str, strides=self.strides)
        return described.__cuda_array_interface__ | {"stream": self.library.stream or 1}

    def __del__(self):
        self.free.append(self.block)


class StandIn(consumers.LikeTorch, Library):
    like = "torch"

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        self.free = {}
        monkeypatch.setattr(_interop, "_ALL", (self,))
        monkeypatch.setitem(_interop.BY_NAME, "torch", self)

    def owns(self, kind):
        return kind is Array

    def has_arrays(self, on_host):
        return not on_host

    def for_current_stream(self, array):
        return sc.to_device(array, like=self.like)

    def device_maker(self, device):
        def empty(*description):
            return Array(self, *description)

        def dtype_of(dtype):
            return None if dtype.kind == "M" else dtype

        return Maker("It", dtype_of, True, None, empty, lambda array: array.address, self.stream)

    def describe(self, array):
        assert isinstance(array, Array)
        return array.address, array.strides


class Torch(consumers.Torch):
    like = "torch"

    def describe(self, tensor):
        assert (type(tensor), tensor.is_cuda) == (self.torch.Tensor, True)
        return tensor.data_ptr(), tuple(each * tensor.itemsize for each in tensor.stride())


class CuPy(consumers.CuPy):
    like = "cupy"

    def describe(self, array):
        assert type(array) is self.cupy.ndarray
        return array.data.ptr, array.strides


def read_later(library, array):
    """Queue a read of its memory on the current stream, as one of the library's kernels would."""
    seen = sc.pinned_empty(array.nbytes)
    seen[:] = 0
    sc.memcpy_async(seen.ctypes.data, library.describe(array)[0], array.nbytes, library.stream)
    return seen


def write_later(library, array, pinned):
    sc.memcpy_async(library.describe(array)[0], pinned.ctypes.data, array.nbytes, library.stream)


@contextmanager
def on_a_side_stream(library):
    """With blocks of the sizes in the tests at hand, since a first allocation can wait."""
    with library.side_stream():
        sc.to_device_batch([np.zeros(64, "u1")] * 8, like=library.like)
        sc.keep_alive(library.stream).wait(60)
        yield
        sc.keep_alive(library.stream).wait(60)


ALL = [
    pytest.param(StandIn, marks=pytest.mark.simulator),
    *(pytest.param(each, marks=pytest.mark.gpu) for each in (Torch, CuPy)),
]
