"""The thread pool. Whatever could hang or change the process runs in a subprocess with a time limit."""

import ctypes
import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from arm import arm_program, needs_arm
from napc_runtime import pool, toolchain

WORK = r"""
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

void count(long *counts, long thread) { counts[thread]++; }
void identify(pthread_t *ids, long thread) { ids[thread] = pthread_self(); }
void scale(float *x, long thread) { x[thread] *= x[4]; }
void dawdle(long *counts, long thread) { usleep(2000 * thread); counts[thread]++; }

// Returns only when state[1] threads, or the test itself, have added to state[0].
void meet(atomic_long *state, long thread) {
    for (state[0]++; state[0] < state[1];) usleep(100);
}

void blocks_interrupts(long *blocked, long thread) {
    sigset_t mask;
    pthread_sigmask(SIG_BLOCK, NULL, &mask);
    blocked[thread] = sigismember(&mask, SIGINT);
}

void deep(long *sums, long thread) {
    if (thread == 0) return;
    volatile char frame[12 << 20];
    for (long i = sizeof frame - 1; i >= 0; i -= 4096) sums[thread] += frame[i] = 1;
}
"""


def parallel(name, array, threads):
    assert pool.library().napc_parallel(toolchain.build(WORK)[name], array.ctypes.data, threads) == 0
    return array


def in_subprocess(script):
    start = f"""
import ctypes, os, threading, time
from napc_runtime import pool, toolchain
work, parallel = toolchain.build({WORK!r}), pool.library().napc_parallel
def counted(threads):
    counts = (ctypes.c_long * 64)()
    return parallel(work.count, counts, threads), sum(counts)
"""
    done = subprocess.run([sys.executable, "-c", start + script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("name", ["count", "dawdle"])
def test_each_thread_works_once_and_the_call_waits_for_all(name):
    for threads in (1, 2, 7, 3, 1, 8):
        assert parallel(name, np.zeros(9, int), threads).tolist() == [1] * threads + [0] * (9 - threads)


def test_thread_zero_is_the_caller():
    alone, together = (parallel("identify", np.zeros(3, int), threads) for threads in (1, 3))
    assert together[0] == alone[0]
    assert len(set(together)) == 3


def test_threads_run_at_the_same_time_on_fewer_cores():
    script = "state = (ctypes.c_long * 2)(0, 40); print(parallel(work.meet, state, 40), state[0])"
    assert in_subprocess(script) == "0 40"


def test_no_threads_is_an_error():
    assert pool.library().napc_parallel(toolchain.build(WORK).count, None, 0) == errno.EINVAL


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize(("value", "factor"), [(1e-30, 1e-10), (1e-40, 1e10)], ids=["result", "input"])
def test_subnormals_are_zero_inside_and_only_inside(threads, value, factor):
    x = parallel("scale", np.array([value] * 4 + [factor], np.float32), threads)
    assert not x[:threads].view(np.int32).any()
    assert (np.float32(value) * np.float32(factor)).view(np.int32) != 0


def test_concurrent_callers():
    work = toolchain.build(WORK).count

    def call_often(threads):
        counts = (ctypes.c_long * threads)()
        for _ in range(500):
            pool.library().napc_parallel(work, counts, threads)
        return list(counts)

    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(call_often, [1, 2, 3, 5])) == [[500] * threads for threads in [1, 2, 3, 5]]


def test_workers_block_signals_and_the_caller_does_not():
    assert parallel("blocks_interrupts", np.zeros(12, int), 12).tolist() == [0] + [1] * 11
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_workers_have_deep_stacks():
    assert in_subprocess("sums = (ctypes.c_long * 2)(); parallel(work.deep, sums, 2); print(sums[1])") == "3072"


def test_fork_after_a_call_and_during_another_threads_call():
    script = """
import signal
def fork_and_count():
    if os.fork() == 0:
        signal.alarm(200)
        os._exit(counted(5)[1])
    return os.waitstatus_to_exitcode(os.wait()[1])
print(counted(3), fork_and_count())
state = (ctypes.c_long * 2)(0, 4)
caller = threading.Thread(target=parallel, args=(work.meet, state, 3))
caller.start()
while state[0] < 3:
    time.sleep(0.001)
print(fork_and_count(), counted(1))  # one thread does not wait for its turn
state[0] = 4
caller.join()
print(counted(4))
"""
    assert in_subprocess(script).splitlines() == ["(0, 3) 5", "5 (0, 1)", "(0, 4)"]


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@linux_only
def test_idle_workers_sleep():
    script = """
others = set(os.listdir("/proc/self/task"))  # NumPy's BLAS has threads too
counted(4)
workers = set(os.listdir("/proc/self/task")) - others
while any(") S " not in open(f"/proc/self/task/{task}/stat").read() for task in workers):
    time.sleep(0.001)
print(len(workers), counted(4))
"""
    assert in_subprocess(script) == "3 (0, 4)"


@linux_only
def test_a_thread_that_cannot_start_is_an_error_and_the_pool_survives():
    script = """
import resource
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20),) * 2)
print(counted(64), counted(3))
"""
    assert in_subprocess(script) == f"({errno.EAGAIN}, 0) (0, 3)"


def test_pasted_pools_are_independent_and_can_be_destroyed():
    source = Path(pool.__file__).with_name("pool.c").read_text()
    source += """
static void add(const void *sum, long thread) { *(atomic_long *)sum += thread + 1; }
int two_pools(void) {
    atomic_long sum = 0;
    struct pool *first = pool_create(), *second = pool_create();
    pool_run(first, add, &sum, 3);
    pool_run(second, add, &sum, 2);
    pool_destroy(first);
    pool_run(second, add, &sum, 4);
    pool_destroy(second);
    return sum;
}
"""
    library = toolchain.build(source, flags=["-pthread", "-Wall", "-Wextra", "-Werror"])
    assert library.two_pools() == 6 + 3 + 10
    assert not hasattr(library, "napc_parallel")


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names x86 processors")
def test_lanes_follow_the_flags(monkeypatch):
    build_anew = pool.library.__wrapped__
    monkeypatch.delenv("NAPC_CFLAGS", raising=False)
    has_avx512 = toolchain.build('int has(void) { return !!__builtin_cpu_supports("avx512f"); }').has()
    assert build_anew().napc_lanes() == (16 if has_avx512 else 8)
    monkeypatch.setenv("NAPC_CFLAGS", "-march=x86-64")
    assert build_anew().napc_lanes() == 8


@needs_arm
def test_on_arm(tmp_path):
    source = tmp_path / "checks.c"
    source.write_text(pool.source() + Path(__file__).with_name("pool_checks.c").read_text())
    done = subprocess.run(
        arm_program([source], *pool.FLAGS), stdout=subprocess.PIPE, text=True, check=True, timeout=300
    )
    assert done.stdout == "4 lanes\n"
