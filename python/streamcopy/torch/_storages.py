"""Taking the memory from under tensors, and giving them other memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch

OnUse = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Takes a tensor that has no memory, and the function and arguments that it is used with."""

_MARK = "_streamcopy_away"


def _functions(names: str) -> set[Any]:
    """As `__torch_function__` gets them."""
    found = [getattr(torch.Tensor, each) for each in names.split()]
    methods = {each for each in found if callable(each)}
    return methods.union(*({each.__get__, each.__set__} for each in found if not callable(each)))


_OF_SHAPE = _functions("shape size ndim dim numel nbytes stride is_contiguous __len__")
_WITHOUT_MEMORY = _functions(
    "dtype element_size itemsize is_floating_point is_complex device get_device is_cuda is_cpu "
    "is_meta layout is_sparse is_nested is_quantized requires_grad requires_grad_ grad grad_fn "
    "is_leaf retains_grad"
)


class View(NamedTuple):
    """A tensor's place in its storage."""

    dtype: Any
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any) -> "View":
        return cls(tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())

    def over(self, storage: Any) -> Any:
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self[1:])


class _Away(NamedTuple):
    kind: type
    view: View | None  # None for a wrapper, which keeps its shape.
    on_use: OnUse


def _tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    for each in values:
        if isinstance(each, list | tuple):
            yield from _tensors_in(each)
        elif isinstance(each, torch.Tensor):
            yield each


def _intercept(
    _: type, function: Any, types: Any, arguments: tuple[Any, ...] = (), options: Any = None
) -> Any:
    options = options or {}
    given = _tensors_in([*arguments, *options.values()])
    tensor = next(each for each in given if is_away(each))
    kind, view, on_use = vars(tensor)[_MARK]
    if view and function in _OF_SHAPE:
        outline = torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device="meta")
        return function(outline, *arguments[1:], **options)
    if function is torch.Tensor.__repr__:
        return f"<{kind.__name__} of shape {tuple(tensor.shape)}, kept on the host by streamcopy>"
    if function in _WITHOUT_MEMORY or function in _OF_SHAPE:
        return torch.Tensor.__torch_function__(function, (), arguments, options)
    return on_use(tensor, function, arguments, options)


@cache
def _class_without_memory(kind: type) -> type:
    members = {
        "__slots__": (),
        "__new__": lambda _, *arguments, **options: kind(*arguments, **options),
        "__torch_function__": classmethod(_intercept),
        "__dlpack_c_exchange_api__": None,  # It would get past that.
    }
    return type(kind.__name__, (kind,), members)


def is_away(tensor: Any) -> bool:
    return _MARK in vars(tensor)


def is_dense(tensor: Any) -> bool:
    """Whether its values are just what a `View` finds in its storage."""
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def inner_tensors(tensor: Any) -> dict[str, Any]:
    """Those that a wrapper is made of, by their attributes."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return {name: each for name in names if torch.is_tensor(each := getattr(tensor, name))}


def parts_of(tensor: Any) -> Iterator[Any]:
    """Itself, and all that it wraps."""
    yield tensor
    for each in inner_tensors(tensor).values():
        yield from parts_of(each)


def can_be_taken(tensor: Any) -> bool:
    return all(is_dense(each) or inner_tensors(each) for each in parts_of(tensor))


class Storages:
    """How some tensors that `can_be_taken` lie in their storages. It keeps no storage.

    A tensor without memory is the same object. It has no elements, so that nothing can reach freed
    memory, and a class that answers for its shape and reports any other use.
    """

    def __init__(self, tensors: Iterable[Any]) -> None:
        parts = {id(part): part for each in tensors for part in parts_of(each)}.values()
        self._wrappers = [each for each in parts if not is_dense(each)]
        self._inner = self._wrapped()
        self.tensors = [each for each in parts if is_dense(each)]
        storages = [each.untyped_storage() for each in self.tensors]
        numbers: dict[int, int] = {}
        self._firsts: list[Any] = []
        self.wholes: list[View] = []
        """Each storage as one vector."""
        self.places: list[tuple[int, View]] = []
        """For each of `tensors`, the number of its storage, and its view."""
        for tensor, storage in zip(self.tensors, storages, strict=True):
            if id(storage) not in numbers:
                numbers[id(storage)] = len(numbers)
                self._firsts.append(tensor)
                self.wholes.append(_whole(storage.nbytes(), tensor.dtype))
            self.places.append((numbers[id(storage)], View.of(tensor)))
        self.sizes: list[int] = [each.shape[0] * each.dtype.itemsize for each in self.wholes]

    def current(self) -> list[Any]:
        return [each.untyped_storage() for each in self._firsts]

    def allocate(self, device: Any) -> list[Any]:
        return [torch.UntypedStorage(each, device=device) for each in self.sizes]

    def as_vectors(self, storages: Sequence[Any]) -> list[Any]:
        """For a stash. A None stays one."""
        pairs = zip(self.wholes, storages, strict=True)
        return [None if each is None else whole.over(each) for whole, each in pairs]

    def take(self, on_use: OnUse) -> None:
        for tensor, (_, view) in zip(self.tensors, self.places, strict=True):
            tensor.data = _nothing(view.dtype, tensor.device, tensor.is_inference())
            _mark(tensor, view, on_use)
        for tensor in self._wrappers:
            _mark(tensor, None, on_use)

    def give(self, storages: Sequence[Any]) -> list[Any]:
        """Returns the data that each of `tensors` got."""
        for tensor in *self.tensors, *self._wrappers:
            if away := vars(tensor).pop(_MARK, None):
                tensor.__class__ = away.kind
        given = []
        for tensor, (number, view) in zip(self.tensors, self.places, strict=True):
            # A tensor that was made in inference mode breaks if its data was not.
            with torch.inference_mode() if tensor.is_inference() else nullcontext():
                tensor.data = data = view.over(storages[number])
            given.append(data)
        return given

    def still_are(self, given: Sequence[Any]) -> bool:
        """Whether each tensor has the data that `give` returned, and each wrapper its tensors."""
        return [*map(id, self._wrapped())] == [*map(id, self._inner)] and all(
            is_dense(tensor) and data.is_set_to(tensor) and data.dtype is tensor.dtype
            for tensor, data in zip(self.tensors, given, strict=True)
        )

    def _wrapped(self) -> list[Any]:
        return [each for wrapper in self._wrappers for each in inner_tensors(wrapper).values()]


@cache
def _nothing(dtype: Any, device: Any, is_inference: bool) -> Any:
    with torch.inference_mode(is_inference):
        return torch.empty(0, dtype=dtype, device=device)


def _whole(nbytes: int, dtype: Any) -> View:
    if dtype not in (torch.bfloat16, torch.float32) or nbytes % dtype.itemsize:
        dtype = torch.uint8  # Only the others can be compressed.
    return View(dtype, 0, (nbytes // dtype.itemsize,), (1,))


def _mark(tensor: Any, view: View | None, on_use: OnUse) -> None:
    kind: type = type(tensor)
    vars(tensor)[_MARK] = _Away(kind, view, on_use)
    tensor.__class__ = _class_without_memory(kind)
