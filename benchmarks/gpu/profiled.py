"""What the profiler runs: two calls of one workload, after one that compiles it."""

from __future__ import annotations

import argparse
from contextlib import nullcontext

from benchmarks.gpu.jobs import WORKLOADS, Job, select


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", help="text from its title")
    parser.add_argument("--backend", required=True)
    options = parser.parse_args()
    workload = next(found for part in WORKLOADS for found in select(part, [options.workload]))
    print(workload.title)
    call, profiling = Job(workload, None, options.backend).contender().resident, nullcontext
    if options.backend == "cuda":
        from cupyx.profiler import profile as profiling
    call()
    with profiling():
        call()
        call()


if __name__ == "__main__":
    main()
