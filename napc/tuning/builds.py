"""Builds a series of modules that differ in a few functions, and compiles each function only once.

Every source holds all of a module's operations, since they decide which support code it gets. A compiler spends next
to no time on those that it does not use.
"""

from __future__ import annotations

import ctypes
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from napc.bundle.plan import Plan
from napc.emit.printer import declaration
from napc.emit.source import print_module
from napc.kernel.module import Module
from napc.kernel.tree import Apply, Function, parts, statements
from napc_runtime import limits, toolchain
from napc_runtime.device import Device, Launcher


def _called(function: Function) -> list[str]:
    used = (part for statement in statements(function.body) for part in parts(statement))
    return list(dict.fromkeys(part.function for part in used if isinstance(part, Apply)))


def _keys(module: Module) -> dict[str, Hashable]:
    """By name; equal for functions that give the same machine code."""
    keys: dict[str, Hashable] = {}
    for function in module.functions:
        keys[function.name] = function, *(keys[name] for name in _called(function) if name in keys)
    return keys


def _texts(plan: Plan, module: Module) -> list[str]:
    return list(print_module(module, plan.network, plan.name).values())


class CpuBuilds:
    """The code that drives the steps calls each operation through a pointer, into whichever library has it."""

    def __init__(self) -> None:
        self._addresses: dict[Hashable, int] = {}
        self.compiled = 0  # functions so far

    def source(self, plan: Plan) -> str:
        """Compiles the operations that are new. The result is ready to be loaded."""
        module = plan.module
        inner = tuple(function for function in module.functions if function.role == "operation")
        named = {name for function in module.functions if function.role != "operation" for name in _called(function)}
        operations, keys = [function for function in inner if function.name in named], _keys(module)
        new = [function for function in operations if keys[function.name] not in self._addresses]

        def build(batch: list[Function]) -> None:
            alone = replace(module, functions=inner, partial_sums=(), timers=())
            table = f"void *const napc_functions[] = {{{', '.join(function.name for function in batch)}}};\n"
            library = toolchain.build("\n".join([*_texts(plan, alone), table]))
            addresses = (ctypes.c_void_p * len(batch)).in_dll(library, "napc_functions")
            for function, address in zip(batch, addresses, strict=True):
                self._addresses[keys[function.name]] = address

        unused = tuple(
            replace(f, name=f"unused_{f.name}") if f.role == "operation" and f.name in named else f
            for f in module.functions
        )
        *support, rest = _texts(plan, replace(module, functions=unused))
        pointers = (f"void (*{f.name})({', '.join(map(declaration, f.parameters))});" for f in operations)
        source = "\n".join([*support, *pointers, rest])

        workers = limits.usable_cores()
        with ThreadPoolExecutor(workers) as pool:
            batches = [pool.submit(build, new[n::workers]) for n in range(min(workers, len(new)))]
            library = pool.submit(toolchain.build, source).result()
            for batch in batches:
                batch.result()
        self.compiled += len(new)
        for function in operations:
            ctypes.c_void_p.in_dll(library, function.name).value = self._addresses[keys[function.name]]
        return source


class CudaBuilds:
    """A kernel that an earlier module has is launched from there."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._built: dict[Hashable, tuple[Launcher, str]] = {}  # with its name there
        self.compiled = 0  # kernels so far

    def launcher(self, plan: Plan) -> Launcher:
        module, of_functions = plan.module, _keys(plan.module)
        arguments = module.pointers, module.integers, module.launch_tensors, module.launch_integers
        kernels = [function for function in module.functions if function.role == "kernel"]
        keys = {kernel.name: (of_functions[kernel.name], arguments) for kernel in kernels}
        new = [kernel for kernel in kernels if keys[kernel.name] not in self._built]
        places: dict[str, tuple[Launcher, str]] = {}
        if new or module.partial_sums:
            inner = (function for function in module.functions if function.role != "kernel")
            source = "\n".join(_texts(plan, replace(module, functions=(*inner, *new))))
            own = self._device.load(source, plan.shared)
            self._built |= {keys[kernel.name]: (own, kernel.name) for kernel in new}
            places["napc_reduce"] = own, "napc_reduce"
        self.compiled += len(new)
        places |= {name: self._built[key] for name, key in keys.items()}

        def launch(kernel: str, blocks: int, threads: int, shared: int, call: bytes) -> None:
            launcher, name = places[kernel]
            launcher(name, blocks, threads, shared, call)

        return launch
