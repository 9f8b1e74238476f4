"""What the parts found, as Markdown and as a chart."""

from __future__ import annotations

import platform
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean

from benchmarks.pages import machine
from napc.bench.table import figure
from napc_runtime import toolchain

ABSENT = "-"


def ms(seconds: float) -> str:
    return figure(1000 * seconds)


def times(ratio: float) -> str:
    return f"{figure(ratio)}x"


def summary(ratios: Sequence[float], against: str) -> list[str]:
    if not ratios:
        return []
    return [f"Against {against}: geometric mean **{times(geometric_mean(ratios))}**, least {times(min(ratios))}."]


def conditions(part: str, threads: int, packages: Iterable[str]) -> str:
    version = toolchain.run([*toolchain.compiler("c"), "--version"]).splitlines()[0]
    facts = [machine(threads), version, f"Python {platform.python_version()}"]
    facts += [f"{name} {metadata.version(name)}" for name in ("numpy", *packages)]
    return f"`python -m benchmarks.cpu --only {part}` on {'; '.join(facts)}."


def draw(ratios: Mapping[str, float], path: Path) -> None:
    from matplotlib.figure import Figure

    chart = Figure(figsize=(8, 1 + 0.33 * len(ratios)), layout="constrained")
    axes = chart.subplots()
    bars = axes.barh(list(ratios), list(ratios.values()), color="#3b75af")
    axes.bar_label(bars, [times(ratio) for ratio in ratios.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("napc's speed over that of the fastest of PyTorch and JAX")
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    chart.savefig(path, dpi=130)
