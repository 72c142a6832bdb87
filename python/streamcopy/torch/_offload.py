"""`offload`."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Any, Literal, NoReturn, Self

import torch

from streamcopy.torch._devices import current_gpu, outside_autograd
from streamcopy.torch._layers import Place, find_layers, home_of, move
from streamcopy.torch._slots import Order, Slots
from streamcopy.torch._weights import Weights


class _ThisThread(threading.local):
    forwards = 0
    """How many calls of the module or of a layer it is inside."""


class Offload:
    """A module's offloaded layers, from `offload`. It lasts until `close()`, kept or not."""

    def __init__(
        self, module: Any, layers: dict[Any, list[Place]], ahead: int, compress: bool | str
    ) -> None:
        self._module, self._home, self._ahead = module, home_of(module), ahead
        self._device = self._home if self._home.type == "cuda" else current_gpu()
        self._layers: dict[Any, Weights] = {}
        self._forwards: list[tuple[Any, Any]] = []
        self._users: Counter[Weights] = Counter()  # Has each layer that is in use.
        self._lock, self._thread = threading.RLock(), _ThisThread()
        self._slots: Slots | None = None
        self._closed = False
        try:
            with outside_autograd():
                self._move(layers, compress)
        except BaseException:
            self.close()
            raise

    def _move(self, layers: dict[Any, list[Place]], compress: bool | str) -> None:
        for layer, places in layers.items():
            move(layer, self._device, layers)
            tensors = [getattr(*each) for each in places]
            self._layers[layer] = Weights(tensors, compress, partial(self._use, layer))
        if self._module not in layers:
            move(self._module, self._device, layers)
        weights = [*self._layers.values()]
        self._order, self._slots = Order(weights), Slots(weights, self._ahead + 1, self._device)
        # Not hooks: a layer that has any may choose other kernels.
        for each in {*layers, self._module}:
            self._forwards.append((each, vars(each).get("forward")))
            forward = partial(self._forward, self._layers.get(each), each.forward)
            each.forward = update_wrapper(forward, each.forward)

    @property
    def nbytes(self) -> int:
        """The size of the offloaded weights."""
        return sum(sum(each.storages.sizes) for each in self._layers.values())

    @property
    def host_nbytes(self) -> int:
        """The host memory that they take."""
        return sum(each.host_nbytes for each in self._layers.values())

    def _forward(
        self, weights: Weights | None, forward: Any, /, *arguments: Any, **options: Any
    ) -> Any:
        if self._closed:  # Other code has wrapped this, or kept it.
            return forward(*arguments, **options)
        if torch.is_grad_enabled():
            raise RuntimeError(
                "this module is offloaded, which is for inference; call it under torch.no_grad(), "
                "or close() the Offload first"
            )
        self._thread.forwards += 1
        try:
            call = partial(forward, *arguments, **options)
            return self._with(weights, call, True) if weights else call()
        finally:
            self._thread.forwards -= 1

    def _use(self, layer: Any, tensor: Any, function: Any, arguments: Any, options: Any) -> Any:
        """For a weight that is used outside its layer's `forward`."""
        weights = self._layers[layer]
        with self._lock:
            if function is torch.Tensor.detach and not (self._thread.forwards or weights.in_use):
                with outside_autograd():
                    return weights.on_host(tensor)
            return self._with(weights, partial(function, *arguments, **options), False)

    def _with(self, weights: Weights, call: Callable[[], Any], is_forward: bool) -> Any:
        with self._lock:
            self._users[weights] += 1
            try:
                self._enter(weights, is_forward)
                return call()
            finally:
                self._users[weights] -= 1
                if not self._thread.forwards:  # A write by address leaves no other sign.
                    weights.may_have_changed = weights.in_use
                # Otherwise it waits for the next layer, since more of its tensors may change.
                if self._thread.forwards or not weights.is_stashed:
                    self._put_away_unused()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, weights: Weights, is_forward: bool) -> None:
        self._put_away_unused()
        if is_forward:
            self._order.note(weights)
        with outside_autograd():
            self._slots_now().bring(weights, self._order.coming(self._ahead * is_forward))

    def _slots_now(self) -> Slots:
        if self._slots is None:
            raise RuntimeError("this Offload could not be closed; call close() again")
        self._slots.follow_current_stream()
        return self._slots

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _put_away_unused(self) -> None:
        for each in [each for each, count in self._users.items() if count == 0]:
            if each.in_use:
                self._slots_now()
                torch.clear_autocast_cache()  # It would keep a cast of each weight.
                with outside_autograd():
                    each.put_away()
            if not each.in_use:
                del self._users[each]

    def close(self) -> None:
        """Give the ordinary module back, on the device that it came from, and free the stashes.

        If there is no room it raises, and can be called again.
        """
        with self._lock, outside_autograd():
            if self._closed:
                return
            if self._slots:
                self._slots.follow_current_stream()
            self._slots = None
            for layer, weights in [*self._layers.items()]:
                weights.close(self._device)
                del self._layers[layer]
                move(layer, self._home, self._layers)
            move(self._module, self._home)
            for module, before in self._forwards:
                if getattr(vars(module).get("forward"), "func", None) == self._forward:
                    del module.forward
                    vars(module).update({"forward": before} if before else {})
            self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an offloaded module cannot be pickled or copied; use its state_dict()")


def _check_count(name: str, count: object) -> None:
    if not isinstance(count, int) or isinstance(count, bool):
        raise TypeError(f"{name} is {count!r}; pass a number of layers")
    if count < 0:
        raise ValueError(f"{name} is {count}; pass zero or more layers")


def offload(
    module: Any,
    *,
    layers: Iterable[Any] | None = None,
    ahead: int = 1,
    resident: int = 0,
    compress: bool | Literal["auto"] = "auto",
) -> Offload:
    """Keep the weights of a module's layers on the host, and the rest on the GPU, for inference.

    Each layer is uploaded `ahead` layers before it runs. By default the layers are the members of
    its `ModuleList`s and `Sequential`s. `resident` of them, evenly spread, stay on the GPU.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module is a {type(module).__name__}; pass a torch.nn.Module")
    _check_count("ahead", ahead)
    _check_count("resident", resident)
    if not isinstance(compress, bool) and compress != "auto":
        raise ValueError(f"compress is {compress!r}; pass True, False or 'auto'")
    if not (found := [*find_layers(module, layers).items()]):
        raise ValueError(
            f"this {type(module).__name__} has no layers with weights of their own; pass them as "
            "layers, which by default are the members of its ModuleLists and Sequentials"
        )
    staying = {i * len(found) // resident for i in range(resident)}
    leaving = dict(each for i, each in enumerate(found) if i not in staying)
    return Offload(module, leaving, ahead, compress)
