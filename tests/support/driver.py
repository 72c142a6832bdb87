"""Direct driver calls, standing in for another CUDA library. They work on the simulator too."""

import ctypes
import functools
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p

from streamcopy import _system
from support import simulator

VERSIONS = {
    "cuStreamBeginCapture": 10010,
    "cuStreamGetCaptureInfo": 11030,
    "cuGreenCtxCreate": 12040,
    "cuCtxFromGreenCtx": 12040,
}


@functools.cache
def _function(name):
    address = c_void_p()
    ctypes.CDLL(_system.driver().library).cuGetProcAddress_v2(
        name.encode(), byref(address), VERSIONS.get(name, 12000), c_uint64(1), None
    )
    return ctypes.CFUNCTYPE(ctypes.c_int)(address.value)


def call(name, *arguments):
    assert _function(name)(*arguments) == 0, name


def _make(name, *arguments):
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle.value


def synchronize_holding_the_gil(handle):
    address = ctypes.cast(_function("cuStreamSynchronize"), c_void_p).value
    assert ctypes.PYFUNCTYPE(ctypes.c_int, c_void_p)(address)(handle) == 0


@contextmanager
def primary_context():
    call("cuCtxPushCurrent", c_void_p(_make("cuDevicePrimaryCtxRetain", 0)))
    try:
        yield
    finally:
        _make("cuCtxPopCurrent")


def create_stream(blocking=False):
    return _make("cuStreamCreate", c_uint(not blocking))


def destroy_stream(handle):
    call("cuStreamDestroy", c_void_p(handle))


def wait_for(waiter, producer):
    event = c_void_p(_make("cuEventCreate", c_uint(2)))
    call("cuEventRecord", event, c_void_p(producer.handle))
    call("cuStreamWaitEvent", c_void_p(waiter.handle), event, c_uint(0))
    call("cuEventDestroy", event)


@contextmanager
def registered(array):
    with simulator.with_second_addresses():
        call("cuMemHostRegister", c_void_p(array.ctypes.data), c_size_t(array.nbytes), c_uint(3))
    try:
        yield array
    finally:
        call("cuMemHostUnregister", c_void_p(array.ctypes.data))


@contextmanager
def managed(nbytes):
    address = _make("cuMemAllocManaged", c_size_t(nbytes), c_uint(1))
    try:
        yield address
    finally:
        call("cuMemFree", c_void_p(address))


def is_pinned(address):
    """By the driver's own answer."""
    memory_type, kind = c_uint(2), c_uint()
    with primary_context():
        answers = byref(c_void_p(ctypes.addressof(kind)))
        call("cuPointerGetAttributes", 1, byref(memory_type), answers, c_uint64(address))
    return kind.value == 1
