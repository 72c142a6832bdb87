"""The command line."""

import csv
import json
import re
from pathlib import Path

import pytest

from streamcopy import _system
from streamcopy._tools import bench, cli
from streamcopy._tools.bench import method
from support.basics import run

TINY = ("tune", "--quick", "--max-size", "4 kib")


def streamcopy(*arguments, status=0, **variables):
    result = run("-m", "streamcopy", *arguments, **variables)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def test_info_shows_features_and_where_settings_came_from():
    variables = {"STREAMCOPY_DRIVER": "sim", "STREAMCOPY_SIM_VERSION": 12040}
    text = streamcopy("info", STREAMCOPY_CHUNK_SIZE="1MiB", **variables).stdout
    assert "copy kernel: no, the kernel needs a CUDA 12.8" in text
    assert "wait_nor yes, flush yes, atomic_reduction no" in text
    assert re.search(r"chunk_size +1 MiB +environment\ninline_size +96 KiB +default", text)


def test_without_a_gpu_info_says_so_and_the_measuring_commands_fail():
    assert "no CUDA driver" in streamcopy("info", STREAMCOPY_DRIVER="libmissing.so").stdout
    for command in ("tune", "bench"):
        result = streamcopy(command, status=1, STREAMCOPY_DRIVER="libmissing.so")
        assert "no CUDA driver" in result.stderr


def test_the_demo_checks_bytes_and_says_where_it_runs():
    text = streamcopy("demo", STREAMCOPY_DRIVER=None).stdout
    assert "What arrives: [9 9 9 9]" in text
    assert text.count("  ok  ") == 9
    assert re.search(r"weights cross the link in 7\d% of their bytes", text)
    assert ("This is the simulator" in text) != ("plain driver call" in text)


def test_the_demos_speed_table_has_the_plain_call_and_the_limit():
    workloads = [bench.beside_plain_call()[0], bench.restoring_a_stash(1 << 16)]
    header, _, upload, restore = bench.report(workloads, rounds=1).splitlines()
    assert re.search(r"streamcopy +\| plain driver call +\| limit", header)
    assert "upload, 4 KiB pageable" in upload
    assert "restore 64 KiB of bfloat16, compressed" in restore


def test_bench_prints_the_table_and_judges_no_simulated_time():
    result = run("-m", "streamcopy", "bench", "--quick")
    assert "download into 16 MiB pageable" in result.stdout
    assert "1 MiB after 5 ms idle" in result.stdout
    missed = result.stdout.count("MISSED")
    assert (result.returncode, result.stderr.count("MISSED")) == (min(missed, 1), missed)
    assert not _system.driver().simulated or not re.search("met,|MISSED", result.stdout)


def test_bench_fails_and_lists_a_miss(monkeypatch, capsys):
    timings = {"streamcopy": method.Timing(3, 1), "peer": method.Timing(2, 1)}
    monkeypatch.setattr(bench, "find_peers", lambda: ([], {}))
    monkeypatch.setattr(method, "measure", lambda *_: timings)
    real = _system.driver()._replace(simulated=False)
    monkeypatch.setattr(_system, "driver", lambda: real)
    with pytest.raises(SystemExit, match=r"1 MiB pageable: MISSED, 0\.67x against a target of 1x"):
        cli.main(["bench", "--quick"])
    assert "3000.00 ms (1000.00 ms)" in capsys.readouterr().out


def test_tune_writes_each_format_and_a_profile_that_is_then_used(tmp_path):
    pytest.importorskip("matplotlib", reason="needs matplotlib")
    files = ("--csv", tmp_path / "t.csv", "--plot", tmp_path / "t.png")
    variables = {"XDG_CONFIG_HOME": tmp_path, "STREAMCOPY_PROFILE": None}
    result = streamcopy(*TINY, "--device", 0, "--save", "--json", *files, **variables)
    document = json.loads(result.stdout)
    rows = list(csv.DictReader((tmp_path / "t.csv").read_text().splitlines()))
    assert len(rows) == len(document["measurements"]) == 7 * 3 * 2 * 3
    assert (tmp_path / "t.png").read_bytes().startswith(b"\x89PNG")
    assert result.stderr.endswith(document["threshold"]["verdict"] + "\n")
    assert re.search(r"overlap_threshold .* profile", streamcopy("info", **variables).stdout)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (["--max-size", "big"], "max_size is 'big'"),
        (["--max-size", "1"], "at least 1KiB"),
        (["--device", "99"], "device 99 does not exist"),
        (["--json", "--csv"], "the same place"),
        (["--csv", "/no/such/folder/t.csv"], "cannot be written"),
    ],
)
def test_tune_refuses_bad_options_before_it_measures(options, text):
    assert text in streamcopy("tune", *options, status=1).stderr


def test_cmake_dir_has_the_package():
    folder = Path(streamcopy("--cmake-dir").stdout.strip())
    assert (folder / "streamcopy-config.cmake").is_file()
