"""The search runs against a model of the times, and a clock that only builds and calls move."""

from dataclasses import replace
from math import prod

import pytest
from pyramids import pyramid

from commands import ADDER, call, refusal, succeed, write_spec
from napc.bench.timing import BenchmarkError
from napc.bench.workload import Workload
from napc.bundle.layout_file import load_layout
from napc.cli import tune as command
from napc.schedule.layout import Layout, TargetLayout
from napc.spec import load_network
from napc.tuning import search
from napc.tuning.own_layout import choices_made, section_of
from napc.tuning.profile import Timing
from napc.tuning.runner import Runner, on_noise
from napc.tuning.search import Search

NETWORK = load_network(pyramid(size={"height": 64, "width": 64}))
BUILD_SECONDS = 2


class Modelled(Runner):
    """`model` gives the seconds of each operation, from the plan's kind and the operations' settings."""

    def __init__(self, model, subject=None, backend="cpu", threads=1):
        super().__init__(subject or on_noise(NETWORK, Workload()), backend, threads)
        self.model, self.clock, self.built = model, 0.0, []
        if backend == "cpu":
            self.device.facts = lambda: {"threads": self.device.threads, "lanes": 16, "shared_limit": 0}

    def now(self):
        return self.clock

    def profiled(self, run, time_limit=None):
        self.clock += BUILD_SECONDS
        self.built.append(run)
        seconds = self.model(run.plan.kind, {site.name: own for site, own in choices_made(run).items()})

        def timer():
            self.clock += sum(seconds.values())
            return Timing(sum(seconds.values()), {}, seconds)

        return timer

    def ordinary(self, layout):
        return self.profiled(self.plan(layout))


def climb(model, start=None, budget=30, **options):
    runner, trials = Modelled(model), []
    return Search(runner, load_layout(NETWORK, start), trials.append).run(budget, **options), trials, runner


def in_columns(model):
    return lambda kind, made: {name: s * (1 if kind == "columns" else 2) for name, s in model(made).items()}


def test_the_operations_that_take_the_time_are_tried_together_and_each_keeps_its_own_gain():
    first = {}

    def model(made):
        first.update({} if first else made)
        changed = {name: made[name] != first[name] for name in made}
        return {
            "level0.state": 0.03 if changed["level0.state"] else 0.05,
            "level1.state": 0.05 if changed["level1.state"] else 0.03,
            "level0.state invariant part": 0.0001,
        }

    result, trials, runner = climb(in_columns(model), budget=20)
    (case,) = result.layout.cpu.calls
    assert list(case.layout.operations) == ["level0.state"] and case.layout.plan == "columns"
    assert result.speedup == pytest.approx(8 / 6, rel=0.01)
    tried = [(trial.change.partition(":")[0], trial.verdict) for trial in trials if "{" in trial.change]
    assert tried[:2] == [("level0.state", "faster"), ("level1.state", "no faster")]
    assert "level0.state invariant part" not in dict(tried)
    assert runner.clock <= 20 + 2 and result.ending == "budget"


def test_it_climbs_back_from_a_spoilt_layout_by_itself():
    def model(made):
        return {name: 0.01 + 0.04 / min(prod(own.registers), 8) for name, own in made.items()}

    spoilt = {"cpu": {"registers": [1, 1, 1]}}
    result, trials, _ = climb(in_columns(model), spoilt, budget=20, from_default=False)
    assert trials[1].change == "the given layout" and trials[1].speedup < 0.5
    assert result.speedup >= 0.95
    assert result.layout.cpu.default.registers == (1, 1, 1)  # for other calls


def test_hopeless_and_impossible_plans_are_reported_and_not_built():
    runner, trials = (
        Modelled(
            lambda *_: {"all": 0.1},
            on_noise(load_network(pyramid(border="wrap", size={"height": 64, "width": 64})), Workload()),
        ),
        [],
    )
    Search(runner, Layout(), trials.append).run(12)
    found = {trial.change: (trial.verdict, trial.cause) for trial in trials}
    assert found["plan: examples"] == ("dropped", "it would fill 6% of the lanes, and columns fills 100%")
    assert found["plan: sweep"] == (
        "refused",
        "a sweep holds only a few rows at a time, and camera.image wraps around; columns fits",
    )
    assert {run.plan.kind for run in runner.built} == {"columns"}


