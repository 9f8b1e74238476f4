"""Picks the plan for a call, gives it memory, and launches it."""

from __future__ import annotations

import math
import struct
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np

from napc_runtime.bundle import Bundle, Code
from napc_runtime.devices import Cpu
from napc_runtime.errors import ArgumentError

Launch = tuple[str, int, int, int, dict[str, int]]  # kernel, blocks, threads, shared bytes, the variables then
Run = Callable[[Any, Mapping[str, Any], Mapping[str, Any]], None]  # parameters, arrays read, arrays written

_FUNCTIONS = {"__builtins__": {}, "min": min, "max": max, "isqrt": math.isqrt}
ZEROED = ("input_gradient", "state_gradient")  # results that kernels add to, or may never reach
MOST_DIRECT = 4  # launches, beyond which copying the arrays and replaying a recording is quicker
_MOST_OWNED = 16 << 20  # bytes of such copies that one kind of call may keep


@lru_cache(4096)
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<launch plan>", "eval")


def evaluate(expression: str, variables: Mapping[str, int]) -> int:
    return int(eval(_compiled(expression), _FUNCTIONS, variables))


def choose(
    bundle: Bundle, target: str, entry: str, variables: Mapping[str, int]
) -> tuple[Mapping[str, Any], Code, dict[str, int]]:
    """The first plan whose guard holds and that fits the device, and the variables with those that it derives."""
    for plan in bundle.manifest["plans"]:
        if (plan["target"], plan["entry"]) == (target, entry) and evaluate(plan["guard"], variables):
            code = bundle.code(target, plan["name"])
            if code.plan["shared"] <= variables["shared_limit"]:
                known = dict(variables)
                for name, expression in code.plan["derived"]:
                    known[name] = evaluate(expression, known)
                return plan, code, known
    if all(plan["entry"] != entry for plan in bundle.manifest["plans"]):
        raise ArgumentError("a network with a `scan` or `activity` update has no gradient; use `update: parallel`")
    if bundle.manifest["format"] == 1 and (variables["return_state"] or variables["states_given"]):
        raise ArgumentError(
            "this bundle has format 1, whose kernels carry a state only through a stream, and only a whole one; "
            "compile the spec again"
        )
    size = f"{variables['height']} by {variables['width']} pixels"
    raise ArgumentError(f"an image of {size} is too large for this network's {target} kernels; cut it into parts")


def layout_warnings(manifest: Mapping[str, Any], plan: Mapping[str, Any], memory: int) -> Iterator[str]:
    """Where a call that takes this plan and these bytes of working memory goes without what its layout asks for."""
    asked, (height, width) = manifest["asked"], manifest["size"]
    if asked["resident"] and plan["target"] == "cuda" and plan["kind"] != "resident":
        yield (
            f"the layout asks for the resident plan, but this call runs {plan['name']}: resident takes images of "
            f"{height} by {width} pixels, on a card with enough shared memory"
        )
    if asked["memory"] and memory > asked["memory"]:
        yield (
            f"the layout allows {asked['memory']:,} bytes of memory, but this call takes {memory:,}; "
            "allow more, or use fewer threads or smaller images"
        )


def expand(steps: Sequence[Mapping[str, Any]], variables: dict[str, int]) -> Iterator[Launch]:
    for step in steps:
        if "let" in step:
            variables[step["let"]] = evaluate(step["be"], variables)
        elif "for" in step:
            for value in range(evaluate(step["from"], variables), evaluate(step["to"], variables)):
                variables[step["for"]] = value
                yield from expand(step["do"], variables)
        elif "if" in step:
            if evaluate(step["if"], variables):
                yield from expand(step["do"], variables)
        elif blocks := evaluate(step["blocks"], variables):
            yield step["launch"], blocks, evaluate(step["threads"], variables), step["shared"], variables


class _Kernels:
    """A plan on a device, with the weights as it wants them."""

    def __init__(self, device: Cpu, code: Code) -> None:
        self.device, self.launch = device, device.load(code.source, code.plan["shared"])
        self.tables = {name: device.xp.asarray(table) for name, table in code.tables.items()}
        self.weights = _aligned(device, 4 * len(code.tables["gather"])).view(np.float32)
        self._packed: bytes | None = None

    def pack(self, parameters: Any) -> None:
        """From a snapshot, which is packed once, or from a vector, which may have changed."""
        if parameters is not self._packed:
            xp, is_snapshot = self.device.xp, isinstance(parameters, bytes)
            self._packed = None
            vector = xp.asarray(np.frombuffer(parameters, np.float32) if is_snapshot else parameters)
            self.weights[...] = xp.concatenate([vector, self.tables["constants"]]).take(self.tables["gather"])
            self._packed = parameters if is_snapshot else None


