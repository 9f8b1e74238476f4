"""Executes CUDA source on the CPU, to check it. simulator.h says what is modelled."""

import ctypes
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from napc_runtime import toolchain
from napc_runtime.device import Device, Launcher
from napc_runtime.errors import BackendError

_FLAGS = ("-std=c++17", "-O1", *toolchain.NATIVE, "-fno-math-errno", "-fno-strict-aliasing", "-fno-exceptions")
_SANITIZERS = ("-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
_KERNEL = re.compile(r"__global__\s+void\s+__launch_bounds__\((\d+)[^)]*\)\s*(\w+)")
# Unlike a CDLL's functions, this keeps the GIL: the scheduler runs one launch at a time.
_LAUNCH = ctypes.PYFUNCTYPE(ctypes.c_char_p, *[ctypes.c_void_p] * 3, *[ctypes.c_long] * 4)


class Simulated(Device):
    """Chooses plans as a large card would, and gives each buffer an allocation of its own, full of NaNs."""

    name, target, integer, pooled = "cuda-sim", "cuda", "i", False

    def facts(self) -> dict[str, int]:
        return {"processors": 132, "shared_limit": 227 << 10}

    def allocate(self, size: int) -> Any:
        return np.full(size, 255, np.uint8)

    def load(self, source: str, shared: int) -> Launcher:
        return Module(source).launch


class Module:
    """The kernels of one source: each is `extern "C"`, has launch bounds and takes one `struct Call`."""

    def __init__(self, source: str) -> None:
        flags: tuple[str, ...] = _FLAGS
        if os.environ.get("NAPC_SIM_SANITIZE") == "1":
            if not hasattr(ctypes.CDLL(None), "__asan_init"):
                raise BackendError("NAPC_SIM_SANITIZE=1 needs a process started with sanitizer_environment()")
            flags += _SANITIZERS
        header = Path(__file__).with_name("simulator.h").read_text(encoding="utf-8")
        scheduler = toolchain.build(header, language="c++", flags=(*flags, "-DNAPC_SIM_SCHEDULER"))
        text = f'{header}\n#line 1 "kernels.cu"\n{source}\nNAPC_SIM_ENTRY_POINTS\n'
        self._library = toolchain.build(text, language="c++", flags=(*flags, scheduler._name))
        self._launch = _LAUNCH(("napc_sim_launch", scheduler))
        self._bounds = {name: min(int(bound), 1024) for bound, name in _KERNEL.findall(source)}

    def launch(self, name: str, blocks: int, threads: int, shared_bytes: int, call: bytes) -> None:
        """Run one kernel to its end. `call` is its `struct Call`, with pointers into host memory."""
        if name not in self._bounds:
            raise BackendError(f'no kernel "{name}" in this module, which has {", ".join(self._bounds)}')
        if len(call) != (size := self._library.napc_sim_call_bytes()):
            raise BackendError(f"kernel {name}: struct Call has {size} bytes, but {len(call)} were passed")
        for what, value, low, high in (
            ("blocks", blocks, 1, 2**31 - 1),
            ("threads", threads, 1, self._bounds[name]),
            ("bytes of shared memory", shared_bytes, 0, self._library.napc_sim_shared_limit()),
        ):
            if not low <= value <= high:
                raise BackendError(f"kernel {name}: launched with {value} {what}; it allows {low} to {high}")
        order = os.environ.get("NAPC_SIM_ORDER") or "forward"
        if order not in ("forward", "reversed"):
            raise BackendError(f'NAPC_SIM_ORDER is "{order}"; use forward or reversed')
        enter, kernel = self._library.napc_sim_enter, getattr(self._library, name)
        if fault := self._launch(enter, kernel, call, blocks, threads, shared_bytes, order == "reversed"):
            raise BackendError(f"kernel {name}: {fault.decode()}")


def sanitizer_environment() -> dict[str, str]:
    """The whole environment for a subprocess whose kernels run under ASan and UBSan; a finding ends it."""
    compiler = toolchain.compiler("c++")
    names = ("libasan.so", "libstdc++.so")
    paths = [toolchain.run([*compiler, f"-print-file-name={name}"]).strip() for name in names]
    if not all(Path(path).is_absolute() for path in paths):
        raise BackendError(f"{compiler[0]} has no libasan.so; install GCC's, and set CXX=g++")
    # Python leaks by design, and ASan's fake stacks do not follow fibers.
    options = "detect_leaks=0:detect_stack_use_after_return=0"
    return {**os.environ, "NAPC_SIM_SANITIZE": "1", "LD_PRELOAD": ":".join(paths), "ASAN_OPTIONS": options}
