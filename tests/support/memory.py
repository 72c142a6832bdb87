"""Memory of each kind, and objects that speak one protocol each."""

import numpy as np

import streamcopy as sc

KINDS = ("pageable", "pinned", "device")


class Foreign:
    """A device array from a library that has only `__cuda_array_interface__`."""

    def __init__(self, address, shape, typestr="|u1", *, owner=None, read_only=False, **extra):
        self.owner = owner
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": typestr,
            "data": (address, read_only),
            **extra,
        }

    @classmethod
    def over(cls, array, **extra):
        return cls(array.ptr, array.shape, array.dtype.str, owner=array, **extra)


class DLPackOnly:
    def __init__(self, array):
        self.array = array
        self.streams = []

    def __dlpack__(self, *, stream=None, **options):
        self.streams.append(stream)
        return self.array.__dlpack__(stream=stream, **options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class LegacyDLPack(DLPackOnly):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


class Memory:
    """Memory of one kind, beside a NumPy model of what it should hold."""

    def __init__(self, kind, values, stream):
        self.kind, self.stream, self.model = kind, stream, values.copy()
        if kind == "device":
            self.real = sc.to_device(values, stream)
            self.address = self.real.ptr
            sc.keep_alive(stream).wait()
        else:
            make = sc.pinned_empty if kind == "pinned" else np.empty
            self.real = make(values.shape, values.dtype)
            self.real[...] = values
            self.address = self.real.ctypes.data

    def view(self, select):
        """The operand that `select` picks, as it would from a NumPy array."""
        if self.kind != "device":
            return select(self.real)
        part = select(self.model)
        address = self.address + part.ctypes.data - self.model.ctypes.data
        return Foreign(address, part.shape, part.dtype.str, owner=self.real, strides=part.strides)

    def bytes_at(self, offset, nbytes):
        return self.view(lambda whole: whole[offset : offset + nbytes])

    def check(self):
        np.testing.assert_array_equal(sc.to_host(self.real, self.stream), self.model)
