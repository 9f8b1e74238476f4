"""What NVRTC makes of the ten workloads' CUDA kernels. It needs no GPU: python -m benchmarks.kernels"""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator

from benchmarks import pages
from benchmarks.workloads import TEN, Case
from napc.bundle.layout_file import load_layout
from napc.schedule.gpu_machine import CARDS
from napc.spec import load_network
from napc.tuning.explain import kernels_of, plan_call
from napc.tuning.nvrtc import compile_cuda, disassemble

ARCH = "sm_90"


def inner_loops(sass: str) -> Iterator[str]:
    """The code between a label and a branch back to it, where it holds no other such pair."""
    labels = {match[1]: match.start() for match in re.finditer(r"(?m)^(\.L_\w+):", sass)}
    branches = ((labels[match[1]], match.end()) for match in re.finditer(r"BRA.*`\((\.L_\w+)\)", sass))
    loops = [(start, end) for start, end in branches if start < end]
    for start, end in loops:
        if not any(start <= a and b < end for a, b in loops):
            yield sass[start:end]


def inspect(case: Case) -> list[str]:
    network, card = load_network(case.spec), CARDS[ARCH]
    run = plan_call(network, load_layout(network, None), case.workload, "cuda", card.facts(), card.memory)
    kernels, compiled = kernels_of(run), compile_cuda(run.plan.source, ARCH)
    code, used = disassemble(compiled.cubin), [compiled.kernels[kernel.name] for kernel in kernels]
    loops = [loop for kernel in kernels for loop in inner_loops(code[kernel.name])]
    counts = [(len(re.findall(r"\bFFMA\b", loop)), len(re.findall(r"\bLDS\b", loop))) for loop in loops]
    products, loads = (sum(pair[i] for pair in counts if all(pair)) for i in (0, 1))
    return [
        case.title,
        run.plan.kind,
        str(sum(kernel.launches for kernel in kernels)),
        str(max(resources.registers for resources in used)),
        str(sum(resources.spill_bytes for resources in used)),
        f"{products / loads:.1f}" if loads and case.workload.batch > 1 else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="update docs/gpu.md")
    write = parser.parse_args().write
    heads = ["Workload", "Plan", "Launches", "Most registers", "Spilled bytes", "FMAs a shared load"]
    print(text := pages.table(heads, map(inspect, TEN)))
    if write:
        pages.publish(pages.DOCS / "gpu.md", "kernels", text)


if __name__ == "__main__":
    main()
