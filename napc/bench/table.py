"""A comparison, for the terminal."""

from __future__ import annotations

from rich.markup import escape
from rich.table import Table

from napc.bench.harness import Comparison

_CAPTIONS = {
    "cpu": "Medians, NumPy arrays in and out.",
    "cuda": "Medians by CUDA events. Resident arrays stay on the GPU; the others come from NumPy and go back.",
    "cuda-sim": "A rehearsal on the CPU: these times say nothing about a GPU.",
}


def figure(value: float) -> str:
    """Three significant digits, and no exponent for large values."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def table(comparison: Comparison) -> Table:
    own, resident = comparison.napc, comparison.backend != "cpu"
    threads = "" if resident else f", {comparison.threads} {'thread' if comparison.threads == 1 else 'threads'}"
    headings = ["ms", "Times napc's"]
    if resident:
        headings += ["Resident, ms", "Times napc's"]
    shown = Table(
        title=f"{escape(comparison.title)} ({comparison.backend}{threads})",
        caption=f"{_CAPTIONS[comparison.backend]} GFLOP/s are nominal: every link at every step.",
    )
    shown.add_column("")
    for heading in [*headings, "GFLOP/s"]:
        shown.add_column(heading, justify="right")
    for row in comparison.rows:
        if row.failure:
            shown.add_row(f"{row.name} failed: {escape(row.failure)}")
            continue
        times = [(row.seconds, own.seconds)]
        if resident:
            times.append((row.resident_seconds, own.resident_seconds))
        cells = [figure(value) for seconds, base in times for value in (1000 * seconds, seconds / base)]
        shown.add_row(row.name, *cells, figure(comparison.flops / times[-1][0] / 1e9))
    return shown
