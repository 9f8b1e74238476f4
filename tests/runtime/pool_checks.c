/* Follows pool.c. The checks of test_pool.py that depend on the processor, for one on which Python does not run. */

#include <assert.h>
#include <stdio.h>
#include <unistd.h>

static void count(const void *counts, long thread) { ++((long *)counts)[thread]; }

static void dawdle(const void *counts, long thread) {
    usleep(2000 * thread);
    count(counts, thread);
}

/* Plain counts, which each call's threads read after the last call's have written them. */
static void *call_often(void *number) {
    long threads = (long)number, counts[9] = {0};
    for (long call = 1; call <= 300; ++call) {
        assert(!napc_parallel(call % 100 ? count : dawdle, counts, threads));
        for (long thread = 0; thread < 9; ++thread) assert(counts[thread] == (thread < threads ? call : 0));
    }
    return NULL;
}

static void check_concurrent_callers(void) {
    const long threads[] = {1, 2, 3, 8};
    pthread_t callers[4];
    for (int i = 0; i < 4; ++i) assert(!pthread_create(&callers[i], NULL, call_often, (void *)threads[i]));
    for (int i = 0; i < 4; ++i) pthread_join(callers[i], NULL);
}

static void wait_for_all(const void *missing, long thread) {
    (void)thread;
    for (--*(atomic_long *)missing; *(atomic_long *)missing;) usleep(100);
}

static void check_threads_run_together(void) {
    atomic_long missing = 12;
    assert(!napc_parallel(wait_for_all, &missing, 12));
}

static void scale(const void *x, long thread) { ((float *)x)[thread] *= ((float *)x)[4]; }

static void check_subnormals_are_zero_only_inside(float value, float factor) {
    float x[] = {value, value, value, value, factor};
    assert(!napc_parallel(scale, x, 4));
    for (int thread = 0; thread < 4; ++thread) assert(x[thread] == 0.0f);
    volatile float outside = value;
    assert(outside * factor != 0.0f);
}

static void go_deep(const void *sums, long thread) {
    volatile char frame[thread ? 12 << 20 : 1];
    for (long i = sizeof frame - 1; i >= 0; i -= 4096) ((long *)sums)[thread] += frame[i] = 1;
}

static void check_deep_stacks(void) {
    long sums[2] = {0};
    assert(!napc_parallel(go_deep, sums, 2) && sums[1] == 3072);
}

static void check_own_pools(void) {
    long counts[3] = {0};
    struct pool *pool = pool_create();
    assert(pool_run(pool, count, counts, 0) == EINVAL && !pool_run(pool, count, counts, 3) && counts[2] == 1);
    pool_destroy(pool);
}

int main(void) {
    check_concurrent_callers();
    check_threads_run_together();
    check_subnormals_are_zero_only_inside(1e-30f, 1e-10f);
    check_subnormals_are_zero_only_inside(1e-40f, 1e10f);
    check_deep_stacks();
    check_own_pools();
    printf("%d lanes\n", napc_lanes());
}
