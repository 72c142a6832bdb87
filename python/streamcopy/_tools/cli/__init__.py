"""The `streamcopy` command. Each subcommand imports what it needs when it runs."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from streamcopy import CudaError, __version__, _core


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="streamcopy", description="Lifetime-safe asynchronous copies for CUDA."
    )
    parser.add_argument("--version", action="version", version=f"streamcopy {__version__}")
    parser.add_argument(
        "--cmake-dir", action="store_true", help="print the folder for -Dstreamcopy_DIR"
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    commands.add_parser("info", help="show the driver, devices, features and settings")
    commands.add_parser("demo", help="show the promises at work, on the simulator if need be")
    run = commands.add_parser(
        "run",
        help="run a script with PyTorch's own copies made faster",
        usage="streamcopy run [-h] (SCRIPT | -m MODULE) [ARGUMENT ...]",
    )
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module by its name")
    run.add_argument("program", nargs=argparse.REMAINDER, help="the script, and its arguments")
    bench = commands.add_parser("bench", help="time copies beside RMM, CuPy and PyTorch")
    tune = commands.add_parser("tune", help="find this GPU's thresholds")
    for command in (bench, tune):
        command.add_argument("--quick", action="store_true", help="fewer rounds, up to 16 MiB")
    tune.add_argument("--device", type=int, help="the device's number (default: the current one)")
    tune.add_argument("--max-size", metavar="SIZE", help="the largest copy (default: 256MiB)")
    tune.add_argument("--save", action="store_true", help="write the profile that copies will use")
    for name, what in (("json", "the whole result"), ("csv", "the measurements")):
        tune.add_argument(
            f"--{name}",
            nargs="?",
            const="-",
            metavar="FILE",
            help=f"write {what} to FILE, or to standard output",
        )
    tune.add_argument("--plot", metavar="FILE.png", help="draw the sweep (needs matplotlib)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.cmake_dir:
        print(Path(_core.__file__).parent / "lib" / "cmake" / "streamcopy")
        return 0
    if arguments.command is None:
        parser.print_help()
        return 2
    command = importlib.import_module(f"{__name__}.{arguments.command}")
    if arguments.command == "run":  # The script's errors are its own.
        return int(command.run(arguments))
    try:
        command.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (CudaError, MemoryError, OSError, ValueError) as error:
        print(f"streamcopy: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("streamcopy: interrupted", file=sys.stderr)
        return 130
    return 0
