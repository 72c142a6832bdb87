"""The programs of release 0.1 still run. Those in `first_release` are frozen: never edit them."""

import os
import subprocess
from pathlib import Path

import pytest

import streamcopy as sc
from streamcopy import _core
from support.basics import TESTS, run

FROZEN = TESTS / "first_release"


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("double_buffer", "32 messages arrived intact"),
        ("kv_cache_offload", "96 pages restored intact"),
        ("prefetch_input_loop", "20 batches arrived intact"),
    ],
)
def test_its_examples_run(name, printed):
    if name == "prefetch_input_loop":
        pytest.importorskip("torch", reason="needs PyTorch")
    result = run(FROZEN / f"{name}.py")
    assert (result.returncode, result.stdout.strip()) == (0, printed), result.stderr


def test_its_cpp_consumer_builds_against_the_installed_library_and_runs(tmp_path):
    package, program = Path(_core.__file__).parent, tmp_path / "consumer"
    flags = [
        f"-I{package}/include",
        f"-L{package}/lib",
        f"-Wl,-rpath,{package}/lib",
        "-lstreamcopy",
    ]
    compiler = os.environ.get("CXX", "c++")
    subprocess.run(
        [compiler, "-std=c++20", FROZEN / "consumer.cpp", *flags, "-o", program], check=True
    )
    assert subprocess.run([program], timeout=120).returncode == 0


def test_its_tuples_unpack_as_they_did():
    counters = "pending staging_bytes staging_in_use pinned_bytes device_in_use events threads"
    assert (sc.Stats._fields, len(sc.stats())) == (tuple(counters.split()), 7)
    assert sc.Plan._fields == ("api", "prefer_overlap", "staged", "reason")
    assert sc.Setting._fields == ("value", "unit", "origin", "default")
