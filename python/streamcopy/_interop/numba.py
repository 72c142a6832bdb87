import os

from streamcopy._interop.base import Library, Traits


class Numba(Library):
    packages = ("numba.", "numba_cuda.")

    def traits(self, kind: type) -> Traits:
        """An array on the default stream names none, though work on it may be pending."""
        per_thread = os.environ.get("NUMBA_CUDA_PER_THREAD_DEFAULT_STREAM", "0") != "0"
        return Traits(unnamed_stream=2 if per_thread else 1)
