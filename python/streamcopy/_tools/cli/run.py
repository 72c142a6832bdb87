"""`streamcopy run`: a script as Python would run it, under `fast_copies`."""

import argparse
import atexit
import builtins
import importlib.util
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

from streamcopy import _core
from streamcopy._interop.torch_copies import fast_copies


class _WhenPyTorchLoads:
    """The script imports PyTorch itself, since it may set PyTorch's variables before that."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch.cuda":  # The libraries have been loaded by then.
            fast_copies()


def _report(process: int) -> None:
    if os.getpid() != process:
        return
    count, nbytes, seconds = _core.copies_taken()
    line = "moved 0 bytes, as PyTorch made no large copy between pageable memory and a GPU"
    if count:
        speed = f"{nbytes / seconds / 1e9:.1f} GB/s"
        line = f"moved {nbytes:,} bytes in {count:,} of PyTorch's copies, at {speed}"
    print(f"streamcopy: {line}", file=sys.stderr)


def _find_fault(name: str | None, is_module: bool) -> str | None:
    if name is None:
        return "run needs a script, or -m and a module"
    if not is_module and not Path(name).exists():
        return f"there is no script at {name}"
    if is_module and not importlib.util.find_spec(name.partition(".")[0] or "-"):
        return f"there is no module named {name}"
    if not importlib.util.find_spec("torch"):
        return f"run speeds up PyTorch, which {sys.executable} does not have; install it"
    try:
        _core.settings()
    except ValueError as error:
        return str(error)
    return None


def _execute(name: str, is_module: bool) -> None:
    """The new `__main__` outlasts the script's last line, for its threads and exit handlers."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if is_module or pkgutil.get_importer(name):  # The other is a folder or a zip file.
        # It is what `python -m` calls. The public functions undo `__main__` when they return.
        vars(runpy)["_run_module_as_main"](name if is_module else "__main__", is_module)
        return
    main.__file__ = path = str(Path(name).absolute())
    main.__loader__ = SourceFileLoader("__main__", path)
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _from_the_script(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return frames


def run(arguments: argparse.Namespace) -> int:
    name = next(iter(arguments.program), None)
    if not sys.flags.safe_path:
        del sys.path[0]
    if name and not arguments.is_module and pkgutil.get_importer(name):
        sys.path.insert(0, str(Path(name).absolute()))
    elif name and not sys.flags.safe_path:
        sys.path.insert(0, str(Path.cwd() if arguments.is_module else Path(name).resolve().parent))
    if (fault := _find_fault(name, arguments.is_module)) or name is None:
        print(f"streamcopy: {fault}", file=sys.stderr)
        return 2
    sys.argv[:] = arguments.program
    if "torch" in sys.modules:  # As by a `sitecustomize`.
        fast_copies()
    else:
        sys.meta_path.insert(0, _WhenPyTorchLoads())
    atexit.register(_report, os.getpid())
    try:
        _execute(name, arguments.is_module)
    except Exception as error:
        frames = _from_the_script(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0
