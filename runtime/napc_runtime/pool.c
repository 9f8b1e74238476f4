// The thread pool of the CPU kernels. It uses pthreads alone: a second OpenMP runtime would clash with
// PyTorch's, and would hang after a fork.
//
// Without NAPC_PROCESS_POOL this file has no global state and exports nothing, so it can be pasted into
// other source.

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#define POOL_STACK_BYTES (16L << 20)
#define POOL_SPIN_NANOSECONDS 50000  // about what it costs to sleep and be woken
#define POOL_CACHE_LINE 128

typedef void pool_work(const void *call, long thread);

// The kernels' floating-point mode is the default one, with subnormal inputs and results taken as zero.
#if defined(__x86_64__)
#define POOL_KERNEL_MODE 0x9fc0
static unsigned long pool_swap_mode(unsigned long mode) {
    unsigned long before = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(mode);
    return before;
}
static void pool_pause(void) { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
#define POOL_KERNEL_MODE (1UL << 24)
static unsigned long pool_swap_mode(unsigned long mode) {
    unsigned long before;
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(before) : "r"(mode) : "memory");
    return before;
}
static void pool_pause(void) { __asm__ volatile("isb"); }
#else
#define POOL_KERNEL_MODE 0
static unsigned long pool_swap_mode(unsigned long mode) { return mode; }
static void pool_pause(void) {}
#endif

static void pool_do(pool_work *work, const void *call, long thread) {
    unsigned long mode = pool_swap_mode(POOL_KERNEL_MODE);
    work(call, thread);
    pool_swap_mode(mode);
}

// A count that any thread may raise and one thread waits for.
struct pool_counter {
    _Alignas(POOL_CACHE_LINE) atomic_ulong count;
    atomic_ulong awaited;  // by a sleeper; any count already passed while nobody sleeps
    unsigned misses;       // waits in a row that ended in sleep
    pthread_mutex_t mutex;
    pthread_cond_t reached;
};

#define POOL_COUNTER_START {.mutex = PTHREAD_MUTEX_INITIALIZER, .reached = PTHREAD_COND_INITIALIZER}

// The atomics are sequentially consistent, so either this sees the sleeper or the sleeper sees the count.
static void pool_raise(struct pool_counter *counter) {
    unsigned long count = ++counter->count;
    if (count != counter->awaited) return;
    pthread_mutex_lock(&counter->mutex);
    pthread_mutex_unlock(&counter->mutex);
    pthread_cond_signal(&counter->reached);
}

static long long pool_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

// Spinning is in vain when calls are far apart, and does harm when the other thread needs this core. So a
// waiter that keeps missing spins only now and then, to learn whether that has changed. (With sched_yield
// in the loop, Linux leaves two threads on one core while another idles.)
static void pool_await(struct pool_counter *counter, unsigned long count) {
    int hopeful = counter->misses < 4 || counter->misses % 16 == 0;
    long long deadline = pool_nanoseconds() + (hopeful ? POOL_SPIN_NANOSECONDS : 0);
    do {
        for (int spin = 0; spin < 32; spin++) {
            if (counter->count == count) {
                // A count that was there at once says nothing about spinning.
                if (spin && counter->misses) counter->misses = 0;
                return;
            }
            pool_pause();
        }
    } while (pool_nanoseconds() < deadline);
    counter->misses++;
    pthread_mutex_lock(&counter->mutex);
    counter->awaited = count;
    atomic_thread_fence(memory_order_seq_cst);  // ARM needs none, but QEMU lets the load below pass the store
    while (counter->count != count) pthread_cond_wait(&counter->reached, &counter->mutex);
    pthread_mutex_unlock(&counter->mutex);
}

// Each worker has its own counter, so a call on few threads leaves the others asleep.
struct pool_worker {
    struct pool_counter calls;
    struct pool *pool;
    struct pool_worker *next;
    long thread;
    pthread_t handle;
};

struct pool {
    struct pool_counter finished;
    pool_work *work;  // null tells the workers to end
    const void *call;
    pthread_mutex_t turn;  // callers take turns
    struct pool_worker *workers;
};

