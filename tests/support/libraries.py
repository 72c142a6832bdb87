"""Optional libraries, for the tests that use the real ones."""

import functools
import importlib
import sys

import pytest

import streamcopy as sc


@functools.cache
def _let_torchvision_load():
    """Its wheels are built for PyTorch with CUDA. Beside any other, two operators are missing."""
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    if "torchvision" not in sys.modules and not torch.version.cuda:
        for name in "nms", "qnms":
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")


def library(name):
    """PyTorch, or a library that is built on it."""
    _let_torchvision_load()
    return pytest.importorskip(name, reason=f"needs {name}")


def is_on_the_gpu(array):
    return isinstance(array, sc.DeviceArray) or array.is_cuda


def as_tensors(batch):
    """Beside the simulator, PyTorch has no GPU, so a batch has DeviceArrays and is brought back."""
    trees = importlib.import_module("torch.utils._pytree")
    return trees.tree_map_only(sc.DeviceArray, lambda each: sc.to_host(each, like="torch"), batch)
