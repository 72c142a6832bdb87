"""`fast_copies`. It does not import PyTorch, whose libraries must have been loaded."""

import warnings
from contextlib import ExitStack

from streamcopy import _core
from streamcopy._interop.torch_switch import Switch

LIBRARY = "libtorch_cuda.so"
LEAST_BYTES = 1 << 20, 4 << 20
"""Up and down. For less, waking our threads takes as long as the driver's whole copy."""


def _turn(on: bool) -> None:
    if on:
        _core.settings()  # A bad variable fails here, and not inside a copy.
        if _core.redirect_copies(LIBRARY) is False:
            warnings.warn(
                "this build of PyTorch has CUDA's runtime linked in, so its copies stay as they "
                "are; install one of PyTorch's own wheels",
                RuntimeWarning,
                stacklevel=5,
            )
    _core.take_copies(LEAST_BYTES if on else None)


_switch = Switch(_turn)


def fast_copies() -> ExitStack:
    """Speed up PyTorch's own large copies between pageable memory and a GPU, on every thread.

    It is on from this call until the result's `close()`, or the end of its `with` block. Blocks may
    nest. Only the time changes: values, layouts, autograd and errors are PyTorch's.
    """
    return _switch.block()
