"""python -m benchmarks.gpu, rehearsed. Where a card or compute-sanitizer is needed, a stand-in answers for it."""

import os
import shutil
import sys

import pytest

from benchmarks import gpu
from benchmarks.gpu_report import Outcome, report

# Synthetic figures.
ROWS = [
    {"workload": workload, "contender": who, "seconds": s and 2 * s, "resident_seconds": s}
    | {"failure": None if s else "out of time", "is_eager": who == "eager", "differs": False}
    for workload, times in {"a": (0.001, 0.008, 0.002), "b": (0.002, 0.004, None)}.items()
    for who, s in zip(("napc", "eager", "JAX"), times, strict=True)
]


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "DOCS", shutil.copy(gpu.DOCS, tmp_path / "gpu.md"))
    return gpu.DOCS


def test_a_failing_part_stops_no_other_and_a_rehearsal_leaves_the_docs(tmp_path, page, monkeypatch, capsys):
    pytest.importorskip("torch")
    tool = tmp_path / "compute-sanitizer"
    tool.write_text('#!/bin/sh\necho "$@"\nexit 7\n')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    before, selection = page.read_text(), ["--workload", "reconstruction, run 1", "--peer", "eager"]
    assert gpu.main(["speed", "racecheck", "--rehearse", "--out", str(tmp_path), *selection]) == 1
    words = (tmp_path / "racecheck.log").read_text()
    assert words.startswith("--tool racecheck --error-exitcode 99") and f"{sys.executable} -m pytest" in words
    text = (tmp_path / "report.md").read_text()
    assert text.startswith("**A rehearsal: no GPU was used") and text in capsys.readouterr().out
    assert "| racecheck | failed: exit status 7; see racecheck.log |\n| speed | passed: 2 of 2" in text
    assert page.read_text() == before


@pytest.mark.parametrize(
    ("words", "outcome", "published"),
    [([], "passed", True), ([], "failed", False), (["--rehearse"], "passed", False), (["--peer=jax"], "passed", False)],
)
def test_only_a_whole_good_run_on_a_card_reaches_the_docs(words, outcome, published, tmp_path, page, monkeypatch):
    monkeypatch.setattr(gpu, "_copy_checkout", lambda *_: None)
    monkeypatch.setattr(gpu, "_probe", lambda *_: {"description": "On a stand-in"})
    monkeypatch.setattr(gpu, "_check", lambda *_: Outcome(outcome))
    monkeypatch.setattr(gpu, "_speed", lambda *_: (Outcome("passed"), ROWS))
    assert gpu.main([*words, "--out", str(tmp_path)]) == (outcome == "failed")
    assert ("On a stand-in" in page.read_text()) == published
    assert "## The command" in page.read_text()


def test_the_table_compares_with_what_was_timed():
    text = report({"description": "On a stand-in"}, {}, ROWS, rehearsal=False)
    assert "| a | 1 | 8 | 2 | 8x | 2x |\n| b | 2 | 4 | - | 2x | 2x |" in text
    assert "| a | 2 | 16 | 4 | 8x | 2x |" in text
    assert "4x over eager PyTorch, on 2 of 2 workloads; 2x over the best peer" in text
    assert "- JAX (b): out of time" in text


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
    (tests / "test_gpu.py").write_text(f"import os, pytest\n@pytest.mark.gpu\ndef test(): {body}\n")
    assert str(gpu._check(gpu.Suite(tmp_path, tmp_path, "cuda", 1), "streams", 600)) == expected


def test_a_part_that_hangs_is_ended(tmp_path):
    assert gpu.Suite(tmp_path, tmp_path, "cuda", 1).execute("hang", ["sleep", "1000"], 0.1) is None


def test_it_finds_the_tests_that_use_a_gpu():
    found = gpu._gpu_tests(gpu.ROOT)
    assert {"tests/backends/test_conformance.py", "tests/backends/test_random_specs.py"} <= set(found)
    assert "tests/backends/test_gpu.py" not in found


def test_it_names_what_is_missing(tmp_path, capsys):
    project = {"project": {"dependencies": ["NumPy>=2", "not-there>=1"]}}
    assert gpu._lacking(project, rehearse=True)[0] == "what napc needs: pip install 'not-there>=1'"
    assert gpu.main(["--rehearse", "--workload", "nothing", "--out", str(tmp_path)]) == 2
    assert 'Cannot start: no workload has "nothing" in its title' in capsys.readouterr().err
