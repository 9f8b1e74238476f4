"""python -m benchmarks.gpu, rehearsed. Where a card or one of NVIDIA's tools is needed, a stand-in answers for it."""

import os
import shutil
import sys
from zipfile import ZipFile

import pytest

from benchmarks.gpu import checks, command, merge, wheels
from benchmarks.gpu.report import DEFAULTS, OUT_OF_TIME, STRICT, Call, Outcome, judge, report, worst_workload
from benchmarks.gpu.suite import ROOT, Suite


def row(workload, contender, milliseconds, part="speed", failure=OUT_OF_TIME):
    """Synthetic figures: calls from the host take twice as long, and a peer's defaults half as long."""
    settings = {STRICT: milliseconds, DEFAULTS: milliseconds / 2} if milliseconds else {}
    times = {name: {"resident": ms / 1000, "host": ms / 500} for name, ms in settings.items()}
    found = {"times": times, "failure": None if milliseconds else failure, "differs": False}
    return {"part": part, "workload": workload, "contender": contender, "strongest": ["JAX"], **found}


def call(rows, began="2030-01-01 10:00:00", machine="On a stand-in", rehearsal=False):
    return Call(machine, began, "c0ffee", rehearsal, {rows[0]["part"]: judge(rows)}, rows)


ROWS = [
    row(workload, contender, ms)
    for workload, times in {"a": (1, 8, 2), "b": (2, 4, None)}.items()
    for contender, ms in zip(("napc", "PyTorch eager", "JAX"), times, strict=True)
]


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.setattr(merge, "PAGE", shutil.copy(merge.PAGE, tmp_path / "gpu.md"))
    return merge.PAGE


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    def install(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return install


def test_a_failing_part_stops_no_other_and_a_call_leaves_one_archive(tmp_path, page, stand_in, capsys):
    pytest.importorskip("torch")
    stand_in("compute-sanitizer", 'echo "$@"; exit 7')
    out, before = tmp_path / "out", page.read_text()
    selection = ["--workload", "reconstruction, run 1", "--peer", "eager"]
    assert command.main(["speed", "racecheck", "--rehearse", "--out", str(out), *selection]) == 1
    (archive,) = out.iterdir()
    with ZipFile(archive) as files:
        words, text = (files.read(name).decode() for name in ("racecheck.log", "report.md"))
    assert words.startswith("--tool racecheck --error-exitcode 99") and f"{sys.executable} -m pytest" in words
    assert text.startswith("**A rehearsal: no GPU was used") and text in capsys.readouterr().out
    assert "| racecheck | failed: exit status 7; see racecheck.log |" in text and "| speed | passed: 2 of 2" in text
    assert "none over the best peer" in text
    assert merge.main([str(archive)]) == 0 and text in capsys.readouterr().out
    assert page.read_text() == before


def test_the_archives_of_several_calls_reach_the_docs(tmp_path, page):
    threads = {**row("a", "napc", 1, "threads"), "times": {"1": {"host": 0.004}, "2": {"host": 0.0025}}}
    calls = [call([row("b", "JAX", 16)], "2030-01-01 11:00:00"), call(ROWS), call([threads], "2030-01-02 09:00:00")]
    archives = [tmp_path / f"{n}.zip" for n in range(3)]
    (results := tmp_path / "results").mkdir()
    for found, archive in zip(calls, archives, strict=True):
        command._pack(Suite(tmp_path, results, "cuda", 1), found, archive)
    assert merge.main(list(map(str, archives))) == 0
    text = page.read_text()
    assert "| speed | passed: 6 of 6 contenders and workloads timed | 2030-01-01 | c0ffee |" in text
    assert "| b | 2 | 4 / 2 | 16 / 8 | 2x / 1x | 2x / 1x |" in text and "| a | 4 | 2.5 (1.6x) |" in text
    assert "4x / 2x over eager PyTorch; 2x / 1x over the best peer" in text
    assert "Nothing has run on a GPU" not in text and "## Running the checks on a GPU" in text


def test_what_is_no_archive_is_refused(page, capsys):
    with pytest.raises(SystemExit):
        merge.main([str(page)])
    assert "gpu.md is no archive of python -m benchmarks.gpu" in capsys.readouterr().err


def test_a_workload_without_its_strongest_peers_has_no_best_peer():
    text = report([call(ROWS)])
    assert "| a | 1 | 8 / 4 | 2 / 1 | 8x / 4x | 2x / 1x |\n| b | 2 | 4 / 2 | - | 2x / 1x | - |" in text
    assert "| a | 2 | 16 / 8 | 4 / 2 | 8x / 4x | 2x / 1x |" in text
    assert "none over the best peer, which 1 of them lack" in text and "- JAX (b): out of time" in text
    assert str(judge(ROWS)) == "incomplete: 5 of 6 contenders and workloads timed"


def test_bfloat16_has_a_table_of_its_own_with_the_peers_under_autocast():
    text = report([call([row("a", "napc", 1, "bfloat16"), row("a", "PyTorch eager", 8, "bfloat16")])])
    assert "The eight workloads in bfloat16" in text and "| a | 1 | 4 | 4x | - |" in text


def test_only_napcs_own_faults_and_differences_fail_a_part():
    assert judge([row("a", "PyTorch eager", None, failure="no driver")]).status == "passed"
    assert judge([row("a", "napc", None, failure="illegal address")]).status == "failed"
    assert judge([{**row("a", "PyTorch eager", None), "differs": True}]).status == "failed"


def test_a_ratio_never_has_two_machines_and_a_time_survives_a_later_lack_of_time():
    later = "2030-01-01 11:00:00"
    text = report([call(ROWS), call([row("b", "JAX", 16)], later, "On another"), call([row("a", "JAX", None)], later)])
    assert "| b | 2 | 4 / 2 | - | 2x / 1x | - |" in text and "| b | - | 16 / 8 | - | - |" in text
    assert "| a | 1 | 8 / 4 | 2 / 1 |" in text


def test_the_worst_workload_is_profiled(tmp_path, stand_in):
    assert worst_workload([*ROWS, row("c", "napc", 4, "eight"), row("c", "JAX", 3, "eight")]) == "c"
    suite = Suite(tmp_path, tmp_path, "cuda", 1)
    stand_in("ncu", 'echo "$@"')
    assert str(checks.profile(suite, "c", 600)) == "failed: no kernel was profiled; see profile.log"
    stand_in("ncu", 'echo "$@"; touch profile.ncu-rep')
    assert checks.profile(suite, "c", 600) == Outcome("passed", "c; see profile.txt")
    recording, printing = suite.last_lines("profile", 2).splitlines()
    assert "--clock-control none" in recording and recording.endswith("benchmarks.gpu.profiled --backend=cuda c")
    assert printing.startswith("--import")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("assert os.environ['NAPC_TEST_GPU_BACKEND'] == 'cuda'", "passed: 1 passed, 0 failed, 0 skipped"),
        ("assert False", "failed: 0 passed, 1 failed, 0 skipped; see streams.log"),
        ("pytest.skip()", "failed: 0 passed, 0 failed, 1 skipped; see streams.log"),
    ],
)
def test_what_counts_as_passing(body, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tests := tmp_path / "tests" / "backends").mkdir(parents=True)
    (tests / "plans.py").write_text("import pytest\nneeds_gpu = pytest.mark.gpu\n")
    (tests / "test_gpu.py").write_text(
        f"import os, pytest\nfrom plans import needs_gpu\n@needs_gpu\ndef test(): {body}\n"
    )
    assert str(checks.tests(Suite(tmp_path, tmp_path, "cuda", 1), "streams", 600)) == expected


