import importlib
import sys
from typing import Any

from streamcopy._interop.base import Library, Maker, Traits


def _dtype_of(dtype: Any) -> object:
    jax = sys.modules["jax"]
    known = dtype.isnative and hasattr(jax.numpy, dtype.name)
    return dtype if known and jax.dtypes.canonicalize_dtype(dtype) == dtype else None


def _maker(wrap: Any) -> Maker:
    title = "JAX" if sys.modules["jax"].config.jax_enable_x64 else "JAX without jax_enable_x64"
    return Maker(title, _dtype_of, False, wrap)


class Jax(Library):
    module = "jax._src.xla_bridge"
    packages = ("jax.", "jaxlib.")
    immutable = True
    unordered = None  # It would take -1 for a stream handle.

    def traits(self, kind: type) -> Traits:
        return Traits(False)  # Its array interface has no stream, and blocks the host instead.

    def has_arrays(self, on_host: bool) -> bool:
        jax = importlib.import_module("jax")
        try:
            return bool(jax.local_devices(backend="cpu" if on_host else "gpu"))
        except RuntimeError:
            return False

    def host_maker(self) -> Maker:
        jax = sys.modules["jax"]
        return _maker(lambda array: jax.device_put(array, jax.local_devices(backend="cpu")[0]))

    def device_maker(self, device: int) -> Maker:
        return _maker(sys.modules["jax"].numpy.from_dlpack)

    def owner_of(self, handle: int, device: int) -> object:
        """It names a few streams in turn to DLPack producers. They live as long as its backend."""
        try:
            if not sys.modules[self.module].backends_are_initialized():
                return None
            gpus = sys.modules["jax"].local_devices(backend="gpu")
            turns = (each.get_stream_for_external_ready_events() for each in gpus * 16)
            return handle in turns or None
        except (AttributeError, RuntimeError):  # It is still being imported, or has no GPU.
            return None
