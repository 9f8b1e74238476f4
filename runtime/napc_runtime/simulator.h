// Lets a C++ compiler build unchanged CUDA source, and executes it on the CPU.
//
// Each CUDA thread is a fiber that runs until it meets a barrier or a shuffle. A warp gets as far ahead of
// the other warps as the barriers allow, so a missing barrier shows in one of the two orders. Blocks run
// one at a time. An asynchronous copy leaves NaNs until its thread waits for it, and mma.sync exchanges its
// fragments as the PTX manual lays them out. Not modelled: races between blocks, partial warps, flush-to-zero and a GPU's rounding.
//
// This file is built once with NAPC_SIM_SCHEDULER, and without it in front of each module. That half
// includes no header, so that it compiles quickly and offers no more than NVRTC does.

struct dim3 { unsigned x, y, z; };

extern "C" {
extern dim3 threadIdx, blockIdx, blockDim, gridDim;
extern float shared[];
void napc_sim_barrier(int line);
unsigned napc_sim_shuffle(unsigned members, unsigned bits, int lane_mask, int line);
void napc_sim_copy(void *to, const void *from, int bytes, int read);
void napc_sim_wait_for_copies();
void napc_sim_mma(float sums[4], const unsigned a[4], const unsigned b[2]);
}

#ifndef NAPC_SIM_SCHEDULER

#define NAPC_SIMULATED
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __syncthreads() napc_sim_barrier(__LINE__)

// Only the dynamic array is simulated. A static one would silently be private to each thread, so it gets
// an attribute that a local variable cannot have.
#define __shared__ __attribute__((visibility("default")))
#pragma GCC diagnostic error "-Wattributes"
#pragma GCC diagnostic error "-Wreturn-type"

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

extern "C" {
float fabsf(float), floorf(float), ceilf(float), truncf(float), rintf(float), roundf(float), sqrtf(float);
float expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log10f(float), log1pf(float);
float sinf(float), cosf(float), tanf(float), atanf(float), sinhf(float), coshf(float), tanhf(float);
float erff(float), ldexpf(float, int), powf(float, float), fmodf(float, float), atan2f(float, float);
float fminf(float, float), fmaxf(float, float), copysignf(float, float), fmaf(float, float, float);
int abs(int);
}

inline bool isnan(float x) { return __builtin_isnan(x); }
inline bool isinf(float x) { return __builtin_isinf(x); }
inline bool isfinite(float x) { return __builtin_isfinite(x); }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
// The GPU multiplies by the reciprocal, which is flushed to zero beyond 2^126.
inline float __fdividef(float x, float y) { return fabsf(y) > 0x1p126f ? x * copysignf(0.0f, y) : x / y; }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }

template <class A, class B> inline auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> inline auto max(A a, B b) { return a > b ? a : b; }
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }

template <class T> inline T __ldg(const T *address) { return *address; }

template <class T> inline T napc_sim_shuffle_as(unsigned members, T value, int lane_mask, int line) {
    unsigned bits = napc_sim_shuffle(members, __builtin_bit_cast(unsigned, value), lane_mask, line);
    return __builtin_bit_cast(T, bits);
}
#define __shfl_xor_sync(members, value, lane_mask) napc_sim_shuffle_as(members, value, lane_mask, __LINE__)

// Follows the module's source, where Call is known.
#define NAPC_SIM_ENTRY_POINTS                                       \
    extern "C" int napc_sim_call_bytes() { return sizeof(Call); }   \
    extern "C" void napc_sim_enter(void (*kernel)(Call), const Call *call) { kernel(*call); }

#else  // NAPC_SIM_SCHEDULER

#if defined(__x86_64__) && defined(__ELF__) && !defined(NAPC_SIM_PORTABLE)
#define ASSEMBLY_SWITCH
#else
#define _XOPEN_SOURCE 700  // macOS hides ucontext otherwise
#define _DARWIN_C_SOURCE
#include <ucontext.h>
#endif
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

constexpr int WARP = 32, MAX_THREADS = 1024;
constexpr long MAX_SHARED = 227 << 10;  // what the largest GPUs give a block
constexpr long SHARED_MARGIN = 4096;    // watched for stray writes, even without the sanitizers
constexpr long STACK = 576 << 10;       // a GPU thread may have 512 KiB of local memory
constexpr long STACK_GUARD = 64 << 10;
constexpr int POISON = 0xff;  // four of these bytes are a NaN

dim3 threadIdx, blockIdx, blockDim, gridDim;
alignas(16) float shared[(MAX_SHARED + SHARED_MARGIN) / sizeof(float)];

#ifdef ASSEMBLY_SWITCH
// swapcontext makes a system call for the signal mask, and is over ten times slower.
struct Context { void **stack_pointer; };

extern "C" __attribute__((visibility("hidden"))) void switch_context(Context *from, Context *to);
asm(R"(
    .pushsection .text
    .globl switch_context
    .hidden switch_context
switch_context:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov (%rsi), %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax
    jmp *%rax
    .popsection
)");

static void make_context(Context *context, char *stack, long bytes, void (*entry)()) {
    // Six registers, the address to resume at, and a null return address that ends stack traces.
    void **frame = (void **)(stack + bytes) - 8;
    memset(frame, 0, 8 * sizeof(void *));
    frame[6] = (void *)entry;
    context->stack_pointer = frame;
}
#else
using Context = ucontext_t;

static void switch_context(Context *from, Context *to) { swapcontext(from, to); }

static void make_context(Context *context, char *stack, long bytes, void (*entry)()) {
    getcontext(context);
    context->uc_stack.ss_sp = stack;
    context->uc_stack.ss_size = bytes;
    context->uc_link = nullptr;
    makecontext(context, entry, 0);
}
#endif

enum Stop { BARRIER, SHUFFLE, MMA, FINISHED };
static const char *const STOP_NAMES[] = {"barrier", "shuffle", "mma.sync"};

struct Copy {
    void *to;
    int bytes;
    char values[16];
};

struct Fiber {
    Context context;
    char *stack;
    Stop stop;
    int line;
    unsigned members, offered, received;
    int lane_mask;
    float *sums;
    const unsigned *a, *b;
    Copy *copies;  // that it has not waited for
    long copy_count, copy_room;
};

static Fiber fibers[MAX_THREADS];
static Context scheduler;
static char fault[256];
static struct {
    void (*enter)(void *kernel, const void *call);
    void *kernel;
    const void *call;
    int threads;
    bool reversed;
} launch;

static void suspend(Stop stop, int line) {
    Fiber &fiber = fibers[threadIdx.x];
    fiber.stop = stop;
    fiber.line = line;
    switch_context(&fiber.context, &scheduler);
}

void napc_sim_barrier(int line) { suspend(BARRIER, line); }

unsigned napc_sim_shuffle(unsigned members, unsigned bits, int lane_mask, int line) {
    Fiber &fiber = fibers[threadIdx.x];
    fiber.members = members;
    fiber.offered = bits;
    fiber.lane_mask = lane_mask;
    suspend(SHUFFLE, line);
    return fiber.received;
}

void napc_sim_mma(float sums[4], const unsigned a[4], const unsigned b[2]) {
    Fiber &fiber = fibers[threadIdx.x];
    fiber.sums = sums;
    fiber.a = a;
    fiber.b = b;
    suspend(MMA, 0);
}

static void run_thread() {
    fibers[threadIdx.x].copy_count = 0;
    launch.enter(launch.kernel, launch.call);
    suspend(FINISHED, 0);
}

// Records why the launch stops. It returns false so that the callers can pass that on.
template <class... Values> static bool fail(const char *format, Values... values) {
    int length = snprintf(fault, sizeof fault, "in block %u, ", blockIdx.x);
    snprintf(fault + length, sizeof fault - length, format, values...);
    return false;
}

// `read` bytes come from the source, and the rest are zeros.
void napc_sim_copy(void *to, const void *from, int bytes, int read) {
    if (((uintptr_t)to | (uintptr_t)from) % bytes) {
        fail("thread %u copies %d bytes at an address that is no multiple of that", threadIdx.x, bytes);
        return;
    }
    Fiber &fiber = fibers[threadIdx.x];
    if (fiber.copy_count == fiber.copy_room) {
        fiber.copy_room = 2 * fiber.copy_room + 64;
        fiber.copies = (Copy *)realloc(fiber.copies, fiber.copy_room * sizeof(Copy));
    }
    Copy &copy = fiber.copies[fiber.copy_count++] = {to, bytes, {}};
    memcpy(copy.values, from, bytes);  // all of them, so that the sanitizers check the address
    memset(copy.values + read, 0, bytes - read);
    memset(to, POISON, bytes);
}

void napc_sim_wait_for_copies() {
    Fiber &fiber = fibers[threadIdx.x];
    for (Copy *copy = fiber.copies; copy < fiber.copies + fiber.copy_count; copy++)
        memcpy(copy->to, copy->values, copy->bytes);
    fiber.copy_count = 0;
}

static float bfloat16_at(const unsigned *pairs, int i) {
    return __builtin_bit_cast(float, pairs[i / 2] >> 16 * (i % 2) << 16);
}

// mma.sync.m16n8k16, with A by rows and B by columns.
static void multiply_fragments(Fiber *warp) {
    float a[16][16], b[16][8];
    for (int lane = 0; lane < WARP; lane++) {
        int group = lane / 4, pair = 2 * (lane % 4);
        for (int i = 0; i < 8; i++) a[group + 8 * (i / 2 % 2)][pair + i % 2 + 8 * (i / 4)] = bfloat16_at(warp[lane].a, i);
        for (int i = 0; i < 4; i++) b[pair + i % 2 + 8 * (i / 2)][group] = bfloat16_at(warp[lane].b, i);
    }
    for (int lane = 0; lane < WARP; lane++)
        for (int i = 0; i < 4; i++)
            for (int k = 0; k < 16; k++) warp[lane].sums[i] += a[lane / 4 + 8 * (i / 2)][k] * b[k][2 * (lane % 4) + i % 2];
}

static long in_order(long index, long count) { return launch.reversed ? count - 1 - index : index; }

static bool stopped_together(int first, int count) {
    for (int other = first + 1; other < first + count; other++) {
        if (fibers[other].stop == fibers[first].stop && fibers[other].line == fibers[first].line) continue;
        int waiting = fibers[first].stop == FINISHED ? other : first, absent = first + other - waiting;
        return fail("thread %d waits at the %s on line %d, which thread %d skips", waiting,
                    STOP_NAMES[fibers[waiting].stop], fibers[waiting].line, absent);
    }
    return true;
}

// Runs a warp through its shuffles and matrix products, up to the next barrier or the end.
static bool run_warp(int first) {
    int lanes = launch.threads - first < WARP ? launch.threads - first : WARP;
    Fiber *warp = fibers + first;
    for (;;) {
        for (int i = 0; i < lanes; i++) {
            threadIdx.x = first + in_order(i, lanes);
            switch_context(&scheduler, &fibers[threadIdx.x].context);
        }
        if (*fault || !stopped_together(first, lanes)) return false;
        if (warp->stop == MMA) {
            if (lanes < WARP) return fail("mma.sync needs a full warp, and has %d threads", lanes);
            multiply_fragments(warp);
            continue;
        }
        if (warp->stop != SHUFFLE) return true;
        for (int lane = 0; lane < lanes; lane++) {
            if (lanes < WARP || warp[lane].members != ~0u)
                return fail("the shuffle on line %d needs a full warp and the mask 0xffffffff", warp->line);
            warp[lane].received = warp[(lane ^ warp[lane].lane_mask) & (WARP - 1)].offered;
        }
    }
}

static bool run_threads() {
    for (int i = 0; i < launch.threads; i++) {
        // Staggered, or the tops of all the stacks would compete for the same cache sets.
        make_context(&fibers[i].context, fibers[i].stack, STACK - i % 128 * 320, run_thread);
    }
    int warps = (launch.threads + WARP - 1) / WARP;
    do {
        for (int i = 0; i < warps; i++)
            if (!run_warp(in_order(i, warps) * WARP)) return false;
        if (!stopped_together(0, launch.threads)) return false;
    } while (fibers[0].stop != FINISHED);
    for (int i = 0; i < launch.threads; i++)
        if (fibers[i].copy_count) return fail("thread %d ends without waiting for its copies", i);
    return true;
}

static bool run_block(long shared_bytes) {
    unsigned char *tail = (unsigned char *)shared + shared_bytes;
    memset(shared, POISON, shared_bytes + SHARED_MARGIN);
    ASAN_POISON_MEMORY_REGION(tail, sizeof shared - shared_bytes);
    bool finished = run_threads();
    ASAN_UNPOISON_MEMORY_REGION(tail, sizeof shared - shared_bytes);
    if (!finished) {
        // The abandoned frames would otherwise keep their red zones.
        for (int i = 0; i < launch.threads; i++) ASAN_UNPOISON_MEMORY_REGION(fibers[i].stack, STACK);
        return false;
    }
    bool untouched = tail[0] == POISON && !memcmp(tail, tail + 1, SHARED_MARGIN - 1);
    return untouched || fail("a thread writes past its %ld bytes of shared memory", shared_bytes);
}

// Stacks are kept between launches. The pages that no thread touches cost nothing.
static bool allocate_stacks() {
    for (int i = 0; i < launch.threads; i++) {
        if (fibers[i].stack) continue;
        void *pages =
            mmap(nullptr, STACK_GUARD + STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
        if (pages == MAP_FAILED || mprotect(pages, STACK_GUARD, PROT_NONE)) return false;
        fibers[i].stack = (char *)pages + STACK_GUARD;
    }
    return true;
}

extern "C" int napc_sim_shared_limit() { return MAX_SHARED; }

// Returns null, or what went wrong. The caller checks the launch limits and makes one call at a time.
extern "C" const char *napc_sim_launch(void (*enter)(void *, const void *), void *kernel, const void *call,
                                       long blocks, long threads, long shared_bytes, long reversed) {
    launch = {enter, kernel, call, int(threads), reversed != 0};
    *fault = 0;
    gridDim = {unsigned(blocks), 1, 1};
    blockDim = {unsigned(threads), 1, 1};
    if (!allocate_stacks()) return "there is no memory for the stacks of the simulated threads";
    for (long i = 0; i < blocks; i++) {
        blockIdx.x = in_order(i, blocks);
        if (!run_block(shared_bytes)) return fault;
    }
    return nullptr;
}

#endif
