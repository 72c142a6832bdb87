import copy
import functools
import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from streamcopy._interop.base import Library, Maker, Traits


class Torch(Library):
    module = "torch"

    def owns(self, kind: type) -> bool:
        return is_tensor_type(kind)

    def traits(self, kind: Any) -> Traits:
        # Without the C functions it takes DLPack: its array interface refuses `requires_grad`.
        return Traits(
            reader=getattr(kind, "__dlpack_c_exchange_api__", None) or False,
            storage=kind.untyped_storage,
            unwrap=_unwrap if has_own_dispatch(kind) else None,
            is_negated=kind.is_neg,
            watch=_watch,
        )

    def prepare(self, thing: Any, name: str) -> tuple[Any, object]:
        tensor = _unwrap(thing, name)
        check_memory(tensor, name)
        return tensor.detach(), tensor.untyped_storage()

    def alias(self, array: Any, copies: bool) -> Any:
        if type(array) is sys.modules["torch"].Tensor:
            return array.detach().clone() if copies else array.detach()
        return copy.deepcopy(array) if copies else copy.copy(array)  # They keep the attributes.

    def for_current_stream(self, array: Any) -> Any:
        if not array.is_cuda:
            return array
        fresh = array.clone()
        if type(fresh) is type(array):
            vars(fresh).update(vars(array) | vars(fresh))
        return fresh

    def has_arrays(self, on_host: bool) -> bool:
        torch = sys.modules.get("torch") or importlib.import_module("torch")
        return on_host or _uses_cuda(torch) or torch.cuda.is_available()

    def host_maker(self) -> Maker:
        return Maker("PyTorch", _dtype_of, True, _from_numpy)

    def device_maker(self, device: int) -> Maker:
        torch = sys.modules["torch"]
        if not torch.cuda.is_initialized():
            torch.cuda.init()
        # What compiled models allocate with. It skips the dispatcher, which takes as long again.
        empty = torch._C._dynamo.guards._empty_strided_cuda
        if device != torch._C._cuda_getDevice():
            empty = functools.partial(_empty_on, device)
        return _device_maker(empty, torch._C._cuda_getCurrentRawStream(device))

    def stream_getter(self) -> Callable[[int], Any] | None:
        torch = sys.modules["torch"]
        return torch._C._cuda_getCurrentRawStream if _uses_cuda(torch) else None

    def current_stream(self, device: int) -> tuple[int, object] | None:
        getter = self.stream_getter()
        return (getter(device), None) if getter else None

    def stream_scope(self, device: int, side: bool) -> AbstractContextManager[object]:
        cuda = sys.modules["torch"].cuda
        scope: AbstractContextManager[object] = cuda.stream(
            _side_stream(device) if side else cuda.current_stream(device)
        )
        return scope

    def owner_of(self, handle: int, device: int) -> object:
        """PyTorch never destroys a stream of its own. An external one has its handle for an id."""
        torch = sys.modules["torch"]
        if self.current_stream(device) != (handle, None):
            return None
        return torch._C._cuda_getCurrentStream(device)[0] != handle or None


def is_tensor_type(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))


@functools.cache
def _side_stream(device: int) -> Any:
    """There is one, since PyTorch keeps the memory of each stream apart."""
    return sys.modules["torch"].cuda.Stream(device)


def _uses_cuda(torch: Any) -> bool:
    try:
        return bool(torch.cuda.is_initialized())
    except AttributeError:  # Another thread is still importing it.
        return False


@functools.lru_cache(64)
def _dtype_of(dtype: Any) -> object:
    torch = sys.modules["torch"]
    theirs = vars(torch).get(dtype.name)
    return theirs if dtype.isnative and isinstance(theirs, torch.dtype) else None


@functools.lru_cache(64)
def _device_maker(empty: Any, stream: int) -> Maker:
    address = sys.modules["torch"].Tensor.data_ptr
    return Maker("PyTorch", _dtype_of, True, None, empty, address, stream)


