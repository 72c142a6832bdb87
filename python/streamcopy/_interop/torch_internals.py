"""All of PyTorch's private names that we use. Where one is missing, a public way takes its place.

Nothing here imports PyTorch.
"""

import functools
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any


def _find(path: str) -> Any:
    try:
        return operator.attrgetter(path)(sys.modules["torch"])
    except AttributeError:
        return None


def empty_on(device: int | None, shape: Any, strides: Any, dtype: Any) -> object:
    torch = sys.modules["torch"]
    return torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", device))


def _current_handle(device: int) -> int:
    return int(
        sys.modules["torch"].cuda.current_stream(device if device >= 0 else None).cuda_stream
    )


class Shortcuts:
    """Quicker ways to do what the public functions do. PyTorch must be fully imported."""

    def __init__(self, torch: Any) -> None:
        # What compiled models allocate with. It skips the dispatcher, which takes as long again.
        self.empty_on_current_device = _find(
            "_C._dynamo.guards._empty_strided_cuda"
        ) or functools.partial(empty_on, None)
        self.current_device = _find("_C._cuda_getDevice") or (lambda: torch.cuda.current_device())
        self.current_handle = _find("_C._cuda_getCurrentRawStream") or _current_handle
        """From a device, or -1 for the current one, to its current stream's handle."""
        self.is_deterministic = _find("_C._get_deterministic_algorithms") or (
            lambda: torch.are_deterministic_algorithms_enabled()
        )
        # Without it, asking for its address gives such a tensor memory of its own.
        self.is_copy_on_write = _find("_C._is_cow_tensor") or (lambda _: False)


_known: tuple[object, Shortcuts] | None = None


def shortcuts() -> Shortcuts:
    global _known
    torch = sys.modules["torch"]
    if _known is None or _known[0] is not torch:
        _known = torch, Shortcuts(torch)
    return _known[1]


def coo_parts(tensor: Any) -> tuple[Any, Any, bool]:
    """The indices and values, and whether they are coalesced."""
    if hasattr(tensor, "_indices") and hasattr(tensor, "_values"):
        return tensor._indices(), tensor._values(), tensor.is_coalesced()
    tensor = tensor.coalesce()
    return tensor.indices(), tensor.values(), True


def version_of(tensor: Any) -> int | None:
    """It rises with each change in place. A tensor that was made in inference mode has none."""
    try:
        return int(tensor._version)
    except (AttributeError, RuntimeError):
        return None


def base_of(tensor: Any) -> Any:
    """The tensor that it is a view of, or else itself."""
    base = getattr(tensor, "_base", None)
    return tensor if base is None else base


def pytree_parts(node: object) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """The members of a type that is registered as a pytree, and what makes one from others."""
    registry = getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", {})
    if not (rules := registry.get(type(node))):
        return None
    members, context = rules.flatten_fn(node)
    return list(members), lambda others: rules.unflatten_fn(others, context)


def is_in_persistent_loader(frame: FrameType) -> bool:
    """An iterator with workers that does not say is taken for one."""
    if frame.f_globals.get("__name__") != "torch.utils.data.dataloader":
        return False
    iterator = frame.f_locals.get("self")
    return getattr(iterator, "_persistent_workers", "MultiProcessing" in type(iterator).__name__)


def around_sharing(storage: Any, wrapper: Callable[[Any], object]) -> Callable[[], None]:
    """Has `wrapper` run whatever moves a storage to shared memory. Returns what undoes that."""

    def call(name: str, *arguments: object, **options: object) -> object:
        return wrapper(
            functools.partial(getattr(type(storage), name), storage, *arguments, **options)
        )

    # Pickling for another process calls the private ones.
    names = [each for each in ("_share_fd_cpu_", "_share_filename_cpu_") if hasattr(storage, each)]
    hooks = {name: functools.partial(call, name) for name in names or ["share_memory_"]}
    vars(storage).update(hooks)

    def undo() -> None:
        for name, hook in hooks.items():
            if vars(storage).get(name) is hook:
                delattr(storage, name)

    return undo


def unseen_by_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    if not (skip := _find("_dynamo.eval_frame.skip_code")):
        disabled: Callable[..., Any] = sys.modules["torch"].compiler.disable(function)
        return disabled
    skip(function.__code__)
    return function


def destroy(library: Any) -> None:
    """Unregisters its kernels. Otherwise that happens when the caller drops it."""
    if hasattr(library, "_destroy"):
        library._destroy()
