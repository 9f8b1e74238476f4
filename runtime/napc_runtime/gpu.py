"""The `cuda` backend: all the code that only a GPU can run."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import numpy as np

from napc_runtime.devices import Cpu, Launcher
from napc_runtime.errors import BackendError

_INSTALL = 'install napc with the extra "cuda13" or "cuda12", or use the backend cpu'


class Gpu(Cpu):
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
        return self.xp.cuda.runtime.getDevice(), self.xp.cuda.get_current_stream().ptr

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def load(self, source: str, shared: int) -> Launcher:
        module = self.xp.RawModule(code=source, options=("--std=c++17",))
        module.compile()

        @cache
        def function(name: str) -> Any:
            kernel = module.get_function(name)
            kernel.max_dynamic_shared_size_bytes = shared
            return kernel

        def launch(kernel: str, blocks: int, threads: int, shared: int, call: bytes) -> None:
            # CuPy passes an array of one element by value.
            argument = np.frombuffer(call, np.dtype([("words", np.uint64, (len(call) // 8,))]))
            function(kernel)((blocks,), (threads,), (argument,), shared_mem=shared)

        return launch

    def record(self, launches: Callable[[], None]) -> Callable[[], None]:
        """The first call launches, which loads the kernels; from the second on a graph is replayed."""
        cuda, graphs = self.xp.cuda, list[Any]()

        def replay() -> None:
            stream = cuda.get_current_stream()
            if not graphs or (stream.ptr and stream.is_capturing()):
                graphs[:] = graphs or [None]
                return launches()
            if graphs[0] is None:
                with cuda.Stream(non_blocking=True) as side:  # the default stream cannot be captured
                    side.begin_capture()
                    try:
                        launches()
                    finally:
                        graphs[0] = side.end_capture()
            graphs[0].launch(stream)

        return replay
