"""PyTorch's private names that offloading needs. It has no public way to do these things."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch._dynamo
import torch.optim.optimizer
import torch.utils._foreach_utils

from streamcopy._interop.torch_internals import unseen_by_dynamo

T = TypeVar("T")

NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
_set_compiler = torch._C._dynamo.eval_frame.set_eval_frame
CAN_TAKE_DATA = torch._has_compatible_shallow_copy_type
graph_break = torch._dynamo.graph_break
backward_number = torch._C._current_graph_task_id
"""That of the backward pass that this thread is running, or -1."""
after_backward = torch.autograd.Variable._execution_engine.queue_callback


def within(context: Any, function: Callable[..., T], /, *arguments: Any, **options: Any) -> T:
    """On one line, so that even a debugger's interrupt cannot skip the end of the block."""
    with context: return function(*arguments, **options)  # noqa: E701  # fmt: skip


def call_plainly(function: Callable[..., T], /, *arguments: Any, **options: Any) -> T:
    """No `__torch_function__` is called meanwhile, and `torch.compile` traces nothing."""
    compiler = _set_compiler(None)
    try:
        with torch._C.DisableTorchFunction(): return function(*arguments, **options)  # noqa: E701  # fmt: skip
    finally:
        _set_compiler(compiler)


def plainly(function: Callable[..., T]) -> Callable[..., T]:
    def call(*arguments: Any, **options: Any) -> T:
        return call_plainly(function, *arguments, **options)

    return functools.wraps(function)(unseen_by_dynamo(call))


unseen_by_dynamo(within)
unseen_by_dynamo(call_plainly)


def storage_id(tensor: Any) -> int | None:
    return torch.Tensor.untyped_storage(tensor)._cdata if torch._C._has_storage(tensor) else None


def _references(tensors: Sequence[Any]) -> Iterator[int]:
    addresses = map(operator.attrgetter("_cdata"), map(torch.Tensor.untyped_storage, tensors))
    in_python = map(sys.getrefcount, map(torch.Tensor.untyped_storage, tensors))
    return map(operator.add, map(torch._C._storage_Use_Count, addresses), in_python)


_WHEN_ALONE = next(_references([torch.empty(1, device="cpu")]))


def other_holders(*tensors: Any) -> list[int]:
    """For each tensor, how many other tensors and references in Python its storage has."""
    return [each - _WHEN_ALONE for each in _references(tensors)]


def is_held_by_python_alone(tensor: Any) -> bool:
    return bool(torch.Tensor._use_count(tensor) == 1)


def forbid_access(tensor: Any, message: str) -> None:
    """From now on, code that asks for its storage's address raises.

    In a build without CUDA that takes a write, and the message is PyTorch's.
    """
    if torch.version.cuda:
        torch._C._set_storage_data_ptr_access_error_msg(storage_id(tensor), message)
    else:
        torch._C._set_throw_on_mutable_data_ptr(tensor)


def storage_without_memory(nbytes: int, device: Any) -> Any:
    return torch._C._construct_storage_from_data_pointer(0, device, nbytes)


def allow_fused_kernels(kind: type) -> None:
    """Optimizers would take other kernels for a class that they do not know, with other bits."""
    for each in "torch.optim.optimizer", "torch.utils._foreach_utils":
        sys.modules[each]._foreach_supported_types.append(kind)


def leave_in_place(module: Any, leave: bool) -> None:
    """While this is on, a `to` of its parent skips the module."""
    if leave:
        vars(module)["_apply"] = lambda *_, **__: module
    else:
        vars(module).pop("_apply", None)


def outer_saved_tensor_hooks() -> tuple[Callable[[Any], Any], Callable[[Any], Any]] | None:
    """The pair that is in force."""
    if not hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"):
        raise RuntimeError(
            "an offloaded layer needs PyTorch 2.8 to run with gradients on; call it under "
            "torch.no_grad(), or upgrade"
        )
    return torch._C._autograd._top_saved_tensors_default_hooks(True)  # type: ignore[no-any-return]


def compiled_module_in(module: Any) -> Any:
    """What `torch.compile` made that module from, or None."""
    return module._orig_mod if isinstance(module, torch._dynamo.OptimizedModule) else None


def compile_again(module: Any) -> None:
    """PyTorch chooses what to trace by the `forward` of what it was made from."""
    module._initialize()


def compilers_graph_owners() -> list[type]:
    """The classes whose `graph` is one that `torch.compile` checks the addresses for."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    return [trees.CUDAGraphNode, trees.CUDAGraphTreeManager] if trees else []


@functools.cache
def call_before_streams_are_used(callback: Callable[[], None]) -> None:
    """That is whenever Python code asks for the current stream, sets it, or has a stream wait."""

    def wrap(owner: Any, name: str) -> None:
        if original := getattr(owner, name, None):

            @functools.wraps(original)
            def call(*arguments: Any, **options: Any) -> Any:
                callback()
                return original(*arguments, **options)

            setattr(owner, name, call)

    for each in "cuda_getCurrent", "cuda_set", "accelerator_get", "accelerator_set":
        wrap(torch._C, f"_{each}Stream")
    wrap(torch.cuda.Stream, "__enter__")
    wrap(torch.cuda.Event, "wait")