def test_a_part_that_hangs_is_ended(tmp_path):
    assert Suite(tmp_path, tmp_path, "cuda", 1).execute("hang", ["sleep", "1000"], 0.1) is None


def test_each_file_with_tests_for_a_gpu_is_in_one_part():
    parts = [checks.test_files(ROOT, part) for part in command.CHECKS if part not in ("memcheck", "racecheck")]
    files = [file for part in parts for file in part]
    assert all(parts) and len(set(files)) == len(files)
    assert {"tests/backends/test_conformance.py", "tests/backends/test_gpu.py"} <= set(files)


def test_wheels_bring_what_a_machine_lacks(tmp_path, monkeypatch):
    """From a folder of two synthetic wheels, in place of a registry."""
    (index := tmp_path / "index").mkdir()
    for name, needs in {"not_there": "Requires-Dist: is-there\n", "is_there": ""}.items():
        with ZipFile(index / f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{needs}")
            wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{name}-1.dist-info/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    monkeypatch.setattr(wheels, "_requirements", lambda: ["NumPy>=2", "not-there>=1"])
    (installed := tmp_path / "installed.txt").write_text("numpy==2.5.2\nIs.There==1\n")
    suite, folder = Suite(tmp_path, tmp_path, "cuda", 1), tmp_path / "wheels"
    assert next(wheels.lacking(suite.site, rehearse=True)).startswith("'not-there>=1'; install them, or bring them")
    assert wheels.main(["--installed", str(installed), "--out", str(folder)]) == 0
    assert wheels.not_installed(folder) == [folder / "not_there-1-py3-none-any.whl"]
    assert suite.execute("start", wheels.unpacking(wheels.not_installed(folder), suite.site), 600) == 0
    assert not any("not-there" in lack for lack in wheels.lacking(suite.site, rehearse=True))


def test_refusals(tmp_path, capsys):
    assert command.main(["--rehearse", "--peer", "onnx", "--out", str(tmp_path)]) == 2
    assert 'Cannot start: there is no peer "onnx"; choose from compile-graph' in capsys.readouterr().err
    with pytest.raises(SystemExit):
        command.main(["profile"])
    assert "profile takes a --workload" in capsys.readouterr().err
