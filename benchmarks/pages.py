"""Puts measured figures into a docs page."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def publish(page: Path, section: str, text: str) -> None:
    """Replaces what stands between the section's markers."""
    begin, end = f"<!-- begin {section} -->", f"<!-- end {section} -->"
    before, rest = page.read_text(encoding="utf-8").split(begin)
    page.write_text(f"{before}{begin}\n{text}\n{rest[rest.index(end) :]}", encoding="utf-8")


def table(heads: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))


def machine(threads: int) -> str:
    from napc.tuning.machine import processor  # here, since benchmarks.gpu starts without napc's dependencies

    return f"{processor()}, {threads} {'thread' if threads == 1 else 'threads'}"
