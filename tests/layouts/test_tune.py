"""The search runs real kernels against a scripted clock, so that no test depends on a time."""

from dataclasses import replace

import pytest
import yaml
from pyramids import pyramid

from commands import ADDER, call, refusal, succeed, write_spec
from napc.bench.workload import Workload
from napc.bundle.layout_file import load_layout
from napc.schedule.gpu_machine import CARDS
from napc.schedule.layout import Layout, TargetLayout
from napc.spec import load_network
from napc.tuning import search
from napc.tuning.candidates import Candidate, candidates
from napc.tuning.explain import plan_call

NETWORK = load_network(yaml.safe_load(ADDER))


@pytest.fixture
def script(monkeypatch):
    """Sets what each plan takes, and what it adds to its results. Only those plans are candidates."""

    def apply(seconds, errors=()):
        real, timed = search.napc_contender, []

        def contender(net, problem):
            made = real(net, problem)
            made.call()
            kind = net.plan.split("_")[1].replace("latency", "tiled")

            def resident():
                timed.append(kind)
                if seconds[kind] is None:
                    raise KeyboardInterrupt
                return seconds[kind]

            return replace(
                made, call=lambda: {k: v + (kind in errors) for k, v in made.call().items()}, resident=resident
            )

        monkeypatch.setattr(search, "napc_contender", contender)
        monkeypatch.setattr(search, "wall_clock", lambda call: call())
        monkeypatch.setattr(search, "_DUEL_SECONDS", 0)
        monkeypatch.setattr(search, "candidates", lambda *_: [Candidate(p, TargetLayout(p)) for p in seconds])
        return timed

    return apply


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_spec(tmp_path / "adder.yaml", ADDER)


def tune(spec, *options):
    return call("tune", spec, "--backend", "cpu", "--budget", 1000, *options)


def written():
    return load_layout(NETWORK, "adder.layout.yaml")


def test_the_fastest_is_written_and_the_other_target_kept(spec, script):
    script({"columns": 3e-3, "examples": 2e-3, "sweep": 2.5e-3})
    start = write_spec("start.yaml", {"napc": 1, "cuda": {"threads": 64}})
    result = tune(spec, "--layout", start)
    assert result.status == 0
    assert written() == Layout(TargetLayout("examples"), TargetLayout(threads=64))
    assert "1.50x the best's speed: kept" in result.out and "0.80x the best's speed\n" in result.out
    text = spec.with_name("adder.layout.yaml").read_text()
    assert "# Measured 2 ms a call, 1.50x as fast as the default's 3 ms." in text
    assert "  plan: examples  # a vector's lanes hold examples\n" in text


def test_a_wrong_candidate_is_never_timed(spec, script):
    timed = script({"columns": 3.0, "examples": 1.0}, errors=["examples"])
    assert "wrong, so not timed: " in tune(spec).out
    assert written() == Layout() and set(timed) == {"columns"}


def test_the_default_replaces_a_slower_layout_in_the_spec(spec, script):
    script({"columns": 1.0, "examples": 1.2, "sweep": 0.99})
    write_spec(spec, ADDER + "layout: {cpu: {plan: examples}}\n")
    assert "No layout tried was faster than the default" in tune(spec).out
    assert load_layout(load_network(spec), "adder.layout.yaml") == Layout()


def test_the_budget_ends_the_search(spec, script):
    script({"columns": 3.0, "examples": 1.0})
    assert "Tried 1 layout: the time is up" in tune(spec, "--budget", 1e-9).out
    assert written() == Layout()


def test_an_interrupt_keeps_the_best_so_far(spec, script):
    script({"columns": 3.0, "examples": 2.0, "sweep": None})
    assert tune(spec).status == 130
    assert written().cpu.plan == "examples"


def test_a_whole_search_on_the_simulator(spec, monkeypatch):
    monkeypatch.setattr(search, "_DUEL_SECONDS", 0)
    monkeypatch.setattr(search, "candidates", lambda own, run: list(candidates(own, run))[:2])
    out = succeed("tune", spec, "--backend", "cuda-sim", "--budget", 1000)
    assert "plan tiled" in out and "no nearby layout is left" in out and "wrong" not in out
    assert "say nothing about a GPU" in spec.with_name("adder.layout.yaml").read_text()
    assert written().cuda.plan in (None, "tiled")


def test_plans_come_first_and_then_the_dearest_layer():
    network, card = load_network(pyramid(size={"height": 256, "width": 256})), CARDS["sm_90"]
    run = plan_call(network, Layout(), Workload(64), "cuda", card.facts(), card.memory)
    found = list(candidates(TargetLayout(), run))
    assert [change for change, _ in found[:2]] == ["plan tiled", "plan resident"]
    by_layer = [change for change, _ in found if ":" in change]
    assert by_layer[0].startswith("level0: registers")
    assert {change.partition(" [")[0] for change in by_layer} >= {"level0: tile", "level1: registers"}
    assert all(own.plan == "tiled" for _, own in found[2:])


def test_nothing_is_overwritten_unasked(spec, script):
    script({"columns": 1.0})
    mine = write_spec(spec.with_name("adder.layout.yaml"), "mine")
    assert "adder.layout.yaml is not a file that napc wrote" in refusal("tune", spec)
    assert "is the spec itself" in refusal("tune", spec, "-o", spec, "--force")
    assert (mine.read_text(), spec.read_text()) == ("mine", ADDER)
    assert tune(spec, "--overwrite").status == 0 and written() == Layout()
    assert tune(spec).status == 0  # over its own result


def test_bad_options(spec):
    assert "give -o a file in a folder that exists" in refusal("tune", spec, "-o", "nowhere/a.yaml")
    assert "nan is not a number of seconds above 0" in refusal("tune", spec, "--budget", "nan")
    assert 'no backend "reference"' in refusal("tune", spec, "--backend", "reference")
