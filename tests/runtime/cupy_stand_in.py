"""As much of CuPy as the runtime uses, over NumPy and the simulator. Like a GPU's, a launch runs later than it is
made: when an array is next touched, or someone waits."""

import sys
import weakref
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from napc_runtime import borrowed
from napc_runtime.simulator import Module


class PooledMemory: ...


class CompileException(Exception): ...


class CUDADriverError(RuntimeError): ...


def install(monkeypatch):
    """Returns the module. Its `queue` has the launches that have not run, and `arrays` the living allocations."""
    queue, streams, arrays = [], [], weakref.WeakSet()

    def drain():
        while queue:
            queue.pop(0)()

    class Array:
        device = "the one GPU"

        def __init__(self, values, memory=None):
            self.values, self.shape, self.dtype, self.nbytes = values, values.shape, values.dtype, values.nbytes
            self.data = SimpleNamespace(ptr=values.ctypes.data, mem=memory or PooledMemory())
            if memory is None:
                self.data.mem.size = values.nbytes
                arrays.add(self.data.mem)

        def __dlpack_device__(self):
            return 2, 0

        def __len__(self):
            return len(self.values)

        def __getitem__(self, place):
            return Array(self.values[place, ...], self.data.mem)

        def __setitem__(self, place, other):
            self.values[place] = other.get()

        def get(self):
            drain()
            return self.values.copy()

        def copy(self):
            return Array(self.get())

        def fill(self, value):
            drain()
            self.values.fill(value)

        def view(self, dtype):
            return Array(self.values.view(dtype), self.data.mem)

        def reshape(self, shape):
            return Array(self.values.reshape(shape), self.data.mem)

        def take(self, places):
            return Array(self.get().take(places.get()))

    class Stream:
        def __init__(self, non_blocking=False):
            self.ptr, self.captured = len(made) + 2 if non_blocking else 0, None
            made.append(self.ptr)

        def __enter__(self):
            streams.append(self)
            return self

        def __exit__(self, *_):
            streams.pop()

        def begin_capture(self):
            self.captured = []

        def is_capturing(self):
            return self.captured is not None

        def end_capture(self):
            launches, self.captured = self.captured, None
            return SimpleNamespace(launch=lambda stream: queue.extend(launches))

        synchronize = staticmethod(drain)

    class Event:
        def __init__(self, disable_timing):
            self.reached, self.asked = [], 0

        def record(self, stream=None):
            queue.append(lambda: self.reached.append(True))

        @property
        def done(self):
            self.asked += 1
            if self.asked > 100:
                drain()
            return bool(self.reached)

        synchronize = staticmethod(drain)

    class RawModule:
        def __init__(self, code=None, options=(), path=None):
            self.code = code or Path(path).read_text()  # a test's cubin is source

        def compile(self):
            if "__global__" not in self.code:
                raise CompileException("kernels.cu(1): error: expected a declaration")
            self.module = Module(self.code)

        def get_function(self, name):
            def kernel(blocks, threads, arguments, shared_mem):
                if threads[0] > 1024:
                    raise CUDADriverError("CUDA_ERROR_INVALID_VALUE: invalid argument")
                launch = name, blocks[0], threads[0], shared_mem, arguments[0].tobytes()
                (streams[-1].captured if streams[-1].is_capturing() else queue).append(
                    lambda: self.module.launch(*launch)
                )

            return kernel

    class Device(str):
        attributes = {"MultiProcessorCount": 132, "MaxSharedMemoryPerBlockOptin": 227 << 10}  # noqa: RUF012
        compute_capability = "86"
        mem_info = (1 << 30, 1 << 30)

    def from_dlpack(foreign):
        """When the view dies, its producer takes the memory for something else."""
        memory = type("DLPackMemory", (), {})()
        weakref.finalize(memory, foreign.values.fill, np.nan)
        return Array(foreign.values, memory)

    made = []
    streams.append(Stream())
    cupy = SimpleNamespace(
        queue=queue,
        arrays=arrays,
        ndarray=Array,
        from_dlpack=from_dlpack,
        asarray=lambda given: given if isinstance(given, Array) else Array(np.array(given)),
        ascontiguousarray=lambda array, dtype: array if array.dtype == dtype else Array(array.get().astype(dtype)),
        empty=lambda shape, dtype: Array(np.empty(shape, dtype)),
        zeros=lambda shape, dtype: Array(np.zeros(shape, dtype)),
        empty_like=lambda array: Array(np.empty_like(array.values)),
        concatenate=lambda parts: Array(np.concatenate([part.get() for part in parts])),
        get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=drain),
        RawModule=RawModule,
        cuda=SimpleNamespace(
            runtime=SimpleNamespace(getDeviceCount=lambda: 1, getDevice=lambda: 0, streamPerThread=2),
            nvrtc=SimpleNamespace(getVersion=lambda: (13, 0)),
            memory=SimpleNamespace(PooledMemory=PooledMemory),
            compiler=SimpleNamespace(CompileException=CompileException),
            get_current_stream=lambda: streams[-1],
            Device=lambda: Device(Array.device),
            Event=Event,
            Stream=Stream,
        ),
    )
    monkeypatch.setattr(borrowed, "_pending", deque())  # its events would wait for this queue in later tests
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", SimpleNamespace(find_nvidia_header_directory=lambda _: "here"))
    return cupy


class Foreign:
    """Another library's array on the GPU."""

    def __init__(self, values):
        self.values = values.copy()

    def __dlpack__(self): ...

    def __dlpack_device__(self):
        return 2, 0
