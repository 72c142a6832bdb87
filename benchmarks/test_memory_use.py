"""Memory follows use, at full size. Each case has a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

import memory_cases
from streamcopy import _system


@pytest.mark.parametrize("case", memory_cases.CASES)
def test_memory(case, note):
    if _system.driver().simulated:
        pytest.skip("needs a real GPU's memory")
    script = Path(memory_cases.__file__)
    note(subprocess.check_output([sys.executable, script, case], text=True, timeout=200).strip())
