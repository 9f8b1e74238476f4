"""The `cuda` backend: all the code that only a GPU can run."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from napc_runtime.device import Device, Launcher
from napc_runtime.errors import BackendError
from napc_runtime.prebuilt import as_file, cubin_for

_INSTALL = "pip install 'napc[cuda13]' or 'napc[cuda12]', or use the backend cpu"
_SPIN_SECONDS = 0.005  # for which a wait spins, as CUDA's own does
_POLL_SECONDS = 0.0002  # the steps in which it sleeps after that


class Gpu(Device):
    name, target, integer = "cuda", "cuda", "i"

    def __init__(self, threads: int | None) -> None:
        super().__init__(threads)
        try:
            import cupy
        except ImportError as error:
            raise BackendError(f"the cuda backend needs CuPy ({error}); {_INSTALL}") from None
        try:
            cupy.cuda.runtime.getDeviceCount()
            cupy.cuda.nvrtc.getVersion()
        except RuntimeError as error:
            fix = "check that nvidia-smi lists one and that CuPy matches its CUDA version, or use the backend cpu"
            raise BackendError(f"the cuda backend found no GPU that it can use ({error}); {fix}") from None
        from cuda.pathfinder import find_nvidia_header_directory  # comes with CuPy, which compiles only with these

        if find_nvidia_header_directory("cudart") is None:
            raise BackendError(f"the cuda backend needs CUDA's headers; {_INSTALL}")
        self.xp = cupy

    def facts(self) -> dict[str, int]:
        card = self.xp.cuda.Device().attributes
        return {
            "processors": card["MultiProcessorCount"],
            "shared_limit": card["MaxSharedMemoryPerBlockOptin"],
        }

    def memory(self) -> int:
        return int(self.xp.cuda.Device().mem_info[1])

    def queue(self) -> Hashable:
        runtime, stream = self.xp.cuda.runtime, self.xp.cuda.get_current_stream().ptr
        # That one handle means another stream in each thread.
        return runtime.getDevice(), stream, threading.get_ident() if stream == runtime.streamPerThread else None

    def release_unused(self) -> None:
        """CuPy's pool offers a freed block only to the stream that had it, which may never ask again."""
        self.xp.get_default_memory_pool().free_all_blocks()

    def wait(self) -> None:
        """CUDA's own wait would keep Python from its signal handlers."""
        event, began = self.xp.cuda.Event(disable_timing=True), time.monotonic()
        event.record()
        while not event.done:
            if time.monotonic() - began > _SPIN_SECONDS:
                time.sleep(_POLL_SECONDS)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def load(self, source: str, shared: int) -> Launcher:
        # The errors of the driver, of the CUDA runtime and of NVRTC are all RuntimeErrors.
        faults = (self.xp.cuda.compiler.CompileException, RuntimeError)
        cubin = cubin_for(self.prebuilt, source, int(self.xp.cuda.Device().compute_capability))
        try:
            if cubin:
                module = self.xp.RawModule(path=str(as_file(cubin, ".cubin")))
            else:
                module = self.xp.RawModule(code=source, options=("--std=c++17",))
            module.compile()
        except faults as error:
            raise BackendError(f"cannot build the kernels for this GPU: {str(error)[:4000]}") from None

        @cache
        def function(name: str) -> Any:
            kernel = module.get_function(name)
            kernel.max_dynamic_shared_size_bytes = shared
            return kernel

        def launch(kernel: str, blocks: int, threads: int, shared: int, call: bytes) -> None:
            # CuPy passes an array of one element by value.
            argument = np.frombuffer(call, np.dtype([("words", np.uint64, (len(call) // 8,))]))
            try:
                function(kernel)((blocks,), (threads,), (argument,), shared_mem=shared)
            except faults as error:
                shape = f"{blocks} blocks of {threads} threads with {shared} bytes of shared memory"
                raise BackendError(f"the GPU cannot launch the kernel {kernel} as {shape}: {error}") from None

        return launch

    def record(self, launches: Callable[[], None]) -> Callable[[], None]:
        """The first call launches, which loads the kernels; from the second on a graph is replayed."""
        cuda, graph, is_loaded = self.xp.cuda, None, False

        def replay() -> None:
            nonlocal graph, is_loaded
            stream = cuda.get_current_stream()
            if not is_loaded or (stream.ptr and stream.is_capturing()):
                launches()
                is_loaded = True
                return
            if graph is None:
                graph = self._capture(launches)
            graph.launch(stream)

        return replay

    def _capture(self, launches: Callable[[], None]) -> Any:
        """A graph of all the launches, or an exception: never one of those before an interruption."""
        with self.xp.cuda.Stream(non_blocking=True) as side:  # the default stream cannot be captured
            side.begin_capture()
            try:
                launches()
            except BaseException:
                with suppress(RuntimeError):  # a failed launch makes the capture fail too
                    side.end_capture()
                raise
            return side.end_capture()