def _empty_on(device: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> object:
    return sys.modules["torch"].empty_strided(shape, strides, dtype=dtype, device=f"cuda:{device}")


def _from_numpy(array: Any) -> object:
    torch = sys.modules["torch"]
    if array.dtype.kind == "c":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(_dtype_of(array.dtype))


def as_tensor(array: Any) -> Any:
    torch = sys.modules["torch"]
    if isinstance(array, torch.Tensor):
        return array
    is_numpy = isinstance(array, sys.modules["numpy"].ndarray)
    return _from_numpy(array) if is_numpy else torch.from_dlpack(array)


def _wrapped_parts(tensor: Any) -> tuple[dict[str, Any], Callable[..., Any]]:
    names, context = tensor.__tensor_flatten__()
    unflatten, shape, strides = type(tensor).__tensor_unflatten__, tensor.shape, tensor.stride()
    others = {each: getattr(tensor, each) for each in names}  # A DTensor lists its mesh too.
    names = [each for each in names if is_tensor_type(type(others[each]))]

    def join(*parts: Any) -> Any:
        return unflatten(others | dict(zip(names, parts, strict=True)), context, shape, strides)

    return {each: others.pop(each) for each in names}, join


def dense_parts(tensor: Any) -> tuple[dict[str, Any], Callable[..., Any]] | None:
    """The tensors that a sparse one or a wrapper is made of, and what joins others like them."""
    torch, kind, layout = sys.modules["torch"], type(tensor), tensor.layout
    if hasattr(kind, "__tensor_flatten__"):
        return _wrapped_parts(tensor)
    if layout is torch.sparse_coo:
        parts = {"indices()": tensor._indices(), "values()": tensor._values()}
        join = functools.partial(torch.sparse_coo_tensor, is_coalesced=tensor.is_coalesced())
    elif layout in (torch.sparse_csr, torch.sparse_bsr, torch.sparse_csc, torch.sparse_bsc):
        by_rows = layout in (torch.sparse_csr, torch.sparse_bsr)
        names = ("crow_indices", "col_indices") if by_rows else ("ccol_indices", "row_indices")
        parts = {f"{each}()": getattr(tensor, each)() for each in (*names, "values")}
        join = functools.partial(torch.sparse_compressed_tensor, layout=layout)
    else:
        return None
    shape = tensor.shape
    return parts, lambda *parts: join(*parts, shape, device=parts[0].device, check_invariants=False)


def pytree_parts(node: object) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """The members of a type that is registered as a pytree, and what makes one from others."""
    registry = getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", {})
    if not (rules := registry.get(type(node))):
        return None
    members, context = rules.flatten_fn(node)
    return list(members), lambda others: rules.unflatten_fn(others, context)


def is_in_persistent_loader(frame: FrameType) -> bool:
    in_loader = frame.f_globals.get("__name__") == "torch.utils.data.dataloader"
    return in_loader and getattr(frame.f_locals.get("self"), "_persistent_workers", False)


def is_collective_result(kind: type) -> bool:
    return kind.__name__ == "AsyncCollectiveTensor"


def has_own_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def _unwrap(tensor: Any, name: str) -> Any:
    if is_collective_result(type(tensor)):
        tensor = tensor.trigger_wait()
    if has_own_dispatch(type(tensor)):
        check_memory(tensor, name)
    return tensor


def _watch(tensor: Any, name: str) -> tuple[object, Callable[[], int], object]:
    plain = _unwrap(tensor, name)
    storage = plain.untyped_storage()
    return storage, storage.data_ptr, plain.detach()


def is_stream(kind: type) -> bool:
    return kind.__module__ == "torch.cuda.streams" and hasattr(kind, "cuda_stream")


def check_memory(tensor: Any, name: str) -> None:
    """Refuse a tensor whose memory does not hold its values."""
    try:
        has_memory = tensor.numel() == 0 or tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:
        has_memory = False
    if not has_memory:
        way_out = "to_local()" if hasattr(tensor, "to_local") else "the plain tensor that it wraps"
        raise TypeError(
            f"{name} is no dense array in memory: this {type(tensor).__name__} has no storage of "
            f"its own; pass {way_out}"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(
            f"{name} is a lazily conjugated or negated view, so its memory holds other values; "
            "call resolve_conj().resolve_neg() first"
        )
