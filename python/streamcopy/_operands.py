"""The rarer ways of reading an operand, and each library's quirks. The bindings call these."""

import array
import operator
import os
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_DLPACK_DEVICE_TYPES = (2, 13)
_NO_ORDERING = -1


def _library(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _is_jax(kind: type) -> bool:
    return _library(kind) in ("jax", "jaxlib")


def _is_torch(kind: type) -> bool:
    return "torch" in sys.modules and issubclass(kind, sys.modules["torch"].Tensor)


def protocol_for(kind: type) -> tuple[object, bool]:
    """The way in, and whether holding the object holds all that an export would.

    The way in is a capsule with DLPack's C functions, the two functions that
    `operand::read_attributes` takes, True to try the array interface, or False.
    """
    cupy = sys.modules.get("cupy")
    zero_is_legacy = os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0") == "0"
    if cupy and kind is cupy.ndarray and zero_is_legacy:
        # Its array interface costs a quarter of a small copy.
        attributes = operator.attrgetter("data.ptr", "shape", "dtype", "strides")
        return (attributes, cupy.cuda.get_current_stream), False
    if _is_jax(kind):  # Its array interface has no stream, and blocks the host instead.
        return False, False
    # An older PyTorch's array interface has no stream either, and refuses `requires_grad`.
    return getattr(kind, "__dlpack_c_exchange_api__", None) or not _is_torch(kind), _is_torch(kind)


def export(thing: Any, name: str, stream: int, ordered: bool) -> tuple[object, bool]:
    """Return a NumPy array or a DLPack capsule, and whether to treat it as read-only."""
    if isinstance(thing, np.ndarray):
        if "numpy.ma" in sys.modules and isinstance(thing, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array; copy its data and its mask apart")
        return thing, False
    if isinstance(thing, np.generic):
        return np.asarray(thing), True
    if hasattr(thing, "__dlpack__") and not isinstance(thing, type):
        immutable = _is_jax(type(thing)) or _library(type(thing)) == "pyarrow"
        return _capsule(thing, name, stream, ordered), immutable
    return _from_buffer(thing, name), False


def _capsule(thing: Any, name: str, stream: int, ordered: bool) -> object:
    if _is_torch(type(thing)):
        refuse_lazy_view(thing, name)
        thing = thing.detach()
    consumer: int | None = None
    if thing.__dlpack_device__()[0] in _DLPACK_DEVICE_TYPES:
        # JAX would take the -1 for a stream handle.
        consumer = stream if ordered else None if _is_jax(type(thing)) else _NO_ORDERING
    try:
        try:
            return thing.__dlpack__(stream=consumer, max_version=(1, 1))
        except TypeError:
            return thing.__dlpack__(stream=consumer)
    except (BufferError, TypeError) as error:
        raise TypeError(f"{name} cannot be exported through DLPack: {error}") from error


def _from_buffer(thing: Any, name: str) -> NDArray[Any]:
    try:
        view = memoryview(thing)
    except TypeError:
        raise TypeError(
            f"{name} is a {type(thing).__name__}; pass an object with the buffer protocol, "
            "DLPack or __cuda_array_interface__"
        ) from None
    try:
        values = np.asarray(view)
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        raise TypeError(f"{name} has the format {view.format!r}; cast it to bytes") from error
    untyped = view.format in ("b", "c") and not isinstance(thing, array.array | memoryview)
    return values.view(np.uint8) if untyped else values  # Arrow calls its bytes signed.


def opaque_dtype(thing: object, interface: dict[str, Any]) -> np.dtype[Any]:
    """The real type behind a type string such as `<V2`."""
    opaque: np.dtype[Any] = np.dtype(interface["typestr"])
    own = getattr(thing, "dtype", None)
    if not isinstance(own, np.dtype) and interface.get("descr"):
        own = np.lib.format.descr_to_dtype(interface["descr"])
    return own if isinstance(own, np.dtype) and own.itemsize == opaque.itemsize else opaque


def refuse_lazy_view(thing: Any, name: str) -> None:
    if _is_torch(type(thing)) and (thing.is_conj() or thing.is_neg()):
        raise ValueError(
            f"{name} is a lazily conjugated or negated view, so its memory holds other values; "
            "call resolve_conj().resolve_neg() first"
        )


def refuse_field_view(thing: Any, name: str) -> None:
    """In `records[["x", "z"]]`, what looks like padding is the field `y`."""
    base = getattr(thing, "base", None)
    if not isinstance(base, np.ndarray) or not base.dtype.names or base.dtype == thing.dtype:
        return
    if sum(thing.dtype[field].itemsize for field in thing.dtype.names) < thing.dtype.itemsize:
        raise ValueError(
            f"{name} is a view of some fields, and writing it would overwrite the others; "
            "copy one field at a time"
        )


def _to_integers(values: Any, name: str, too_large: type[Exception]) -> NDArray[Any]:
    try:
        found = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be integers in host memory: {error}") from error
    if found.dtype.kind in "iu":
        return found
    if found.size == 0:
        return found.astype(np.int64)
    if isinstance(values, list | tuple) and all(type(each) is int for each in values):
        position = max(range(len(values)), key=lambda i: abs(values[i]))
        raise too_large(f"{name}[{position}] is {values[position]}, which is out of range")
    raise TypeError(f"{name} has {found.dtype} values; pass integers")


def to_index(index: object, name: str) -> object:
    if isinstance(index, list | tuple | range):
        return _to_integers(index, name, IndexError)
    if isinstance(index, np.ndarray) and not index.dtype.isnative:
        return index.astype(index.dtype.newbyteorder("="))
    return index


def to_column(values: object, name: str) -> NDArray[np.int64]:
    found = _to_integers(values, name, ValueError)
    if found.ndim != 1 and (found.ndim, name) != (0, "sizes"):
        raise ValueError(f"{name} has shape {found.shape}; pass one integer for each piece")
    if found.dtype == np.uint64:
        found = found.view(np.int64)
    return np.require(found, np.int64, ["C", "A"])


def to_kept(keep: object) -> tuple[object, ...]:
    """A collection stands for its members, and an array for itself."""
    is_array = any(hasattr(keep, each) for each in ("shape", "nbytes", "__dlpack__"))
    if isinstance(keep, dict):
        return tuple(keep.values())
    if is_array or not isinstance(keep, Iterable) or _has_buffer(keep):
        return (keep,)
    return tuple(keep)


def _has_buffer(thing: Any) -> bool:
    try:
        memoryview(thing).release()
    except TypeError:
        return False
    return True
