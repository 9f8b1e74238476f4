"""The parts that time steady calls."""

from __future__ import annotations

import platform
from collections.abc import Iterator, Sequence

from benchmarks.cpu.report import ABSENT, draw, ms, summary, times
from benchmarks.cpu.suite import Suite, in_fresh_process, own_seconds, problem_of, products_flops
from benchmarks.pages import table
from benchmarks.workloads import TEN, UNTUNED, Case
from napc.bench import Comparison
from napc.bench.table import figure
from napc.bench.timing import check, median_seconds


def ten(suite: Suite) -> Iterator[str]:
    if cases := suite.select(TEN):
        comparisons = [suite.compare(case) for case in cases]
        yield from _against_peers(suite, cases)
        yield from _every_peer(comparisons)
        if suite.chart:
            draw(_ratios(comparisons), suite.chart)


def untuned(suite: Suite) -> Iterator[str]:
    if cases := suite.select(UNTUNED):
        yield from _against_peers(suite, cases)


def halide(suite: Suite) -> Iterator[str]:
    from benchmarks.cpu.halide_contrast_norm import contender

    rows = []
    for case in suite.select(case for case in TEN if case.spec == "contrast_norm"):
        expected, peer = suite.expected(case), contender(problem_of(case), suite.threads)
        check("Halide", peer.call(), expected)
        own = own_seconds(case, suite.threads, suite.budget, expected)
        theirs = median_seconds(peer.call, suite.budget)
        rows.append([case.title, times(theirs / own)])
    if rows:
        yield table(["Workload", "napc's speed over Halide's"], rows)


def threads(suite: Suite) -> Iterator[str]:
    rows = []
    for case in suite.select(TEN):
        expected = suite.expected(case)
        one, two = (own_seconds(case, count, suite.budget, expected) for count in (1, 2))
        rows.append([case.title, times(one / two)])
    if rows:
        yield table(["Workload", "Two threads' speed over one's"], rows)


def avx2(suite: Suite) -> Iterator[str]:
    if platform.machine() != "x86_64":
        yield "Not measured: this is not an x86-64 processor."
        return
    rows, ratios = [], []
    for case in suite.select(TEN):
        peer, expected = suite.compare(case).fastest_peer(), suite.expected(case)
        own = in_fresh_process(own_seconds, case, suite.threads, suite.budget, expected, NAPC_CFLAGS="-march=haswell")
        rows.append([case.title, ms(own), times(peer.seconds / own) if peer else ABSENT])
        if peer:
            ratios.append(peer.seconds / own)
    if rows:
        yield table(["Workload", "With AVX2, ms", "Speed over the fastest peer"], rows)
        yield from summary(ratios, "the fastest peer, which keeps all of the processor's instructions")


def _ratios(comparisons: Sequence[Comparison]) -> dict[str, float]:
    return {c.title: peer.seconds / c.napc.seconds for c in comparisons if (peer := c.fastest_peer())}


def _against_peers(suite: Suite, cases: Sequence[Case]) -> Iterator[str]:
    comparisons, peak = [suite.compare(case) for case in cases], suite.peak_flops

    def cells(case: Case, c: Comparison) -> list[str]:
        own, peer = c.napc.seconds, c.fastest_peer()
        against = [peer.name, ms(peer.seconds), times(peer.seconds / own)] if peer else [ABSENT] * 3
        rate = products_flops(case, suite.threads) / own
        return [c.title, ms(own), *against, figure(rate / 1e9), f"{rate / peak:.0%}"]

    heads = ["Workload", "napc, ms", "Fastest peer", "Peer, ms", "Ratio", "GFLOP/s", "Of peak"]
    yield table(heads, map(cells, cases, comparisons))
    yield from summary(list(_ratios(comparisons).values()), "the fastest peer")
    yield (
        f"The multiply-add peak measured {figure(peak / 1e9)} GFLOP/s. A workload's GFLOP/s count two for each "
        "multiply-add that napc's kernels do, and none for those of the spec that it saves."
    )
    failures = [f"- {row.name} on {c.title}: {row.failure}" for c in comparisons for row in c.peers if row.failure]
    if failures:
        yield "\n".join(["Not timed:", "", *failures])


def _every_peer(comparisons: Sequence[Comparison]) -> Iterator[str]:
    if names := [row.name for row in comparisons[0].peers]:
        rows = ([c.title, *(ABSENT if row.failure else ms(row.seconds) for row in c.peers)] for c in comparisons)
        yield table(["Every peer, ms", *names], rows)
