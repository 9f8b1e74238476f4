"""What the calls of the command found, as Markdown."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean
from typing import Any, Literal, NamedTuple

from benchmarks.pages import table

# A line that speed.py wrote: part, workload, contender, strongest (the peers), times[setting][kind], failure, differs.
Row = Mapping[str, Any]

RESULTS = "results.json"  # a call, in its archive
STRICT, DEFAULTS = "TF32 off", "defaults"
OUT_OF_TIME = "out of time; run it again with --workload and --peer"
_EAGER = "PyTorch eager"
_SUITES = {
    "speed": "The ten workloads",
    "eight": "The eight workloads of today's networks",
    "bfloat16": "The eight workloads in bfloat16",
}
_KINDS = {"resident": "with arrays that stay on the device", "host": "from NumPy to NumPy"}
_REHEARSAL = "**A rehearsal: no GPU was used, the workloads are cut down, and the times mean nothing.**"


class Outcome(NamedTuple):
    status: Literal["passed", "failed", "timed out", "incomplete", "skipped"]
    detail: str = ""

    @property
    def is_good(self) -> bool:
        return self.status in ("passed", "skipped")

    def __str__(self) -> str:
        return f"{self.status}: {self.detail}" if self.detail else self.status


class Call(NamedTuple):
    machine: str
    began: str  # UTC; sorts as text
    source: str  # a checksum of napc
    rehearsal: bool
    outcomes: dict[str, Outcome]  # by part
    rows: list[Row]


def judge(rows: Sequence[Row]) -> Outcome:
    """Of a timing part's rows. A peer that cannot run is no fault of napc's; one that disagrees with it may be."""
    if not rows:
        return Outcome("skipped", "it has none of the chosen workloads")
    summary = f"{sum(not row['failure'] for row in rows)} of {len(rows)} contenders and workloads timed"
    lost = [row for row in rows if row["failure"]]
    if any(row["differs"] or (row["contender"] == "napc" and row["failure"] != OUT_OF_TIME) for row in lost):
        return Outcome("failed", summary)
    if any(row["contender"] in ("napc", *row["strongest"]) for row in lost):
        return Outcome("incomplete", summary)
    return Outcome("passed", summary)


def worst_workload(rows: Sequence[Row]) -> str | None:
    """The one on which napc does worst against the peers that were timed, at their defaults."""
    ratios = {}
    for part in ("speed", "eight"):
        for workload, times in _times([row for row in rows if row["part"] == part], DEFAULTS, "resident").items():
            if gain := _gain(times, set(times) - {"napc"}):
                ratios[workload] = gain
    return min(ratios, key=ratios.__getitem__, default=None)


def report(calls: Sequence[Call]) -> str:
    """Later results replace earlier ones. Times from different machines are never set against each other."""
    calls, blocks = sorted(calls, key=lambda call: call.began), []
    if any(call.rehearsal for call in calls):
        blocks.append(_REHEARSAL)
    for machine in dict.fromkeys(call.machine for call in calls):
        blocks += [f"{machine}.", *_one_machine([call for call in calls if call.machine == machine])]
    return "\n\n".join(blocks) + "\n"


def _one_machine(calls: Sequence[Call]) -> Iterator[str]:
    latest: dict[tuple[str, ...], tuple[Row, Call]] = {}
    for call in calls:
        for row in call.rows:
            key = row["part"], row["workload"], row["contender"]
            if row["failure"] != OUT_OF_TIME or key not in latest:
                latest[key] = row, call
    rows = [row for row, _ in latest.values()]

    def cells(part: str) -> list[str]:
        last = [call for call in calls if part in call.outcomes][-1]
        outcome, sources = last.outcomes[part], {last.source}
        if timed := [(row, call) for row, call in latest.values() if row["part"] == part]:
            sources = {call.source for row, call in timed if row["contender"] == "napc"}
            if outcome.status not in ("failed", "timed out"):
                outcome = judge([row for row, _ in timed])
        return [part, str(outcome), last.began[:10], ", ".join(sorted(sources))]

    parts = dict.fromkeys(part for call in calls for part in call.outcomes)
    yield table(["Part", "Result", "Date", "Checksum of napc"], map(cells, parts))
    for part, suite in _SUITES.items():
        if own := [row for row in rows if row["part"] == part]:
            for kind, arrays in _KINDS.items():
                if part == "bfloat16":
                    yield f"{suite}, {arrays}. Median ms a call, with the peers under autocast."
                    yield from _comparison(own, kind, [DEFAULTS])
                else:
                    yield f"{suite}, {arrays}. Median ms a call, with TF32 off / at the peers' defaults."
                    yield from _comparison(own, kind, [STRICT, DEFAULTS])
    if own := [row for row in rows if row["part"] == "threads" and not row["failure"]]:
        yield "The ten workloads on the CPU. Median ms a call, and the speed-up over one thread."
        yield _threads(own)
    causes: dict[tuple[str, str], list[str]] = {}
    for row in (row for row in rows if row["failure"]):
        causes.setdefault((row["contender"], row["failure"]), []).append(row["workload"])
    if causes:
        yield "Not timed:"
        yield "\n".join(f"- {who} ({'; '.join(where)}): {why}" for (who, why), where in causes.items())


def _times(rows: Sequence[Row], setting: str, kind: str) -> dict[str, dict[str, float]]:
    """By workload and contender. napc has one setting."""
    times: dict[str, dict[str, float]] = {row["workload"]: {} for row in rows}
    for row in (row for row in rows if not row["failure"]):
        times[row["workload"]][row["contender"]] = row["times"][STRICT if row["contender"] == "napc" else setting][kind]
    return times


def _gain(times: Mapping[str, float], peers: set[str]) -> float | None:
    """napc's speed over the fastest of the peers, if they all were timed."""
    if not peers or not {"napc", *peers} <= set(times):
        return None
    return min(times[peer] for peer in peers) / times["napc"]


