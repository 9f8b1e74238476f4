"""How a call's threads form teams."""

from __future__ import annotations

from napc.ir.index import Int, ceil_div, maximum, minimum, select, variable
from napc.ir.program import IN_PLACE, STEPS
from napc.schedule.analysis import Analysis
from napc.schedule.cpu import machine
from napc.schedule.history import memory_limit, segment_length
from napc.schedule.layout import Layout
from napc.schedule.schedule import BATCH

THREADS, TEAMS, MEMBERS = variable("threads"), variable("teams"), variable("members")
USEFUL_THREADS = variable("useful_threads")  # that the call has work and memory for
TEAMS_MEMORY = variable("teams_memory")  # bytes for the tensors of all teams


def share_out(
    analysis: Analysis, layout: Layout, team_bytes: Int, thread_bytes: int, vector_columns: int, group: int
) -> dict[str, Int]:
    """How many teams of how many members there are, and how much history each keeps. Teams work apart and need
    memory of their own; the members of one pay for their barriers."""
    program, groups, limit = analysis.program, ceil_div(BATCH, group), memory_limit(layout)
    work, useful, fitting = variable("work"), USEFUL_THREADS, variable("fitting_teams")
    vectors = (grid.rows * ceil_div(grid.columns, vector_columns) * n for grid, n in analysis.products.items())
    affordable = minimum(THREADS, limit // (machine.THREADS_SHARE * thread_bytes) + 1)
    derived = {
        "work": sum(vectors, Int(0)),
        "useful_threads": minimum(affordable, groups * select(IN_PLACE, 1, STEPS) * work // machine.THREAD_COST + 1),
        "teams_memory": maximum(limit - limit // machine.SLACK_SHARE - useful * thread_bytes, 0),
    }
    if program.backward:
        derived["segment"] = segment_length(layout, team_bytes, TEAMS_MEMORY)
    derived["fitting_teams"] = maximum(minimum(TEAMS_MEMORY // (team_bytes + 1), groups), 1)

    barriers = machine.BARRIER_COST * len({op.mask or op for op in program.operations})
    members = minimum(useful, work // barriers + 1)
    apart = ceil_div(groups, minimum(useful, fitting)) * work
    together = groups * (work // members + barriers) // minimum(useful // members, fitting)
    asked = layout.cpu.threads
    derived["members"] = select(together < apart, members, 1) if asked is None else minimum(THREADS, asked)
    derived["teams"] = maximum(minimum(useful // MEMBERS, fitting), 1)
    return derived
