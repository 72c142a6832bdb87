import re
from importlib.util import find_spec

import pytest

from streamcopy import _system
from support.basics import run


def run_code(code, folder):
    """Runs a user's program and returns what it printed. A `# Prints` comment must be true."""
    for library in set(re.findall(r"import .*?(torch|safetensors)|streamcopy\.(rmm)", code)):
        if not find_spec("".join(library)):
            pytest.skip(f"needs {''.join(library)}")
        if "rmm" in library and _system.driver().simulated:
            pytest.skip("RMM needs a real GPU")
    if "async_stager" in code:
        pytest.importorskip("torch", "2.9", reason="needs PyTorch's async_stager")
    if "torch.offload(" in code and "requires_grad_(False)" in code:
        pytest.importorskip("torch", "2.8", reason="training an offloaded model needs PyTorch 2.8")
    (folder / "program.py").write_text(code)
    result = run("program.py", cwd=folder)
    assert result.returncode == 0, result.stderr
    assert [each for each in re.findall(r"# Prints (.*)", code) if each not in result.stdout] == []
    return result.stdout.strip()
