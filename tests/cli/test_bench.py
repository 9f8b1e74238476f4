"""napc bench. Whether the peers compute the right thing is tested in tests/bench."""

import re

import pytest

from commands import LEARNER, refusal, succeed, write_spec
from napc.bench import Row

QUICK = ("--backend", "cpu", "--budget", "0.01")


@pytest.fixture
def spec(tmp_path):
    return write_spec(tmp_path / "learner.yaml", LEARNER)


def test_the_options_describe_the_call_that_is_timed(spec):
    call = ("--batch", "3", "--size", "7x5", "--steps", "4", "--gradient", "--threads", "1")
    out = succeed("bench", spec, *QUICK, *call, "--peer", "none")
    assert "learner, 7x5, 4 steps, gradient of 3 (cpu, 1 thread)" in " ".join(out.split())
    assert re.search(r"napc\W+[\d.]+\W+1\.00\W", out) and "PyTorch" not in out and "No peer" not in out


def test_the_precision_reaches_the_peers(spec, monkeypatch):
    pytest.importorskip("torch", reason="the PyTorch peers are not installed")
    monkeypatch.setattr("napc.bench.harness.time_peer", lambda _, problem, *rest: Row(problem.network.precision, 1.0))
    assert "bfloat16" in succeed("bench", spec, *QUICK, "--peer", "eager", "--precision", "bfloat16")


def test_without_peers_it_says_how_to_get_them(spec, monkeypatch):
    monkeypatch.setattr("napc.bench.peers.find_spec", lambda _: None)
    assert "pip install 'napc[bench]' brings" in succeed("bench", spec, *QUICK)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--peer", "halide"], 'has no peer "halide"; choose from eager'),
        (["--size", "large"], "'large' is not WIDTHxHEIGHT"),
        (["--budget", "nan"], "nan is not a number of seconds above 0"),
        (["--backend", "reference"], "is not timed; use cpu or cuda"),
        (["--set", "sid=5"], 'did you mean "side"?'),
        (["--layout", "absent.yaml"], "absent.yaml: "),
    ],
)
def test_refusals(spec, words, message):
    assert message in refusal("bench", spec, *QUICK, *words)