def test_on_a_gpu_one_operation_of_a_kernel_changes_at_a_time():
    runner, trials = (
        Modelled(
            lambda _, made: dict.fromkeys(made, 0.01), on_noise(load_network(pyramid()), Workload(264)), "cuda-sim"
        ),
        [],
    )
    Search(runner, Layout(), trials.append).run(14)
    resident = [
        choices_made(run) for run in runner.built if run.plan.kind == "resident" and run.plan.schedule.threads == 256
    ]
    assert len(resident) > 1
    assert all(sum(own != resident[0][site] for site, own in made.items()) == 1 for made in resident[1:])


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_spec(tmp_path / "adder.yaml", ADDER)


@pytest.fixture
def script(monkeypatch):
    """Sets the seconds that each plan takes, or what building it raises."""

    def apply(**seconds):
        def model(kind, _):
            if not isinstance(outcome := seconds.get(kind, 9.0), float):
                raise outcome
            return {"all": outcome}

        monkeypatch.setattr(command, "Runner", lambda subject, backend, threads: Modelled(model, subject))
        found = search.plan_candidates
        monkeypatch.setattr(
            search,
            "plan_candidates",
            lambda *call: [c._replace(objection=None) for c in found(*call) if "plan" in c.change],
        )

    return apply


def tune(spec, *options):
    return call("tune", spec, "--backend", "cpu", "--budget", 1000, *options)


def written():
    return load_layout(load_network("adder.yaml"), "adder.layout.yaml")


def test_the_fastest_is_written_for_such_calls_and_the_rest_kept(spec, script):
    script(columns=3e-3, examples=2e-3, sweep=4e-3)
    result = tune(spec, "--layout", write_spec("start.yaml", {"napc": 1, "cuda": {"threads": 64}}))
    assert "1.50x the best's speed: kept" in result.out and "0.75x the best's speed\n" in result.out
    assert (
        "# Measured 2 ms a call, 1.50x as fast as the default's 3 ms."
        in spec.with_name("adder.layout.yaml").read_text()
    )
    assert (replace(written().cpu, calls=()), written().cuda) == (TargetLayout(), TargetLayout(threads=64))
    for batch, expected in ((1, TargetLayout("examples")), (2, TargetLayout())):
        run = Modelled(None, on_noise(load_network(spec), Workload(batch))).plan(written())
        assert section_of(written(), run) == expected and run.plan.kind == (expected.plan or "columns")


def test_a_second_search_adds_its_calls_to_the_file(spec, script):
    script(columns=3.0, sweep=1.0)
    for options in ((), ("--size", "90x90"), ()):
        assert (
            tune(
                spec,
                *options,
                *(("--layout", "adder.layout.yaml") if spec.with_suffix(".layout.yaml").exists() else ()),
            ).status
            == 0
        )
    assert [case.ranges["width"] for case in written().cpu.calls] == [(5, 9), (61, 135)]


def test_a_wrong_candidate_is_never_timed(spec, script):
    script(columns=3.0, examples=BenchmarkError("they differ"))
    assert "wrong, so not timed: they differ" in tune(spec).out
    assert written() == Layout()


def test_the_default_replaces_a_slower_layout_in_the_spec(spec, script):
    script(columns=1.0, examples=1.2, sweep=0.99)
    write_spec(spec, ADDER + "layout: {cpu: {plan: examples}}\n")
    assert "No layout tried was faster than the default" in tune(spec).out
    assert [case.layout for case in written().cpu.calls] == [TargetLayout()]


def test_the_budget_ends_the_search(spec, script):
    script(columns=3.0, examples=1.0)
    assert "Tried 0 changes: the time is up" in tune(spec, "--budget", 1e-9).out
    assert written() == Layout()


def test_an_interrupt_keeps_the_best_so_far(spec, script):
    script(columns=3.0, sweep=2.0, examples=KeyboardInterrupt())
    assert tune(spec).status == 130
    assert written().cpu.calls[0].layout.plan == "sweep"


@pytest.mark.parametrize("backend", ["cpu", "cuda-sim"])
def test_a_whole_search_with_real_kernels(spec, backend, monkeypatch):
    monkeypatch.setattr(search, "_COMPARISON_SECONDS", 0)
    found = search.plan_candidates
    monkeypatch.setattr(
        search, "plan_candidates", lambda *call: [c for c in found(*call) if c.change in ("plan: sweep", "plan: tiled")]
    )
    out = succeed("tune", spec, "--backend", backend, "--budget", 1000)
    assert "the best's speed" in out and "no nearby layout is left" in out and "not timed" not in out
    assert ("say nothing about a GPU" in spec.with_name("adder.layout.yaml").read_text()) == (backend != "cpu")
    written()


def test_nothing_is_overwritten_unasked(spec, script):
    script(columns=1.0)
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