def _aligned(device: Cpu, size: int) -> Any:
    if not device.pooled:
        return device.allocate(size)
    block = device.allocate(size + 128)
    start = -device.address(block) % 128
    return block[start : start + size]


class Executor:
    """The calls of one network from one thread on one queue. They share one working memory."""

    def __init__(self, bundle: Bundle, device: Cpu) -> None:
        self.bundle, self.device = bundle, device
        self.prepared: dict[Any, Any] = {}  # the caller's, by whatever tells its calls apart
        self._kernels: dict[str, _Kernels] = {}
        self._arena = _aligned(device, 0)

    def bind(self, entry: str, variables: Mapping[str, int], results: int) -> tuple[str, Run]:
        """The plan's name and a function that runs it. `results` is how many bytes the caller will allocate."""
        device, memory = self.device, self.device.memory()
        chosen, code, known = choose(
            self.bundle, device.target, entry, {**variables, **device.facts(), "memory": memory // 2}
        )
        name, plan = chosen["name"], code.plan
        sizes = {buffer: evaluate(size, known) for buffer, size in plan["buffers"]}
        for warning in layout_warnings(self.bundle.manifest, chosen, sum(sizes.values())):
            warnings.warn(warning, stacklevel=6)
        if (needed := sum(sizes.values()) + results) > memory:
            call = "{batch} examples of {height} by {width} pixels over {steps} steps".format_map(known)
            raise ArgumentError(
                f"{call} need {needed / 2**30:,.1f} GiB, and the device has {memory / 2**30:,.1f} GiB; "
                "pass fewer or smaller images"
            )
        if name not in self._kernels:
            self._kernels[name] = _Kernels(device, code)
        kernels = self._kernels[name]
        fixed = {"weights": kernels.weights, **kernels.tables, **self._allocate(sizes, plan["zeroed"])}
        fixed["stop"] = np.zeros(1, np.int32) if "stop" in plan["pointers"] else kernels.weights
        integers = struct.Struct(f"{len(plan['integers'])}{device.integer}0P")
        launches = [
            (kernel, blocks, threads, shared, integers.pack(*(now.get(n, 0) for n in plan["integers"])))
            for kernel, blocks, threads, shared, now in expand(plan["steps"], known)
        ]
        names, address = plan["pointers"], device.address
        pointers, place = struct.Struct(f"{len(names)}P"), {n: position for position, n in enumerate(names)}
        template = [address(fixed[n]) if n in fixed else 0 for n in names]

        def launch(arrays: Mapping[str, Any], keep: object = fixed) -> None:
            addresses = template.copy()
            for symbol, array in arrays.items():
                if symbol in place:
                    addresses[place[symbol]] = address(array)
            head = pointers.pack(*addresses)
            for kernel, blocks, threads, shared, tail in launches:
                kernels.launch(kernel, blocks, threads, shared, head + tail)

        def run(parameters: Any, read: Mapping[str, Any], written: Mapping[str, Any]) -> None:
            kernels.pack(parameters)
            launch({**read, **written})

        owned: dict[str, Any] = {}
        replay = device.record(lambda: launch(owned))

        def run_recorded(parameters: Any, read: Mapping[str, Any], written: Mapping[str, Any]) -> None:
            """A recording holds addresses, so it works on arrays of its own."""
            if not owned and sum(array.nbytes for array in (*read.values(), *written.values())) > _MOST_OWNED:
                run(parameters, read, written)
                return
            kernels.pack(parameters)
            if not owned:
                owned.update({symbol: device.xp.empty_like(array) for symbol, array in {**read, **written}.items()})
            for symbol, array in read.items():
                owned[symbol][...] = array
            for symbol in written:
                if symbol.startswith(ZEROED):
                    owned[symbol].fill(0)
            replay()
            for symbol, array in written.items():
                array[...] = owned[symbol]

        return name, run if len(launches) <= MOST_DIRECT else run_recorded

    def _allocate(self, sizes: Mapping[str, int], zeroed: Sequence[str]) -> dict[str, Any]:
        device = self.device
        if not device.pooled:
            return {name: device.allocate(size) for name, size in sizes.items()}
        starts, end = {}, 0
        for name, size in sizes.items():
            # The odd gap keeps buffers of a round size out of each other's cache sets.
            starts[name], end = end, end + -(-size // 128) * 128 + 384
        if end > len(self._arena):
            self.prepared.clear()
            self._arena = _aligned(device, 0)  # let go of the old one first
            self._arena = _aligned(device, end)
        buffers = {name: self._arena[start : start + sizes[name]] for name, start in starts.items()}
        for name in zeroed:
            buffers[name] = _aligned(device, sizes[name])
            buffers[name].fill(0)
        return buffers
