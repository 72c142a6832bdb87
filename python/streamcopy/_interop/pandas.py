from typing import Any

from streamcopy._interop.base import Library


class Pandas(Library):
    packages = ("pandas.",)

    def has_missing(self, thing: Any) -> bool:
        """In a column of NumPy's floats, NaN is a value."""
        import numpy as np

        if getattr(thing, "ndim", 0) == 2:
            return any(self.has_missing(column) for _, column in thing.items())
        if not hasattr(thing, "isna") or isinstance(thing.dtype, np.dtype):
            return False
        return bool(thing.isna().any())

    def column_types(self, thing: Any) -> set[str]:
        types = thing.dtypes if getattr(thing, "ndim", 0) == 2 else ()
        return {str(getattr(each, "numpy_dtype", each)) for each in types}
