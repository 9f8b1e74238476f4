"""The parts that time PyTorch models."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from benchmarks.cpu.report import ABSENT, ms, summary, times
from benchmarks.cpu.suite import Suite
from benchmarks.networks.contenders import CPU_PEERS, NAPC
from benchmarks.networks.others import OTHERS
from benchmarks.networks.rounds import Entry, compete
from benchmarks.networks.task import Task
from benchmarks.networks.today import EIGHT, GrowingNCA, living_shares
from benchmarks.pages import table
from napc.bench.table import figure

Results = Mapping[str, Sequence[Entry]]  # by the workload's title
_IN_BFLOAT16 = ("channels-last", "compile", "openvino")  # PyTorch under autocast, and OpenVINO by default


class Pairing(NamedTuple):
    own: Entry | None  # None if it was not timed
    peer: Entry | None  # the fastest; None unless all were timed, as a missing one may be faster

    @property
    def ratio(self) -> float | None:
        return self.peer.seconds / self.own.seconds if self.own and self.peer else None


def eight(suite: Suite) -> Iterator[str]:
    return _measure(suite, EIGHT, suite.precisions)


def others(suite: Suite) -> Iterator[str]:
    return _measure(suite, OTHERS, ["float32"])


def _measure(suite: Suite, tasks: Sequence[Task], precisions: Sequence[str]) -> Iterator[str]:
    if not (tasks := [replace(task, weights=suite.weights) for task in suite.select(tasks)]):
        return
    engines = []
    if "float32" in precisions:
        engines += [NAPC, *(CPU_PEERS[name] for name in suite.engines)]
    if "bfloat16" in precisions:
        engines += [NAPC.rounded(), *(CPU_PEERS[name].rounded() for name in suite.engines if name in _IN_BFLOAT16)]
    results = {}
    for task, entries in zip(tasks, compete(tasks, engines, suite.threads, suite.budget, suite.rounds), strict=True):
        print(f"Timed {task.title}", file=sys.stderr)
        results[task.title] = entries
    for precision in precisions:
        yield from _against_peers(results, precision)
    yield from _every_peer(results)
    yield _method(tasks, suite.rounds)
    failures = [
        f"- {entry.engine.title} in {entry.engine.precision} on {title}: {entry.failure}"
        for title, entries in results.items()
        for entry in entries
        if entry.failure
    ]
    if failures:
        suite.failures += failures
        yield "\n".join(["Not timed:", "", *failures])


def _pairing(entries: Sequence[Entry], precision: str) -> Pairing:
    own, *peers = (entry for entry in entries if entry.engine.precision == precision)
    fastest = None
    if peers and not any(peer.failure for peer in peers):
        fastest = min(peers, key=lambda peer: peer.seconds)
    return Pairing(None if own.failure else own, fastest)


def _against_peers(results: Results, precision: str) -> Iterator[str]:
    pairings = {title: _pairing(entries, precision) for title, entries in results.items()}
    heads = [f"In {precision}", "napc, ms", "Fastest peer", "Peer, ms", "Ratio", "Ratio in single rounds"]
    if precision != "float32":
        heads += ["napc's error", "Peer's error"]

    def cells(title: str, pairing: Pairing) -> Iterator[str]:
        own, peer = pairing
        yield from [title, ms(own.seconds) if own else ABSENT]
        yield from [peer.engine.title, ms(peer.seconds)] if peer else [ABSENT] * 2
        if own and peer:
            each = [theirs / ours for theirs, ours in zip(peer.rounds, own.rounds, strict=False)]
            yield from [times(pairing.ratio), f"{figure(min(each))} to {times(max(each))}"]
        else:
            yield from [ABSENT] * 2
        if precision != "float32":
            yield from (f"{entry.error:.1e}" if entry else ABSENT for entry in pairing)

    yield table(heads, (cells(title, pairing) for title, pairing in pairings.items()))
    if all(ratios := [pairing.ratio for pairing in pairings.values()]):
        yield from summary(ratios, f"the fastest peer in {precision}")


def _every_peer(results: Results) -> Iterator[str]:
    def name(entry: Entry) -> str:
        return entry.engine.title if entry.engine.precision == "float32" else f"{entry.engine.title}, bfloat16"

    peers = {
        title: {name(e): ABSENT if e.failure else ms(e.seconds) for e in entries if e.engine.library != "napc"}
        for title, entries in results.items()
    }
    if names := list(dict.fromkeys(name for found in peers.values() for name in found)):
        rows = ([title, *(found.get(name, ABSENT) for name in names)] for title, found in peers.items())
        yield table(["Every peer, ms", *names], rows)


def _method(tasks: Sequence[Task], rounds: int) -> str:
    trained = sorted({task.name for task in tasks if task.build()[0].trained})
    weights = f"are trained for {', '.join(trained)}, and otherwise seeded" if trained else "are seeded"
    sentences = [
        f"The inputs are synthetic, and the weights {weights}.",
        f"The engines take turns, in {rounds} rounds; a time is the median of the rounds' medians.",
    ]
    for task in (task for task in tasks if task.model is GrowingNCA):
        shares = living_shares(task)
        sentences.append(
            f"On `{task.title}`, napc runs the shipped spec, and {sum(shares) / len(shares):.0%} of the cells are "
            f"alive or beside a living one on average, {shares[-1]:.0%} at the end."
        )
    return " ".join(sentences)