def _comparison(rows: Sequence[Row], kind: str, settings: Sequence[str]) -> Iterator[str]:
    peers = list(dict.fromkeys(row["contender"] for row in rows if row["contender"] != "napc"))
    by_setting = [_times(rows, setting, kind) for setting in settings]
    workloads = by_setting[0]
    strongest = set(rows[0]["strongest"])
    gains: dict[str, dict[str, list[float | None]]] = {"eager PyTorch": {}, "the best peer": {}}
    for workload in workloads:
        own = [times[workload] for times in by_setting]
        gains["eager PyTorch"][workload] = [_gain(times, {_EAGER}) for times in own]
        gains["the best peer"][workload] = [_gain(times, (strongest | set(times)) - {"napc"}) for times in own]

    def cells(workload: str) -> Iterator[str]:
        yield workload
        yield _figures([workloads[workload].get("napc")], 1000)
        yield from (_figures([times[workload].get(peer) for times in by_setting], 1000) for peer in peers)
        yield from (_figures(gain[workload], unit="x") for gain in gains.values())

    yield table(["Workload", "napc", *peers, *(f"Speed-up over {rival}" for rival in gains)], map(cells, workloads))
    means = []
    for rival, gain in gains.items():
        if lacking := sum(None in pair for pair in gain.values()):
            means.append(f"none over {rival}, which {lacking} of them lack")
        else:
            each = [geometric_mean(ratios) for ratios in zip(*gain.values(), strict=True)]
            means.append(f"{_figures(each, unit='x')} over {rival}")
    yield f"Geometric means of these {len(workloads)}: {'; '.join(means)}."


def _threads(rows: Sequence[Row]) -> str:
    counts = list(rows[0]["times"])

    def cells(row: Row) -> Iterator[str]:
        one, *more = (row["times"][count]["host"] for count in counts)
        yield from [row["workload"], _figures([one], 1000)]
        yield from (f"{_figures([seconds], 1000)} ({one / seconds:.1f}x)" for seconds in more)

    return table(["Threads", *counts], map(cells, rows))


def _figures(numbers: Sequence[float | None], factor: float = 1, unit: str = "") -> str:
    if None in numbers:
        return "-"
    scaled = (number * factor for number in numbers)
    return " / ".join(f"{number:.3g}{unit}" if number < 100 else f"{number:,.0f}{unit}" for number in scaled)
