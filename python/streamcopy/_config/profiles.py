"""Tuning profiles: one JSON file for each GPU model and driver version."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from streamcopy import _core, _system
from streamcopy._config import settings

FORMAT = 1
LARGEST_BYTES = 1 << 16
VARIABLE = "STREAMCOPY_PROFILE"

outcome = "not looked for yet"
"""What `apply` did, for `streamcopy info`."""


class Machine(NamedTuple):
    gpu: str
    driver: int
    simulated: bool

    def __str__(self) -> str:
        return f"{'the simulator' if self.simulated else self.gpu} with driver {self.driver}"


def this_machine(device: int | None = None) -> Machine:
    driver = _system.driver()
    return Machine(_core.device_name(device), driver.version, driver.simulated)


def _named_in_environment() -> str:
    return os.environ.get(VARIABLE, "").strip()


def _switched_off() -> bool:
    return _named_in_environment().lower() in ("none", "off", "0")


def path_for(machine: Machine) -> Path:
    if _named_in_environment() and not _switched_off():
        return Path(_named_in_environment()).expanduser()
    base = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    model = re.sub(r"[^a-z0-9]+", "-", machine.gpu.lower()).strip("-")
    folder = base if base.is_absolute() else Path.home() / ".config"
    return folder / "streamcopy" / f"{model}-{machine.driver}.json"


def save(machine: Machine, values: Mapping[str, int]) -> Path:
    """Write a profile so that a reader sees the old file or the new one, never a part."""
    path = path_for(machine).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    document = {"format": FORMAT, **machine._asdict(), "settings": dict(values)}
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(json.dumps(document, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return path


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it has {key!r} twice")
        found[key] = value
    return found


def _field(document: dict[str, Any], key: str, kind: type) -> Any:
    value = document.get(key)
    if kind is int and type(value) in (float, str):  # As an editor or another tool may write it.
        with suppress(ValueError):
            value = int(number) if (number := float(str(value))).is_integer() else value
    if type(value) is not kind:
        raise ValueError(f"its {key!r} is missing or is no {kind.__name__}")
    return value


def read(path: Path) -> tuple[Machine, dict[str, int]]:
    if not path.is_file():
        raise ValueError("it is no regular file" if path.exists() else "it does not exist")
    with path.open("rb") as file:
        content = file.read(LARGEST_BYTES + 1)
    if len(content) > LARGEST_BYTES:
        raise ValueError(f"it is larger than {_system.format_size(LARGEST_BYTES)}")
    try:
        document = json.loads(content, object_pairs_hook=_without_repeats)  # Detects any BOM.
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from error
    if not isinstance(document, dict):
        raise ValueError("it is no JSON object")
    if (version := _field(document, "format", int)) != FORMAT:
        hint = "; upgrade streamcopy to read a newer one" if version > FORMAT else ""
        raise ValueError(f"it has format {version}, not {FORMAT}{hint}")
    machine = Machine(*(_field(document, *each) for each in Machine.__annotations__.items()))
    values = _field(document, "settings", dict)
    return machine, {name: settings.parse(name, value) for name, value in values.items()}


def _apply() -> str:
    if _switched_off():
        return f"switched off by {VARIABLE}"
    machine = this_machine()
    try:
        path = path_for(machine)
        if not _named_in_environment() and not path.exists():
            return f"none at {path}"
    except (OSError, RuntimeError) as error:  # Such as a user with no home.
        return f"none, as its folder cannot be read ({error})"
    try:
        made_for, values = read(path)
        if made_for != machine:
            raise ValueError(f"it was made for {made_for}, and this is {machine}")
    except (OSError, TypeError, ValueError) as error:
        problem = f"{path} is not applied: {error}"
        settings.warn(f"the streamcopy profile {problem}")
        return problem
    for name, value in values.items():
        _core.set_setting(name, value, True)
    return str(path)


def apply() -> None:
    """Apply the current device's profile, if there is one, whole or not at all."""
    global outcome
    outcome = _apply()
