"""python -m benchmarks.cpu, with one small workload in place of the ten."""

import pytest

from benchmarks.cpu import command, speed
from benchmarks.workloads import Case
from cases import FOLDER
from napc.bench import Workload


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "TEN", [Case(FOLDER / "gated.yaml", Workload(2))])
    monkeypatch.setattr(command, "PAGE", tmp_path / "benchmarks.md")
    return command.PAGE


def test_a_part_updates_only_its_own_table(page):
    before, after = (
        "Text\n<!-- begin threads -->\n",
        "<!-- end threads -->\n<!-- begin ten -->\nkept\n<!-- end ten -->\n",
    )
    page.write_text(f"{before}stale\n{after}")
    assert command.main(["--only", "threads", "--seconds", "0.001", "--write"]) == 0
    text = page.read_text()
    assert text.startswith(f"{before}| Workload") and text.endswith(after)
    assert "| gated, run 2 |" in text and "--only threads` on " in text and "stale" not in text


def test_the_first_part_writes_ratios_and_a_chart(page, monkeypatch):
    pytest.importorskip("torch", reason="the PyTorch peers are not installed")
    monkeypatch.setattr("napc.bench.peers.PEERS", {"eager": command.PEERS["eager"]})
    page.write_text("<!-- begin ten -->\n<!-- end ten -->\n")
    assert command.main(["--only", "ten", "--threads", "1", "--seconds", "0.001", "--write"]) == 0
    assert "PyTorch eager" in page.read_text() and "geometric mean" in page.read_text()
    assert (page.parent / "images" / "benchmarks.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--only", "tne"], '"tne" is no part, no peer and in no title'),
        (["--only", "jax", "--write"], "--write replaces whole tables"),
        (["--napc-only", "--write"], "--write replaces whole tables"),
        (["--weights", "absent"], "absent is no folder with files NAME.safetensors"),
    ],
)
def test_refusals(page, capsys, words, message):
    with pytest.raises(SystemExit):
        command.main(words)
    assert message in capsys.readouterr().err and not page.exists()


def test_it_says_how_to_install_openvino(monkeypatch, capsys):
    monkeypatch.setattr(command, "find_spec", lambda package: package != "openvino")
    with pytest.raises(SystemExit):
        command.main(["--only", "eight"])
    assert "pip install --no-deps openvino" in capsys.readouterr().err
