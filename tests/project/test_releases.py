"""The programs of earlier releases still run. Those in `*_release` are frozen: never edit them."""

import os
import subprocess
from pathlib import Path

import pytest

import streamcopy as sc
from streamcopy import _core
from support.basics import TESTS
from support.programs import run_code

PRINTED = {
    "first_release/double_buffer": "32 messages arrived intact",
    "first_release/kv_cache_offload": "96 pages restored intact",
    "first_release/prefetch_input_loop": "20 batches arrived intact",
    "second_release/checkpoint": "6 tensors saved as they were, and loaded again",
    "second_release/double_buffer": "32 messages arrived intact",
    "second_release/embedding_gradient": "2048 gradients added",
    "second_release/kv_cache_offload": "3 sequences swapped out and back, intact",
    "second_release/prefetch_input_loop": "20 batches arrived intact",
    "second_release/readme_prefetch": "64, 3, 32, 32",
    "second_release/readme_rmm": "b'abc'",
    "second_release/readme_upload": "[0. 1. 2.]",
}


@pytest.mark.parametrize(
    "name", sorted(f"{each.parent.name}/{each.stem}" for each in TESTS.glob("*_release/*.py"))
)
def test_a_released_program_runs(name, tmp_path):
    assert PRINTED[name] in run_code((TESTS / f"{name}.py").read_text(), tmp_path)


@pytest.mark.parametrize("release", ["first_release", "second_release"])
def test_a_cpp_consumer_builds_against_the_installed_library_and_runs(release, tmp_path):
    package, program = Path(_core.__file__).parent, tmp_path / "consumer"
    flags = [
        f"-I{package}/include",
        f"-L{package}/lib",
        f"-Wl,-rpath,{package}/lib",
        "-lstreamcopy",
    ]
    compiler = os.environ.get("CXX", "c++")
    subprocess.run(
        [compiler, "-std=c++20", TESTS / release / "consumer.cpp", *flags, "-o", program],
        check=True,
    )
    assert subprocess.run([program], timeout=120).returncode == 0


def test_the_tuples_unpack_as_they_did():
    counters = "pending staging_bytes staging_in_use pinned_bytes device_in_use events threads"
    assert (sc.Stats._fields, len(sc.stats())) == (tuple(counters.split()), 7)
    assert sc.Plan._fields == ("api", "prefer_overlap", "staged", "reason")
    assert sc.Setting._fields == ("value", "unit", "origin", "default")
