"""`streamcopy info`."""

import argparse

from tabulate import tabulate

import streamcopy as sc
from streamcopy import _system
from streamcopy._config import profiles


def _print_device(number: int) -> None:
    device = _system.device(number)
    features = sc.mem_op_features(number)._asdict()
    refusal = sc.warm_up(number)
    print(
        f"device {number}: {device.name}, compute capability "
        f"{device.capability[0]}.{device.capability[1]}, {device.multiprocessors} SMs, "
        f"{device.free_bytes / 2**30:.1f} of {device.total_bytes / 2**30:.1f} GiB free"
    )
    print(f"  copy kernel: {'no, ' + refusal if refusal else 'yes'}")
    listed = ", ".join(f"{name} {'yes' if has else 'no'}" for name, has in features.items())
    print(f"  memory operations: {listed}")


def run(_: argparse.Namespace) -> None:
    print(f"streamcopy {sc.__version__}")
    try:
        driver = _system.driver()
    except sc.CudaError as error:
        print(f"driver: {error}")
    else:
        print(f"driver: CUDA {driver.release} ({driver.library})")
        if driver.simulated:
            print(f"  {_system.SIMULATOR_NOTICE}")
        print(f"  batch call: {'yes' if driver.has_batch else 'no, it needs CUDA 12.8'}")
        for number in range(driver.device_count):
            _print_device(number)
        print(f"profile: {profiles.outcome}")
    rows = [
        (name, _system.format_setting(now.value, now.unit), now.origin)
        for name, now in sc.settings().items()
    ]
    print()
    print(tabulate(rows, ["setting", "value", "from"], disable_numparse=True))
