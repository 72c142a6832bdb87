"""`add_rows` in place of PyTorch's CUDA `scatter_add` and `index_add`, where it gains."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from streamcopy._interop import torch_internals
from streamcopy._interop.torch_switch import Switch
from streamcopy._types import CudaError
from streamcopy.torch import _aten_rows

_KEY = torch.DispatchKey.CUDA
# Ours sits just above the CUDA kernel, and not in its place. So it passes a call on to whichever is
# there at the time, and PyTorch can go on switching its own.
_ABOVE = torch.DispatchKey.BackendSelect
_LEAST_ELEMENTS = 1 << 24  # Below this, aten has finished before a kernel in Python has begun.

_library: Any = None


def _kernel(name: str) -> Callable[..., Any]:
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    aten, deterministic = operator.redispatch, torch_internals.shortcuts().is_deterministic
    scatters = name.startswith("scatter")
    find = _aten_rows.of_scatter_add if scatters else _aten_rows.of_index_add
    below: dict[int, tuple[Any, bool]] = {}  # The remaining keys, and whether they mean ours.
    in_place = name.endswith("_")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def ours(self: Any, dim: int, index: Any, src: Any, alpha: Any = 1, out: Any = None) -> Any:
        if type(alpha) is not int or alpha != 1:
            return None
        if scatters and not self.is_floating_point():  # aten's atomics are as quick, and exact.
            return None
        try:
            return _aten_rows.add(find, self if in_place else out, self, dim, index, src)
        except (CudaError, MemoryError):  # Such as a driver that is too old for our kernels.
            return None

    def kernel(keys: Any, self: Any, dim: int, index: Any, src: Any, **options: Any) -> Any:
        if (known := below.get(keys.raw_repr())) is None:
            rest = keys.remove(_ABOVE)
            known = below[keys.raw_repr()] = rest, rest.highestPriorityTypeId() == _KEY
        keys, on_gpu = known
        if on_gpu and ((index if scatters else src).numel() >= _LEAST_ELEMENTS or deterministic()):
            result = ours(self, dim, index, src, **options)
            if result is not None:
                return result
        return aten(keys, self, dim, index, src, **options)

    return torch_internals.unseen_by_dynamo(kernel)


def _turn(on: bool) -> None:
    global _library
    wanted = on and torch.version.cuda and not torch.version.hip
    if wanted and _library is None:
        names = [op + form for op in ("scatter_add", "index_add") for form in ("", "_", ".out")]
        kernels = {name: _kernel(name) for name in names}
        _library = torch.library.Library("aten", "IMPL")
        for name, kernel in kernels.items():
            _library.impl(name, kernel, _ABOVE.name, with_keyset=True)
    elif not wanted and _library is not None:
        torch_internals.destroy(_library)
        _library = None


_switch = Switch(_turn)


def enable() -> None:
    """Override the operators for the whole process. Calls that we cannot speed up go to aten.

    PyTorch cannot change an operator while another thread runs it, so call this at start-up.
    """
    _switch.change(switched_on=True)


def disable() -> None:
    """Give the operators back to aten, once no `enabled` block is open."""
    _switch.change(switched_on=False)


@contextmanager
def enabled() -> Iterator[None]:
    """`enable` for a block. Blocks may nest."""
    with _switch.block():
        yield
