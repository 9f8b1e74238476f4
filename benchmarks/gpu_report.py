"""What benchmarks/gpu.py found, as Markdown."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean
from typing import Any, Literal, NamedTuple

from benchmarks.pages import table

Row = Mapping[str, Any]  # a line that gpu_speed.py wrote

_TIMES = {"resident_seconds": "Arrays that stay on the device", "seconds": "NumPy in, NumPy out"}
_REHEARSAL = "**A rehearsal: no GPU was used, the workloads are cut down, and the times mean nothing.**"


class Outcome(NamedTuple):
    status: Literal["passed", "failed", "timed out", "skipped", "not run"]
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.status}: {self.detail}" if self.detail else self.status


def report(machine: Mapping[str, Any], outcomes: Mapping[str, Outcome], rows: Sequence[Row], rehearsal: bool) -> str:
    blocks = [_REHEARSAL] * rehearsal + [f"{machine['description']}."]
    blocks.append(table(["Part", "Result"], ([part, str(outcome)] for part, outcome in outcomes.items())))
    for key, title in _TIMES.items() if rows else ():
        blocks += [f"{title}; median ms a call:", *_comparison(rows, key)]
    causes: dict[tuple[str, str], list[str]] = {}
    for row in (row for row in rows if row["failure"]):
        causes.setdefault((row["contender"], row["failure"]), []).append(row["workload"])
    if causes:
        lines = (f"- {who} ({'; '.join(where)}): {why}" for (who, why), where in causes.items())
        blocks += ["Not timed:", "\n".join(lines)]
    return "\n\n".join(blocks) + "\n"


def _comparison(rows: Sequence[Row], key: str) -> Iterator[str]:
    contenders = list(dict.fromkeys(row["contender"] for row in rows))
    times: dict[str, dict[str, float]] = {row["workload"]: {} for row in rows}
    for row in (row for row in rows if not row["failure"]):
        times[row["workload"]][row["contender"]] = row[key]
    eager = {row["contender"] for row in rows if row["is_eager"]}
    rivals = {"eager PyTorch": eager, "the best peer": set(contenders) - {"napc"}}
    gains: dict[str, dict[str, float]] = {title: {} for title in rivals}
    for workload, own in times.items():
        for title, names in rivals.items():
            if "napc" in own and (theirs := [own[name] for name in names if name in own]):
                gains[title][workload] = min(theirs) / own["napc"]

    def cells(workload: str) -> Iterator[str]:
        yield workload
        yield from (_digits(1000 * times[workload][name]) if name in times[workload] else "-" for name in contenders)
        yield from (f"{_digits(gain[workload])}x" if workload in gain else "-" for gain in gains.values())

    yield table(["Workload", *contenders, *(f"Speed-up over {title}" for title in gains)], map(cells, times))
    means = [
        f"{_digits(geometric_mean(gain.values()))}x over {title}, on {len(gain)} of {len(times)} workloads"
        for title, gain in gains.items()
        if gain
    ]
    if means:
        yield f"Geometric means: {'; '.join(means)}."


def _digits(number: float) -> str:
    return f"{number:.3g}" if number < 100 else f"{number:,.0f}"
