"""A team's phases (templates/cpu/barrier.j2), with members that are late, slow, missing or stopped."""

import subprocess
from importlib.resources import files

import pytest

from arm import arm_program, needs_arm
from napc_runtime import toolchain

PROGRAM = r"""
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#ifdef PORTABLE
#undef __linux__
#endif
typedef long idx;
#define INLINE static inline
%s

enum { MEMBERS = 5 };
static _Alignas(128) char barriers[128 * (MEMBERS + 2)];
/* A negative number of phases asks for a stop in phase 100. */
static long phases, present, pause_us, cells[2][MEMBERS], runs[MEMBERS], faults;
static int stop;

/* Each share reads what all shares of the phase before have written. */
static void *member(void *number) {
    const Team team = team_of(barriers, 0, (idx)number, MEMBERS);
    for (long phase = 1; phase <= labs(phases) && !is_stopped(&stop); ++phase)
        for (idx share = claim_share(&team); share >= 0; share = team_barrier(&team)) {
            for (idx other = 0; other < MEMBERS; ++other)
                if (cells[(phase - 1) %% 2][other] != phase - 1) __atomic_add_fetch(&faults, 1, __ATOMIC_RELAXED);
            if (pause_us && phase %% 50 == share) usleep(pause_us);
            if (phases < 0 && phase == 100) __atomic_store_n(&stop, 1, __ATOMIC_RELAXED);
            cells[phase %% 2][share] = phase;
            ++runs[share];
        }
    return NULL;
}

int main(int count, char **words) {
    phases = atol(words[1]), present = atol(words[2]), pause_us = atol(words[3]);
    pthread_t threads[MEMBERS];
    for (long i = 0; i < present; ++i) pthread_create(&threads[i], NULL, member, (void *)i);
    for (long i = 0; i < present; ++i) pthread_join(threads[i], NULL);
    printf("%%ld", faults);
    for (long i = 0; i < MEMBERS; ++i) printf(" %%ld", runs[i]);
}
"""


def native_program(source, flag):
    """Under ThreadSanitizer where there is one, which checks the memory orders on any processor."""
    program = source.with_suffix("")
    build = [*toolchain.compiler("c"), "-O1", "-pthread", flag, source, "-o", program]
    if subprocess.run([*build, "-fsanitize=thread"]).returncode or subprocess.run([program, "0", "0", "0"]).returncode:
        subprocess.run(build, check=True)
    return [program]


@pytest.fixture(scope="module", params=["-DFUTEX", "-DPORTABLE", pytest.param("arm", marks=needs_arm)])
def run(request, tmp_path_factory):
    source = tmp_path_factory.mktemp("barrier") / "team.c"
    source.write_text(PROGRAM % files("napc.templates").joinpath("cpu/barrier.j2").read_text())
    program = arm_program([source]) if request.param == "arm" else native_program(source, request.param)

    def run(phases, present, pause_us):
        words = [*program, str(phases), str(present), str(pause_us)]
        faults, *runs = map(int, subprocess.run(words, stdout=subprocess.PIPE, check=True, timeout=300).stdout.split())
        assert faults == 0
        return runs

    return run


@pytest.mark.parametrize(("phases", "pause_us"), [(20_000, 0), (300, 3000)], ids=["spinning", "sleeping"])
@pytest.mark.parametrize("present", [5, 2, 1])
def test_each_share_runs_once_after_the_whole_phase_before_whoever_is_there(run, present, phases, pause_us):
    assert run(phases, present, pause_us) == [phases] * 5


def test_stopped_members_leave_nobody_waiting(run):
    assert run(-1_000_000, 5, 1000) == [100] * 5
