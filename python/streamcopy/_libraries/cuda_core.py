from streamcopy._libraries.base import Library


class CudaCore(Library):
    untyped = True

    def owns(self, kind: type) -> bool:
        return any(
            each.__name__ == "Buffer" and each.__module__.startswith("cuda.core.")
            for each in kind.__mro__
        )
