import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from streamcopy._interop.base import Library, Maker, Traits


class Torch(Library):
    module = "torch"

    def owns(self, kind: type) -> bool:
        return issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))

    def traits(self, kind: Any) -> Traits:
        # Without the C functions it takes DLPack: its array interface refuses `requires_grad`.
        return Traits(
            reader=getattr(kind, "__dlpack_c_exchange_api__", None) or False,
            storage=kind.untyped_storage,
            unwrap=_unwrap if _has_own_dispatch(kind) else None,
            is_negated=kind.is_neg,
            watch=_watch,
        )

    def prepare(self, thing: Any, name: str) -> tuple[Any, object]:
        tensor = _unwrap(thing, name)
        check_memory(tensor, name)
        return tensor.detach(), tensor.untyped_storage()

    def has_arrays(self, on_host: bool) -> bool:
        torch = sys.modules.get("torch") or importlib.import_module("torch")
        return on_host or _uses_cuda(torch) or torch.cuda.is_available()

    def host_maker(self) -> Maker:
        return Maker("PyTorch", _dtype_of, True, _from_numpy)

    def device_maker(self, device: int) -> Maker:
        torch = sys.modules["torch"]
        torch.cuda.init()
        # What compiled models allocate with. It skips the dispatcher, which takes as long again.
        empty = torch._C._dynamo.guards._empty_strided_cuda
        if device != torch._C._cuda_getDevice():
            empty = functools.partial(_empty_on, device)
        stream = torch._C._cuda_getCurrentRawStream(device)
        return Maker("PyTorch", _dtype_of, True, None, empty, torch.Tensor.data_ptr, stream)

    def stream_getter(self) -> Callable[[int], Any] | None:
        torch = sys.modules["torch"]
        return torch._C._cuda_getCurrentRawStream if _uses_cuda(torch) else None

    def current_stream(self, device: int) -> tuple[int, object] | None:
        getter = self.stream_getter()
        return (getter(device), None) if getter else None

    def owner_of(self, handle: int, device: int) -> object:
        """PyTorch never destroys a stream of its own. An external one has its handle for an id."""
        torch = sys.modules["torch"]
        if self.current_stream(device) != (handle, None):
            return None
        return torch._C._cuda_getCurrentStream(device)[0] != handle or None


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


def _empty_on(device: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> object:
    return sys.modules["torch"].empty_strided(shape, strides, dtype=dtype, device=f"cuda:{device}")


def _from_numpy(array: Any) -> object:
    torch = sys.modules["torch"]
    if array.dtype.kind == "c":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(_dtype_of(array.dtype))


def _has_own_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def _unwrap(tensor: Any, name: str) -> Any:
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor = tensor.trigger_wait()
    if _has_own_dispatch(type(tensor)):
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
