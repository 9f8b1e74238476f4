"""File names and warnings, as they reach the terminal."""

import io
import sys
import warnings

import pytest

from commands import ADDER, call, refusal, write_noise, write_spec
from napc.cli import main, options
from napc_runtime import toolchain

NAME = "a\x1b[2J\x9b\r\u202e"


@pytest.mark.parametrize(
    "words",
    [
        ["check", f"{NAME}.yaml"],
        ["check", "adder.yaml", NAME],
        ["compile", "adder.yaml", "--weights", NAME],
        ["export", "adder.yaml", "--no-gradient", "--no-step", "-o", NAME],
        ["run", "adder.yaml", NAME, "-o", "out", "--backend", "reference"],
    ],
)
def test_control_characters_are_spelled_out(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    write_spec("adder.yaml", ADDER)
    _, out, err = call(*words)
    assert r"a\x1b[2J\x9b" in out + err and (out + err).replace("\n", "").isprintable()


def test_a_line_feed_in_a_name_starts_no_line(tmp_path):
    spec = write_spec(tmp_path / "adder.yaml", ADDER)
    assert refusal("run", spec, "a\nb.png", "-o", tmp_path, "--backend", "reference") == (
        "a\\nb.png: cannot be read: No such file or directory\n"
    )


def test_a_warning_is_one_line_and_shown_once(monkeypatch):
    def summarise(network):
        warnings.warn("little memory", stacklevel=1)
        warnings.warn("little memory", stacklevel=1)
        return ""

    monkeypatch.setattr(options, "summarise", summarise)
    assert call("check", "contrast_norm").err == "warning: little memory\n"


def test_a_slow_build_shows_on_a_terminal(tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    write_noise(tmp_path / "in/a.png")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NAPC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(toolchain, "_SLOW_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    words = ["run", write_spec(tmp_path / "adder.yaml", ADDER), tmp_path / "in/a.png", "-o", tmp_path / "out"]
    assert main([*map(str, words), "--backend", "cpu"]) == 0
    assert "Building kernels" in terminal.getvalue() and r"\x1b" not in terminal.getvalue()
