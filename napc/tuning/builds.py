"""Builds a series of modules that differ in a few functions, and compiles each function only once."""

from __future__ import annotations

import ctypes
from collections.abc import Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from napc.bundle.plan import Plan
from napc.emit.printer import declaration
from napc.emit.source import print_module
from napc.kernel.module import Module
from napc.kernel.tree import Apply, Function, parts, statements
from napc_runtime import limits, toolchain
from napc_runtime.device import Device, Launcher


class _Calls:
    """Which of a module's functions call which."""

    def __init__(self, module: Module) -> None:
        self.functions = module.functions
        self.needs: dict[str, dict[str, Function]] = {}  # for each: itself and all that it calls, callees first
        for function in module.functions:
            used = (part for statement in statements(function.body) for part in parts(statement))
            called = (part.function for part in used if isinstance(part, Apply) and part.function in self.needs)
            self.needs[function.name] = {name: f for each in called for name, f in self.needs[each].items()}
            self.needs[function.name][function.name] = function

    def key(self, function: Function) -> Hashable:
        """Equal for functions that give the same machine code."""
        return tuple(self.needs[function.name].values())

    def with_callees(self, roots: Iterable[Function]) -> tuple[Function, ...]:
        needed = {name for root in roots for name in self.needs[root.name]}
        return tuple(function for function in self.functions if function.name in needed)


def _texts(plan: Plan, module: Module) -> list[str]:
    return list(print_module(module, plan.network, plan.name).values())


class CpuBuilds:
    """The code that drives the steps calls each operation through a pointer, into whichever library has it."""

    def __init__(self) -> None:
        self._addresses: dict[Hashable, int] = {}
        self.compiled = 0  # functions so far

    def source(self, plan: Plan) -> str:
        """Compiles the operations that are new. The result is ready to be loaded."""
        module, calls = plan.module, _Calls(plan.module)
        drivers = (function for function in module.functions if function.role != "operation")
        used = (part for function in drivers for statement in statements(function.body) for part in parts(statement))
        named = {part.function for part in used if isinstance(part, Apply)}
        keys = {f.name: calls.key(f) for f in module.functions if f.role == "operation" and f.name in named}
        operations = [function for function in module.functions if function.name in keys]
        new = [function for function in operations if keys[function.name] not in self._addresses]

        def build(batch: list[Function]) -> None:
            alone = replace(module, functions=calls.with_callees(batch), partial_sums=(), timers=())
            table = f"void *const napc_functions[] = {{{', '.join(function.name for function in batch)}}};\n"
            library = toolchain.build("\n".join([*_texts(plan, alone), table]))
            for function, address in zip(
                batch, (ctypes.c_void_p * len(batch)).in_dll(library, "napc_functions"), strict=True
            ):
                self._addresses[keys[function.name]] = address

        # The operations stay in the text, since they decide which support code it gets. Unused, they cost nothing.
        unused = tuple(replace(f, name=f"unused_{f.name}") if f.name in keys else f for f in module.functions)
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
        for name, key in keys.items():
            ctypes.c_void_p.in_dll(library, name).value = self._addresses[key]
        return source


class CudaBuilds:
    """A kernel that an earlier module has is launched from there."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._built: dict[Hashable, tuple[Launcher, str]] = {}  # with its name there
        self.compiled = 0  # kernels so far

    def launcher(self, plan: Plan) -> Launcher:
        module, calls = plan.module, _Calls(plan.module)
        arguments = module.pointers, module.integers, module.launch_tensors, module.launch_integers
        kernels = [function for function in module.functions if function.role == "kernel"]
        keys = {kernel.name: (calls.key(kernel), arguments) for kernel in kernels}
        new = [kernel for kernel in kernels if keys[kernel.name] not in self._built]
        places: dict[str, tuple[Launcher, str]] = {}
        if new or module.partial_sums:
            source = "\n".join(_texts(plan, replace(module, functions=calls.with_callees(new))))
            own = self._device.load(source, plan.shared)
            self._built |= {keys[kernel.name]: (own, kernel.name) for kernel in new}
            places["napc_reduce"] = own, "napc_reduce"
        self.compiled += len(new)
        places |= {name: self._built[key] for name, key in keys.items()}

        def launch(kernel: str, blocks: int, threads: int, shared: int, call: bytes) -> None:
            launcher, name = places[kernel]
            launcher(name, blocks, threads, shared, call)

        return launch
