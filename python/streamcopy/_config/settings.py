"""Settings. The core keeps them, and knows their names, ranges and spellings."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple, SupportsIndex

from streamcopy import _core
from streamcopy._types import CudaError

_PREFIX = "STREAMCOPY_"
_OTHER_VARIABLES = [
    "DRIVER",
    "PROFILE",
    "SIM_COMPUTE_MAJOR",
    "SIM_DEVICES",
    "SIM_VERSION",
    "TEST_EXAMPLES",
]


class Setting(NamedTuple):
    """One entry of `settings()`."""

    value: int
    unit: str
    """`bytes`, `count` or `flag`."""
    origin: str
    """`configure()`, `environment`, `profile` or `default`."""
    default: int


def settings() -> dict[str, Setting]:
    """Return every setting in force, with where its value came from."""
    with suppress(CudaError):  # Without a driver there is no profile to apply.
        _core.start()
    return {row[0]: Setting(*row[1:]) for row in _core.settings()}


def warn(message: str) -> None:
    """Even where warnings are errors, a setting never breaks a copy."""
    with suppress(Warning):
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def warn_of_unknown_variables() -> None:
    known = [row[0].upper() for row in _core.settings()] + _OTHER_VARIABLES
    for variable in os.environ:
        name = variable.upper().removeprefix(_PREFIX)
        if name == variable.upper() or variable.removeprefix(_PREFIX) in known:
            continue
        from difflib import get_close_matches

        nearest = get_close_matches(name, known, n=1, cutoff=0)[0]
        warn(f"{variable} is ignored, as it is no setting; did you mean {_PREFIX}{nearest}?")


def parse(name: str, value: object) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str | SupportsIndex):
        raise TypeError(f"{name} is {value!r}; pass an integer, a bool or text such as '128KiB'")
    return _core.parse_setting(name, str(value))


def configure(**values: int | bool | str | None) -> None:
    """Set values for the process, above the environment and the profile.

    `None` takes a value back. If any value is bad, nothing changes.
    """
    known = [row[0] for row in _core.settings()]
    if unknown := values.keys() - known:
        raise TypeError(f"there is no setting {min(unknown)!r}; they are {', '.join(known)}")
    parsed = {name: None if value is None else parse(name, value) for name, value in values.items()}
    for name, number in parsed.items():
        _core.set_setting(name, number, False)


@contextmanager
def overridden(values: Mapping[str, int]) -> Iterator[None]:
    """Configure values for a block, then put back whatever the user had configured."""
    own = {name: now.value for name, now in settings().items() if now.origin == "configure()"}
    try:
        configure(**values)
        yield
    finally:
        configure(**{name: own.get(name) for name in values})
