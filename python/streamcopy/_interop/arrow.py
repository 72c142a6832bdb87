from typing import Any

from streamcopy._interop.base import Library


class Arrow(Library):
    packages = ("pyarrow.",)
    immutable = True

    def has_missing(self, thing: Any) -> bool:
        columns = getattr(thing, "columns", [thing])
        return any(getattr(each, "null_count", 0) for each in columns)
