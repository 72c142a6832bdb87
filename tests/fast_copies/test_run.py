"""`streamcopy run` beside plain `python`."""

import re
import zipfile

import pytest

from support.basics import run

pytest.importorskip("torch", reason="needs PyTorch")

SHOWS_ITSELF = """
import atexit, pickle, sys
class Mine: ...
print(__name__, __file__, __package__, __spec__ and __spec__.name, sys.argv, sys.path[0])
print(sorted(each for each in ("torch", "numpy") if each in sys.modules))
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Mine()))) is Mine))
"""
NOTHING = "streamcopy: moved 0 bytes"


def under_run(*arguments, cwd, **variables):
    return run("-m", "streamcopy", "run", *arguments, cwd=cwd, **variables)


@pytest.mark.parametrize(
    "program", ["work/main.py", "-m work.main", "-m work", "work", "work.zip", "link.py"]
)
def test_a_program_sees_what_it_sees_under_python(program, tmp_path):
    (tmp_path / "work").mkdir()
    for name in "main.py", "__main__.py":
        (tmp_path / "work" / name).write_text(SHOWS_ITSELF)
    (tmp_path / "link.py").symlink_to("work/main.py")
    with zipfile.ZipFile(tmp_path / "work.zip", "w") as archive:
        archive.writestr("__main__.py", SHOWS_ITSELF)
    command = [*program.split(), "--epochs", "3", "-m", "--", "-h", "--version"]
    ours, plain = under_run(*command, cwd=tmp_path), run(*command, cwd=tmp_path)
    assert (ours.returncode, ours.stdout) == (0, plain.stdout)
    assert plain.stdout.endswith("[]\nTrue\n")
    assert ours.stderr.startswith(NOTHING)
    assert ours.stderr.count("\n") == 1


@pytest.mark.parametrize(
    "ending",
    [
        "raise SystemExit(7)",
        "raise SystemExit('no data')",
        "raise ValueError('mine')",
        "open('missing.txt')",
        "def (",
        "import os; os._exit(3)",
        "raise KeyboardInterrupt",
    ],
)
def test_its_status_and_its_errors_are_its_own(ending, tmp_path):
    (tmp_path / "main.py").write_text(ending)
    ours, plain = under_run("main.py", cwd=tmp_path), run("main.py", cwd=tmp_path)
    assert ours.returncode == plain.returncode != 0
    if "Keyboard" not in ending:
        assert ours.stderr.partition(NOTHING)[0] == plain.stderr


@pytest.mark.parametrize(
    ("arguments", "variables", "complaint"),
    [
        ([], {}, "needs a script"),
        (["gone.py"], {}, "there is no script at gone.py"),
        (["-m", "gone"], {}, "there is no module named gone"),
        (["main.py"], {"STREAMCOPY_CHUNK_SIZE": "much"}, "STREAMCOPY_CHUNK_SIZE"),
    ],
)
def test_bad_input_is_named_and_nothing_runs(arguments, variables, complaint, tmp_path):
    (tmp_path / "main.py").write_text("print('ran')")
    result = under_run(*arguments, cwd=tmp_path, **variables)
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr
    assert result.stderr.count("\n") == 1


def test_a_missing_pytorch_is_named(tmp_path):
    (tmp_path / "main.py").write_text("print('ran')")
    code = "import sys, runpy; sys.modules['torch'] = None; runpy.run_module('streamcopy')"
    result = run("-c", code, "run", "main.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert "PyTorch" in result.stderr


def test_it_starts_no_driver_and_its_children_are_the_scripts(tmp_path):
    (tmp_path / "main.py").write_text("""
import multiprocessing, os, sys, torch
def work(): print(__name__, flush=True)
if __name__ == "__main__":
    print("streamcopy_sim" in open("/proc/self/maps").read(), torch.cuda.is_initialized())
    sys.stdout.flush()
    (child := multiprocessing.get_context("spawn").Process(target=work)).start()
    child.join()
    if os.fork(): os.wait()
""")
    result = under_run("main.py", cwd=tmp_path, STREAMCOPY_DRIVER="sim")
    assert result.stdout.split() == ["False", "False", "__mp_main__"]
    assert result.stderr.count(NOTHING) == 1


TRAINS = """
import os
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("ONLY", "0")
import torch
if not torch.cuda.is_available():
    raise SystemExit(5)
data = torch.rand(8, 1 << 20)
loader = torch.utils.data.DataLoader(data, batch_size=2, num_workers=2)
for _ in range(2):
    assert torch.equal(torch.cat([each.cuda() for each in loader]).cpu(), data)
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    "launcher", ["", "-m torch.distributed.run --nnodes 1 --master-port 29517"]
)
def test_it_says_what_it_moved(launcher, tmp_path):
    (tmp_path / "main.py").write_text(TRAINS)
    result = run(*launcher.split(), "-m", "streamcopy", "run", "main.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert re.search(r"moved 134,217,728 bytes in 10 of PyTorch's .* \d+\.\d GB/s", result.stderr)


@pytest.mark.gpu
def test_the_script_may_still_choose_its_devices(tmp_path):
    (tmp_path / "main.py").write_text(TRAINS)
    assert under_run("main.py", cwd=tmp_path, ONLY="").returncode == 5
