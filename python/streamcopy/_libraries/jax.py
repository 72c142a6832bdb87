import sys

from streamcopy._libraries.base import Library, Traits


class Jax(Library):
    module = "jax._src.xla_bridge"
    packages = ("jax.", "jaxlib.")
    immutable = True
    unordered = None  # It would take -1 for a stream handle.

    def traits(self, kind: type) -> Traits:
        return Traits(False)  # Its array interface has no stream, and blocks the host instead.

    def keeper_of(self, handle: int, device: int) -> object:
        """It names a few streams in turn to DLPack producers. They live as long as its backend."""
        try:
            if not sys.modules[self.module].backends_are_initialized():
                return None
            gpus = sys.modules["jax"].local_devices(backend="gpu")
            turns = (each.get_stream_for_external_ready_events() for each in gpus * 16)
            return handle in turns or None
        except (AttributeError, RuntimeError):  # It is still being imported, or has no GPU.
            return None
