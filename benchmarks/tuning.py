"""Measures what napc tune gains on this processor, and writes the tables of docs/layouts.md. It needs a quiet machine.

python -m benchmarks.tuning
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from math import log

import yaml

from benchmarks.pages import DOCS, machine, publish, table
from benchmarks.workloads import TEN
from napc.bench.timing import cause
from napc.bench.workload import Workload
from napc.bundle.layout_file import as_written, load_layout
from napc.schedule.layout import Layout
from napc.spec import load_network
from napc.tuning.layout_text import in_one_line
from napc.tuning.runner import Runner, Subject, on_noise
from napc.tuning.search import Result, Search, Trial
from napc_runtime import NapcError, limits

_TO_RECOVER = "reconstruction, run 256", "face_localization, gradient of 64"
_SMALL_TILES = [1, 1, 1], [1, 2, 1], [2, 1, 1], [2, 2, 1]
_HEADS = {
    "recovery": ["Workload", "Starting layout", "Its speed", "After the search", "Changes tried"],
    "gains": ["Workload", "Tuned", "Changes tried", "What gained (speedup of that operation)"],
}
_CASE = "photo_denoiser", "--size", "320x240"
_PROFILE_LINES = 12
_MAX_CHANGES = 3  # named in a row of the table


def subjects(words: list[str], threads: int) -> Iterator[tuple[str, Subject]]:
    """The book's ten and the eight PyTorch models, if their titles hold one of the words."""

    def is_wanted(title: str) -> bool:
        return not words or any(word in title for word in words)

    for case in (case for case in TEN if is_wanted(case.title)):
        yield case.title, on_noise(load_network(case.spec), case.workload)
    # Imported late, so that the ten are timed without PyTorch's threads.
    from benchmarks.networks.contenders import napc_net
    from benchmarks.networks.today import EIGHT

    for task in (task for task in EIGHT if is_wanted(task.title)):
        net, contender = napc_net(task, "cpu", threads, "float32")
        network = load_network(yaml.safe_load(net.bundle.manifest["spec"]["text"]))
        workload = Workload(task.batch, task.size, task.steps, task.gradient)
        yield task.title, Subject(network, workload, dict(net.parameters), contender)


def search(runner: Runner, start: Layout, budget: float, from_default: bool = True) -> tuple[Result, int]:
    """And how many changes it tried."""
    trials = list[Trial]()

    def report(trial: Trial) -> None:
        trials.append(trial)
        print(f"  {trial.change}: {trial.verdict} {trial.cause or format(trial.speedup or 1, '.2f')}", file=sys.stderr)

    result = Search(runner, start, report).run(budget, from_default)
    return result, sum(trial.verdict != "start" for trial in trials)


def slow_layout(runner: Runner) -> tuple[Layout, float]:
    """The small register tile that comes nearest to half the default's speed, and the share that it has of that."""
    layouts = [load_layout(runner.subject.network, {"cpu": {"registers": tile}}) for tile in _SMALL_TILES]
    default, *others = runner.in_turns([runner.ordinary(layout) for layout in (Layout(), *layouts)], 1)
    speeds = zip(layouts, (default.total / timing.total for timing in others), strict=True)
    return min(speeds, key=lambda pair: abs(log(2 * pair[1])))


def recovery(title: str, runner: Runner, budget: float) -> list[str]:
    start, speed = slow_layout(runner)
    result, tried = search(runner, start, budget, from_default=False)
    return [title, f"`{in_one_line(as_written(start)['cpu'])}`", f"{speed:.2f}x", f"{result.speedup:.2f}x", str(tried)]


def gain(title: str, runner: Runner, budget: float) -> list[str]:
    result, tried = search(runner, Layout(), budget)
    kept = sorted(result.kept, key=lambda trial: -(trial.seconds or 0) * ((trial.speedup or 1) - 1))
    changes = [f"`{trial.change}` ({trial.speedup:.2f}x)" for trial in kept[:_MAX_CHANGES]]
    if len(kept) > _MAX_CHANGES:
        changes.append(f"and {len(kept) - _MAX_CHANGES} more")
    return [title, f"{result.speedup:.2f}x", str(tried), "; ".join(changes)]


def walk_through(budget: float, threads: int) -> Iterator[tuple[str, str]]:
    """What the commands of the page's first case print, cut short."""

    def output(command: str, *options: str) -> str:
        words = [sys.executable, "-m", "napc.cli", command, *_CASE, "--threads", str(threads), *options]
        return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout

    profile = output("explain", "--target", "cpu", "--profile").partition("\n\nMemory")[0]
    head, title, rows = profile[profile.index("A call takes") :].partition("Operations")
    lines = rows.splitlines()
    text = "\n".join([*lines[:_PROFILE_LINES], "  ...", lines[-1]])
    yield "profile", f"```\n{head}{title}{text}\n```\n\nMeasured on {machine(threads)}."
    with tempfile.TemporaryDirectory() as folder:
        found = output("tune", "--backend", "cpu", "--budget", str(budget), "-o", f"{folder}/tuned.yaml")
    trials, _, rest = found.partition("\nWrote")[0].partition("\nTried")
    kept = [line for line in trials.splitlines()[2:] if "the best's speed" not in line or line.endswith("kept")]
    yield "search", "\n".join(["Without the changes that lost:\n\n```", *kept, f"\nTried{rest.rstrip()}", "```"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--budget", type=float, default=20, help="seconds for each workload's search")
    parser.add_argument("--recovery-budget", type=float, default=60, help="from a slow layout, and for the first case")
    parser.add_argument("--only", choices=["recovery", "gains", "case"], help="one table, or the page's first case")
    parser.add_argument("--workloads", nargs="+", default=[], metavar="WORD", help="those whose titles hold one")
    parser.add_argument("--threads", type=int, default=limits.usable_cores())
    parser.add_argument("--dry-run", action="store_true", help="print the tables, and leave the page as it is")
    given = parser.parse_args()
    tables = {"recovery": (recovery, given.recovery_budget), "gains": (gain, given.budget)}

    def show(name: str, text: str) -> None:
        print(text, end="\n\n", flush=True)
        if not (given.dry_run or given.workloads):  # a part of a table replaces no whole one
            publish(DOCS / "layouts.md", f"tuning {name}", text)

    if given.only in (None, "case") and not given.workloads:
        for name, text in walk_through(given.recovery_budget, given.threads):
            show(name, text)
    for name in (name for name in tables if given.only in (None, name)):
        (measure, budget), heads = tables[name], _HEADS[name]
        rows, words = [], given.workloads or (list(_TO_RECOVER) if name == "recovery" else [])
        for title, subject in subjects(words, given.threads):
            print(title, file=sys.stderr)
            try:
                rows.append(measure(title, Runner(subject, "cpu", given.threads), budget))
            except NapcError as error:
                rows.append([title, *("" for _ in heads[2:]), f"not timed: {cause(error)}"])
        show(name, f"{table(heads, rows)}\n\nMeasured on {machine(given.threads)}, with {budget:g} s for each.")


if __name__ == "__main__":
    main()
