import operator

from streamcopy._interop.base import Library, Traits


class CudaCore(Library):
    untyped = True

    def owns(self, kind: type) -> bool:
        return any(
            each.__name__ == "Buffer" and each.__module__.startswith("cuda.core.")
            for each in kind.__mro__
        )

    def traits(self, kind: type) -> Traits:
        """Its DLPack export costs several times a small copy, and orders nothing."""
        return (
            Traits(operator.attrgetter("handle", "size")) if hasattr(kind, "handle") else Traits()
        )
