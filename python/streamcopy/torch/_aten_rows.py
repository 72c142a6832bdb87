"""Which of aten's `scatter_add` and `index_add` calls come down to rows, and running those."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from streamcopy import _core
from streamcopy._interop.torch_internals import shortcuts

_TYPES = {
    getattr(torch, name): number
    for number, name in enumerate(("float16", "bfloat16", "float32", "float64", "int32", "int64"))
}


class Rows(NamedTuple):
    """What is added: `entries` slices of the given shape, whose extent along `dim` is ignored."""

    entries: int
    index_stride: int
    shape: Sequence[int]


def of_scatter_add(self: Any, dim: int, index: Any, src: Any) -> Rows | None:
    shape, strides = index.shape, index.stride()
    if len(shape) != self.ndim:
        return None
    for axis, (extent, room, available) in enumerate(
        zip(shape, self.shape, src.shape, strict=True)
    ):
        if extent > available or (
            axis != dim and (extent > room or (extent > 1 and strides[axis]))
        ):
            return None
    return Rows(shape[dim], strides[dim], shape)


def of_index_add(self: Any, dim: int, index: Any, src: Any) -> Rows | None:
    shape, expected = src.shape, list(self.shape)
    expected[dim] = index.numel()
    if index.ndim != 1 or list(shape) != expected:
        return None
    return Rows(shape[dim], index.stride(0), shape)


def _width(rows: Rows, dim: int, dst_strides: Sequence[int], src_strides: Sequence[int]) -> int:
    """The elements in a slice if it is one run, in the same order on both sides, or else 0."""
    width = 1
    for step, src_step, extent in sorted(
        (dst_strides[axis], src_strides[axis], extent)
        for axis, extent in enumerate(rows.shape)
        if axis != dim and extent != 1
    ):
        if step != width or src_step != width:
            return 0
        width *= extent
    return width


def _row_major_strides(shape: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return strides


def _aliases(one: Any, other: Any) -> bool:
    return one.untyped_storage() is other.untyped_storage()


def _may_write(dst: Any, self: Any, index: Any, src: Any) -> bool:
    """aten has its own errors for shared memory, and resizes an `out` of another shape."""
    if _aliases(dst, src) or _aliases(dst, index) or 0 in dst.stride():
        return False
    return dst is self or (
        (dst.shape, dst.dtype, dst.device) == (self.shape, self.dtype, self.device)
        and not _aliases(dst, self)
        and not shortcuts().is_copy_on_write(dst)
    )


def _current_stream(device: int) -> int:
    return int(shortcuts().current_handle(device))


def _from_the_start(index: Any, count: int) -> Any:
    return index.add(index < 0, alpha=count)


def add(
    find: Callable[..., Rows | None], dst: Any, self: Any, dim: int, index: Any, src: Any
) -> Any:
    """Put `self` plus the rows into `dst`, or into a new tensor. None leaves the call to aten.

    Like aten, it holds no operand: PyTorch reuses their memory in the order of the same stream.
    """
    ndim, dtype, device = self.ndim, self.dtype, self.get_device()
    if src.ndim != ndim or not -ndim <= dim < ndim:
        return None
    dim %= ndim
    rows = find(self, dim, index, src)
    if rows is None:
        return None
    strides = _row_major_strides(self.shape) if dst is None else dst.stride()
    width = _width(rows, dim, strides, src.stride()) if len(strides) == ndim else 0
    if (
        not (width and rows.entries and self.numel())
        or (strides[dim] < width and self.shape[dim] > 1)
        or src.dtype != dtype
        or dtype not in _TYPES
        or index.dtype not in (torch.int64, torch.int32)
        or not device == src.get_device() == index.get_device()
        or any(map(shortcuts().is_copy_on_write, (self, index, src)))
        or (dst is not None and not _may_write(dst, self, index, src))
    ):
        return None

    if dst is None:
        dst = self.clone(memory_format=torch.contiguous_format)
    elif dst is not self:
        dst.copy_(self)
    deterministic, index_stride = shortcuts().is_deterministic(), rows.index_stride
    if deterministic:  # aten then counts a negative index from the end.
        index = _from_the_start(index.as_strided([rows.entries], [index_stride]), self.shape[dim])
        index_stride = 1
    size, index_size = dtype.itemsize, index.dtype.itemsize
    _core.add_like_aten(
        (dst.data_ptr(), dst.shape[dim], strides[dim] * size, width),
        (src.data_ptr(), rows.entries, src.stride(dim) * size, width),
        (index.data_ptr(), rows.entries, index_stride * index_size, index_size),
        _TYPES[dtype],
        _current_stream(device),
        deterministic,
    )
    return dst
