"""napc tune"""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from napc.bench.workload import Workload
from napc.bundle.layout_file import load_layout
from napc.cli import options
from napc.cli.options import counted
from napc.schedule.layout import Layout
from napc.spec import find_spec
from napc.tuning.layout_writer import LayoutWriter
from napc.tuning.machine import describe_machine
from napc.tuning.runner import Runner, on_noise
from napc.tuning.search import Result, Search, Trial
from napc.tuning.units import seconds_text
from napc_runtime import ArgumentError

Out = Annotated[
    Path | None, typer.Option("-o", "--out", metavar="FILE", help="The layout file; by default NAME.layout.yaml.")
]
Budget = Annotated[float, typer.Option("--budget", metavar="SECONDS", help="How long to search.")]

_MARK = "Written by napc tune."
_ENDINGS = {
    "exhausted": "no nearby layout is left to try",
    "budget": "the time is up; a larger --budget tries more",
    "interrupted": "interrupted",
}


def tune(
    spec: options.Spec,
    out: Out = None,
    budget: Budget = 60,
    backend: options.TimedBackend = "auto",
    batch: options.Batch = 1,
    size: options.Size = None,
    steps: options.Steps = None,
    gradient: options.Gradient = False,
    layout: options.LayoutFile = None,
    settings: options.Constants = None,
    threads: options.Threads = None,
    precision: options.Precision = None,
    overwrite: options.OverwriteLayout = False,
) -> None:
    """Searches for the layout that makes one kind of call fastest on this machine, and writes it as a file.

    It starts from the profile. The file holds for calls like this one, and leaves others as they were.
    Each candidate has to give the default layout's results before it is timed. If none is faster, the file holds
    the default. Ctrl-C ends the search and keeps the best so far.
    """
    options.check_budget(budget)
    network = options.read_network(spec, settings, precision)
    path = out or Path(f"{network.name}.layout.yaml")
    file = LayoutWriter(path, find_spec(spec), overwrite, _MARK, "-o")
    workload = Workload(batch, options.parse_size(size), steps, gradient)
    start, runner = load_layout(network, layout), Runner(on_noise(network, workload), backend, threads)
    subject = f"{workload.describe(network.name)}, on {describe_machine(runner.device)}"
    print(f"Tuning {subject}, for up to {budget:g} s.\n", flush=True)
    result, tried = _search(runner, start, budget)

    heading = [f"For {subject}.", _outcome(result), "Other machines may differ."]
    if runner.device.name == "cuda-sim":
        heading[-1] = "These are the simulator's times, which say nothing about a GPU."
    text = file.text(network, result.layout, runner.device.target, heading)
    print(f"\nTried {counted(tried, 'change')}: {_ENDINGS[result.ending]}.\n\n{text}")
    try:
        file.write(text)
    except ArgumentError as error:
        raise ArgumentError(f"{error}; copy the layout from above") from None
    print(f"Wrote {path}; use it with --layout {path}")
    if result.ending == "interrupted":
        raise KeyboardInterrupt


def _search(runner: Runner, start: Layout, budget: float) -> tuple[Result, int]:
    """Prints a line for each change, above a bar of the time spent if there is a terminal."""
    console, began, trials = Console(markup=False, highlight=False), time.monotonic(), list[Trial]()
    columns = BarColumn(), TextColumn("{task.elapsed:.0f} of {task.total:g} s")
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("", total=budget)

        def report(trial: Trial) -> None:
            trials.append(trial)
            progress.update(bar, completed=min(elapsed := time.monotonic() - began, 0.999 * budget))
            print(f"{elapsed:5.0f} s  {trial.change:50} {_finding(trial)}", flush=True)

        return Search(runner, start, report).run(budget), len(trials) - 1


def _finding(trial: Trial) -> str:
    if trial.seconds is None:
        return f"{trial.verdict}, so not timed: {trial.cause}"
    text = f"{seconds_text(trial.seconds):>8}"
    if trial.speedup:
        text += f"  {trial.speedup:.2f}x the best's speed"
    if trial.verdict == "faster":
        text += ": kept"
    return f"{text} {trial.cause}".rstrip()


def _outcome(result: Result) -> str:
    default = seconds_text(result.default_seconds)
    if result.speedup == 1:
        return f"No layout tried was faster than the default, at {default} a call."
    return f"Measured {seconds_text(result.seconds)} a call, {result.speedup:.2f}x as fast as the default's {default}."
