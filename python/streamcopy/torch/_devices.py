"""PyTorch's device and streams. Without CUDA, as on the simulator, the host stands in for a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

import streamcopy as sc


@cache
def _gpu_type() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def is_on_gpu(tensor: Any) -> bool:
    return bool(tensor.device.type == _gpu_type())


def current_gpu() -> Any:
    return torch.empty(0, device=_gpu_type()).device


def current_stream(device: Any) -> Any:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


@cache
def _side_stream(device: Any) -> Any:
    return torch.cuda.Stream(device)


def stash_on_a_side_stream(tensor: Any) -> sc.Stash:
    """It follows the current stream, which does not wait for it."""
    if not (current := current_stream(tensor.device)):
        return sc.stash(tensor)
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("activations cannot be offloaded in a graph; capture without that")
    (side := _side_stream(tensor.device)).wait_stream(current)
    with torch.cuda.stream(side):
        return sc.stash(tensor)


def restore_anew(kept: sc.Stash, device: Any) -> sc.Upload:
    """For a stash of one tensor of bytes."""
    on_host = device.type != "cuda"
    return kept.restore(out=torch.empty(kept.nbytes, dtype=torch.uint8) if on_host else None)


@contextmanager
def outside_autograd() -> Iterator[None]:
    """What is made inside is an ordinary tensor, whatever mode the program is in."""
    if not (torch.is_inference_mode_enabled() or torch.is_grad_enabled()):
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield
