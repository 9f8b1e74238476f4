"""The CUDA simulator, on small hand-written kernels: right ones, and ones with a planted fault."""

import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from napc_runtime import simulator
from napc_runtime.errors import BackendError

SOURCE = r"""
struct Call { const float *x; float *y; int n; };
#define ALL 0xffffffffu

__device__ __forceinline__ float warp_sum(float value) {
    #pragma unroll
    for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(ALL, value, distance);
    return value;
}

__device__ __noinline__ void put(float *__restrict__ where, int index, float value) { where[index] = value; }

extern "C" __global__ void __launch_bounds__(1024) block_sum(const Call call) {
    extern __shared__ __align__(16) float shared[];
    const float sum = warp_sum(__ldg(call.x + blockIdx.x * blockDim.x + threadIdx.x));
    if (threadIdx.x % 32 == 0) put(shared, threadIdx.x / 32, sum);
    __syncthreads();
    if (threadIdx.x >= 32) return;
    const float total = warp_sum(threadIdx.x < blockDim.x / 32 ? shared[threadIdx.x] : 0.0f);
    if (threadIdx.x == 0) call.y[gridDim.x - 1 - blockIdx.x] = total;
}

extern __shared__ __align__(16) float shared[];

// Warp w makes w shuffles, so the warps reach the barrier at different times.
extern "C" __global__ void __launch_bounds__(128) uneven_warps(const Call call) {
    int value = threadIdx.x;
    for (int i = 0; i < threadIdx.x / 32; i++) value = __shfl_xor_sync(ALL, value, 1 << i);
    shared[threadIdx.x] = value;
    __syncthreads();
    call.y[threadIdx.x] = shared[blockDim.x - 1 - threadIdx.x];
}

// Moves each value one thread down, then up. n = 1 and n = 2 each leave out a barrier.
extern "C" __global__ void __launch_bounds__(64) down_and_up(const Call call) {
    const int below = max((int)threadIdx.x - 1, 0), above = min(threadIdx.x + 1, blockDim.x - 1);
    shared[threadIdx.x] = call.x[threadIdx.x];
    if (call.n != 1) __syncthreads();
    const float value = shared[above];
    if (call.n != 2) __syncthreads();
    shared[threadIdx.x] = value;
    __syncthreads();
    call.y[threadIdx.x] = shared[below];
}

extern "C" __global__ void __launch_bounds__(64) arrival(const Call call) {
    call.y[(int)++call.y[0]] = blockIdx.x * blockDim.x + threadIdx.x;
}

extern "C" __global__ void __launch_bounds__(1) leftovers(const Call call) {
    call.y[blockIdx.x] = shared[3];
    shared[3] = 1.0f;
}

extern "C" __global__ void __launch_bounds__(1) maths(const Call call) {
    const float4 v = __ldg((const float4 *)call.x);
    *(float4 *)call.y = make_float4(__expf(v.x), __logf(v.y), __fdividef(v.z, v.w), tanhf(v.x));
    const float doubled = __int_as_float(__float_as_int(v.w) + (1 << 23));
    *(float2 *)(call.y + 4) = make_float2(fmaf(v.x, v.y, v.z), doubled);
    *(float2 *)(call.y + 6) = make_float2(fmaxf(log1pf(v.x), rsqrtf(v.w)), __fdividef(3e38f, 3e38f));
}

extern "C" __global__ void __launch_bounds__(64) faulty(const Call call) {
    float local[4] = {};
    put(local, threadIdx.x % 4, 1.0f);
    if (call.n == 1 && threadIdx.x == 40) return;
    if (call.n == 2 && threadIdx.x < 32) return;
    if (call.n == 3 && threadIdx.x >= 32) __syncthreads();
    if (call.n == 4 && threadIdx.x != 5) __shfl_xor_sync(ALL, 1.0f, 1);
    if (call.n == 5) __shfl_xor_sync(0xffffu, 1.0f, 1);
    __syncthreads();
    put(shared, threadIdx.x + (call.n == 6), local[0]);
    put(call.y, threadIdx.x + (call.n == 7), 1.0f);
    if (call.n == 8) call.y[0] = __ldg((const float4 *)(call.x + 1)).x;
}
"""


def line_of(text):
    return SOURCE[: SOURCE.index(text)].count("\n") + 1


def launch(module, name, *, x=(), outputs=64, n=0, blocks=1, threads=64, shared_bytes=256):
    x, y = np.array(x, np.float32), np.zeros(outputs, np.float32)
    module.launch(name, blocks, threads, shared_bytes, struct.pack("PPi0P", x.ctypes.data, y.ctypes.data, n))
    return y


def check_block_sum(module, threads):
    x = np.arange(3 * threads) % 97
    y = launch(module, "block_sum", x=x, outputs=3, blocks=3, threads=threads)
    np.testing.assert_array_equal(y[::-1], x.reshape(3, threads).sum(1))


@pytest.fixture(scope="module")
def module():
    return simulator.Module(SOURCE)


@pytest.fixture(params=["forward", "reversed"])
def order(request, monkeypatch):
    monkeypatch.setenv("NAPC_SIM_ORDER", request.param)
    return request.param


@pytest.mark.parametrize("threads", [32, 96, 1024])
def test_shuffles_while_other_warps_have_finished(module, order, threads):
    check_block_sum(module, threads)


def test_shuffles_while_other_warps_wait_at_a_barrier(module, order):
    thread = np.arange(128)
    y = launch(module, "uneven_warps", outputs=128, threads=128, shared_bytes=512)
    np.testing.assert_array_equal(y[::-1], thread ^ (2 ** (thread // 32) - 1))


def test_portable_switch(monkeypatch, order):
    monkeypatch.setenv("CXX", "c++ -DNAPC_SIM_PORTABLE")
    check_block_sum(simulator.Module(SOURCE), 96)


def test_order_covers_blocks_and_threads(module, order):
    y = launch(module, "arrival", outputs=121, blocks=3, threads=40)
    assert y[1:].tolist() == sorted(range(120), reverse=order == "reversed")


def test_maths(module):
    expected = [np.exp(0.5), np.log(2), 0.75, np.tanh(0.5), 4, 8, 0.5, 0]
    np.testing.assert_allclose(launch(module, "maths", x=[0.5, 2, 3, 4], outputs=8, threads=1), expected, 2e-7)


def test_python_threads_can_launch_at_once(module):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: check_block_sum(module, 1024), range(16)))


def test_shared_memory_starts_as_nan_in_every_block(module):
    assert np.isnan(launch(module, "leftovers", outputs=3, blocks=3, threads=1)).all()


@pytest.mark.parametrize(("left_out", "exposed_by"), [(0, None), (1, "forward"), (2, "reversed")])
def test_a_missing_barrier_shows_in_one_order(module, order, left_out, exposed_by):
    y = launch(module, "down_and_up", x=np.arange(64), n=left_out)
    assert (y.tolist() == [1, *range(1, 64)]) == (order != exposed_by)


LAST_BARRIER = line_of("__syncthreads();\n    put(shared")


@pytest.mark.parametrize(
    ("n", "message"),
    [
        (1, f"thread 32 waits at the barrier on line {LAST_BARRIER}, which thread 40 skips"),
        (2, f"thread 32 waits at the barrier on line {LAST_BARRIER}, which thread 0 skips"),
        (3, f"thread 0 waits at the barrier on line {LAST_BARRIER}, which thread 32 skips"),
        (4, f"thread 0 waits at the shuffle on line {line_of('call.n == 4')}, which thread 5 skips"),
        (5, f"the shuffle on line {line_of('call.n == 5')} needs a full warp"),
        (6, "a thread writes past its 256 bytes of shared memory"),
    ],
)
def test_planted_faults_are_errors_and_the_module_survives(module, order, n, message):
    with pytest.raises(BackendError, match=f"kernel faulty: in block 0, {message}"):
        launch(module, "faulty", n=n)
    assert launch(module, "faulty").all()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("expf", {}, 'no kernel "expf" in this module, which has block_sum, '),
        ("faulty", {"blocks": 0}, "0 blocks; it allows 1 to 2147483647"),
        ("faulty", {"blocks": 2**31}, "2147483648 blocks"),
        ("faulty", {"threads": 65}, "65 threads; it allows 1 to 64"),
        ("faulty", {"shared_bytes": 232449}, "232449 bytes of shared memory; it allows 0 to 232448"),
        ("block_sum", {"threads": 40, "x": range(40)}, "needs a full warp"),
    ],
)
def test_bad_launches(module, name, options, message):
    with pytest.raises(BackendError, match=message):
        launch(module, name, **options)


def test_call_of_the_wrong_size(module):
    with pytest.raises(BackendError, match="struct Call has 24 bytes, but 20 were passed"):
        module.launch("faulty", 1, 1, 0, bytes(20))


def test_misspelt_order(module, monkeypatch):
    monkeypatch.setenv("NAPC_SIM_ORDER", "reverse")
    with pytest.raises(BackendError, match='"reverse"; use forward or reversed'):
        launch(module, "faulty")


def test_static_shared_memory_is_refused_with_its_line():
    with pytest.raises(BackendError, match=r"kernels\.cu:2:.*error"):
        simulator.Module("struct Call {};\n__global__ void k(const Call call) { __shared__ float tile[4]; }")


def test_no_cxx_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("NAPC_CACHE_DIR", str(tmp_path / "cache"))  # a warm one needs no compiler
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BackendError, match=r"needs a C\+\+ compiler.*apt install g\+\+"):
        simulator.Module(SOURCE)


def test_sanitizing_without_the_preloaded_library(monkeypatch):
    monkeypatch.setenv("NAPC_SIM_SANITIZE", "1")
    with pytest.raises(BackendError, match=r"started with sanitizer_environment\(\)"):
        simulator.Module(SOURCE)


SANITIZED = """
import array, struct, sys
from napc_runtime import errors, simulator
module = simulator.Module(sys.stdin.read())
x, y = array.array("f", [0]) * 256, (array.array("f", [0]) * 64)[:]
def launch(name, n):
    module.launch(name, 1, 64, 256, struct.pack("PPi0P", x.buffer_info()[0], y.buffer_info()[0], n))
try:
    launch("faulty", 1)
except errors.BackendError:
    launch("block_sum", 0)
    launch("faulty", int(sys.argv[1]))
    print(sum(y))
"""


@pytest.mark.parametrize(
    ("n", "report"),
    [(0, ""), (6, "use-after-poison"), (7, "heap-buffer-overflow"), (8, "misaligned address")],
)
def test_sanitizers(n, report):
    # Python's own allocator would hide the ends of small arrays from ASan.
    environment = simulator.sanitizer_environment() | {"PYTHONMALLOC": "malloc"}
    command = [sys.executable, "-c", SANITIZED, str(n)]
    done = subprocess.run(command, input=SOURCE, env=environment, capture_output=True, text=True, timeout=300)
    assert report in done.stderr
    assert (done.returncode, done.stdout) == ((1, "") if report else (0, "64.0\n")), done.stderr
