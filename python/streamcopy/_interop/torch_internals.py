"""PyTorch's private names that the copies use. Every version that we support has them.

Nothing here imports PyTorch.
"""

import functools
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any


def empty_on(device: int | None, shape: Any, strides: Any, dtype: Any) -> object:
    torch = sys.modules["torch"]
    return torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", device))


class Shortcuts:
    """Quicker ways to do what the public functions do. PyTorch must be fully imported."""

    def __init__(self, torch: Any) -> None:
        self.is_deterministic = torch._C._get_deterministic_algorithms
        # Without it, asking for its address gives such a tensor memory of its own.
        self.is_copy_on_write = torch._C._is_cow_tensor
        if hasattr(torch._C, "_cuda_getDevice"):  # In a build for CUDA.
            # What compiled models allocate with. It skips the dispatcher, in half the time.
            self.empty_on_current_device = torch._C._dynamo.guards._empty_strided_cuda
            self.current_device = torch._C._cuda_getDevice
            self.current_handle = torch._C._cuda_getCurrentRawStream
            """From a device, or -1 for the current one, to its current stream's handle."""


_known: tuple[object, Shortcuts] | None = None


def shortcuts() -> Shortcuts:
    global _known
    torch = sys.modules["torch"]
    if _known is None or _known[0] is not torch:
        _known = torch, Shortcuts(torch)
    return _known[1]


def coo_parts(tensor: Any) -> tuple[Any, Any, bool]:
    """The indices and values, and whether they are coalesced."""
    return tensor._indices(), tensor._values(), tensor.is_coalesced()


version_of = operator.attrgetter("_version")
"""It rises with each change in place."""


def base_of(tensor: Any) -> Any:
    """The tensor that it is a view of, or else itself."""
    return tensor if (base := tensor._base) is None else base


def without_owner(tensor: Any) -> Any:
    """The same memory, in a tensor that does not keep it."""
    storage, torch = tensor.untyped_storage(), sys.modules["torch"]
    make = torch._C._construct_storage_from_data_pointer
    borrowed = make(storage.data_ptr(), storage.device, storage.nbytes())
    return tensor.new_empty(0).set_(
        borrowed, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


@functools.cache
def keep_inductor_from_reusing_operands(operator: Any) -> None:
    """It would hand a buffer on once the operator has returned, whoever still holds that."""
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    call = lowering.fallback_handler(operator)

    def lower(*arguments: Any, **options: Any) -> Any:
        for each in arguments:
            if isinstance(each, ir.TensorBox) and each.get_device().type == "cpu":
                each.realize()
                V.graph.never_reuse_buffers.add(each.get_name())
        return call(*arguments, **options)

    lowering.register_lowering(operator, type_promotion_kind=None)(lower)


def pytree_parts(node: object) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """The members of a type that is registered as a pytree, and what makes one from others."""
    registry = trees.SUPPORTED_NODES if (trees := sys.modules.get("torch.utils._pytree")) else {}
    if not (rules := registry.get(type(node))):
        return None
    members, context = rules.flatten_fn(node)
    return list(members), lambda others: rules.unflatten_fn(others, context)


def is_in_persistent_loader(frame: FrameType) -> bool:
    if frame.f_globals.get("__name__") != "torch.utils.data.dataloader":
        return False
    iterator = frame.f_locals.get("self")
    return bool(getattr(iterator, "_persistent_workers", False))


def around_sharing(storage: Any, wrapper: Callable[[Any], object]) -> Callable[[], None]:
    """Has `wrapper` run whatever moves a storage to shared memory. Returns what undoes that."""

    def call(name: str, *arguments: object, **options: object) -> object:
        return wrapper(
            functools.partial(getattr(type(storage), name), storage, *arguments, **options)
        )

    # Pickling for another process calls the private ones.
    hooks = {e: functools.partial(call, e) for e in ("_share_fd_cpu_", "_share_filename_cpu_")}
    vars(storage).update(hooks)

    def undo() -> None:
        for name, hook in hooks.items():
            if vars(storage).get(name) is hook:
                delattr(storage, name)

    return undo


def unseen_by_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function


def destroy(library: Any) -> None:
    """Unregisters its kernels. Otherwise that happens when the caller drops it."""
    library._destroy()