static void *pool_serve(void *argument) {
    struct pool_worker *worker = argument;
    struct pool *pool = worker->pool;
    for (unsigned long calls = 1;; calls++) {
        pool_await(&worker->calls, calls);
        if (!pool->work) return NULL;
        pool_do(pool->work, pool->call, worker->thread);
        pool_raise(&pool->finished);
    }
}

static int pool_start(struct pool_worker *worker) {
    pthread_attr_t attributes;
    int error = pthread_attr_init(&attributes);
    if (error) return error;
    pthread_attr_setstacksize(&attributes, POOL_STACK_BYTES);
    // A thread inherits its creator's mask. Signals belong to the host's threads, but for a worker's faults.
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGILL);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    error = pthread_create(&worker->handle, &attributes, pool_serve, worker);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return error;
}

static int pool_grow(struct pool *pool, long threads) {
    struct pool_worker **link = &pool->workers;
    for (long thread = 1; thread < threads; thread++, link = &(*link)->next) {
        if (*link) continue;
        struct pool_worker *worker = aligned_alloc(POOL_CACHE_LINE, sizeof *worker);
        if (!worker) return ENOMEM;
        *worker = (struct pool_worker){.calls = POOL_COUNTER_START, .pool = pool, .thread = thread};
        int error = pool_start(worker);
        if (error) {
            free(worker);
            return error;
        }
        *link = worker;
    }
    return 0;
}

// Returns null when memory is short. Threads start when a call first needs them.
static inline struct pool *pool_create(void) {
    struct pool *pool = aligned_alloc(POOL_CACHE_LINE, sizeof *pool);
    if (pool) *pool = (struct pool){.finished = POOL_COUNTER_START, .turn = PTHREAD_MUTEX_INITIALIZER};
    return pool;
}

// Runs work(call, 0) on the caller and work(call, 1 .. threads - 1) on workers, all at the same time.
// Returns 0 when all are done, or an errno value when none was run. `work` must not call the pool.
static inline int pool_run(struct pool *pool, pool_work *work, const void *call, long threads) {
    if (threads < 1) return EINVAL;
    if (threads == 1) {
        pool_do(work, call, 0);
        return 0;
    }
    if (!pool) return ENOMEM;
    pthread_mutex_lock(&pool->turn);
    int error = pool_grow(pool, threads);
    if (!error) {
        pool->work = work;
        pool->call = call;
        unsigned long finished = pool->finished.count + threads - 1;
        struct pool_worker *worker = pool->workers;
        for (long thread = 1; thread < threads; thread++, worker = worker->next) pool_raise(&worker->calls);
        pool_do(work, call, 0);
        pool_await(&pool->finished, finished);
    }
    pthread_mutex_unlock(&pool->turn);
    return error;
}

static void pool_destroy_counter(struct pool_counter *counter) {
    pthread_cond_destroy(&counter->reached);
    pthread_mutex_destroy(&counter->mutex);
}

// No call may be running.
static inline void pool_destroy(struct pool *pool) {
    pool->work = NULL;
    for (struct pool_worker *worker; (worker = pool->workers); free(worker)) {
        pool_raise(&worker->calls);
        pthread_join(worker->handle, NULL);
        pool_destroy_counter(&worker->calls);
        pool->workers = worker->next;
    }
    pool_destroy_counter(&pool->finished);
    pthread_mutex_destroy(&pool->turn);
    free(pool);
}

#ifdef NAPC_PROCESS_POOL

static struct pool *process_pool;

// A forked child has none of the workers, and may find the locks held, so it abandons its parent's pool.
static void renew_process_pool(void) { process_pool = pool_create(); }

__attribute__((constructor)) static void create_process_pool(void) {
    if (!pthread_atfork(NULL, NULL, renew_process_pool)) renew_process_pool();
}

int napc_parallel(pool_work *work, const void *call, long threads) {
    return pool_run(process_pool, work, call, threads);
}

int napc_lanes(void) {
#if defined(__AVX512F__)
    return 16;
#elif defined(__aarch64__)
    return 4;
#else
    return 8;
#endif
}

#endif
