"""Gives a plan its weights and working memory, and launches it."""

from __future__ import annotations

import struct
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from napc_runtime.arguments import Arrays, Shape, Sizes
from napc_runtime.bundle import Bundle, Code
from napc_runtime.device import Device
from napc_runtime.errors import ArgumentError
from napc_runtime.launch import MAX_DIRECT_LAUNCHES, PREPARE, choose, evaluate, expand, layout_warnings

# Kernel, blocks, threads, shared bytes, and `struct Call` after its pointers.
_Packed = tuple[str, int, int, int, bytes]

ZEROED = ("input_gradient", "state_gradient")  # results that kernels add to, or may never reach
_MAX_RECORDED_BYTES = 16 << 20  # of the arrays that one recording may keep copies of
_MAX_QUEUES = 4  # CUDA streams that keep their working memory
_ALIGNMENT = 128


class CarriedState:
    """A stream's state, which many calls read or write. Its addresses are looked up once.

    `sizes` are those of the frames that it is for. With a `step`, the call is that step of a stream in place, and
    `written` has buffers that replace the plan's own. From step 2 on, `shapes` are those of the state that they hold.
    """

    def __init__(
        self, sizes: Sizes, read: Arrays, written: Arrays, step: int = 0, shapes: Mapping[str, Shape] | None = None
    ) -> None:
        self.sizes, self.read, self.written, self.step, self.shapes = sizes, read, written, step, shapes
        self.key = repr([sizes, step, *((symbol, array.shape) for symbol, array in read.items())])
        self.plan: BoundPlan | None = None  # whose `pointers` these are
        self.pointers: list[int] = []


class _Kernels:
    """A plan on a device, with the weights as it wants them."""

    def __init__(self, device: Device, code: Code) -> None:
        self.device, self.launch = device, device.load(code.source, code.plan["shared"])
        self.tables = {name: device.xp.asarray(table) for name, table in code.tables.items()}
        self._transformed = code.plan.get("transformed", 0)
        self.weights = aligned(device, 4 * (self._transformed + len(code.tables["gather"]))).view(np.float32)
        self._packed: bytes | None = None

    def pack(self, parameters: Any, prepare: Callable[[], None]) -> None:
        """From a snapshot, which is packed once, or from a vector, which may have changed."""
        if parameters is not self._packed:
            xp, is_snapshot = self.device.xp, isinstance(parameters, bytes)
            self._packed = None
            vector = xp.asarray(np.frombuffer(parameters, np.float32) if is_snapshot else parameters)
            values = xp.concatenate([vector, self.tables["constants"]])
            self.weights[self._transformed :] = values.take(self.tables["gather"])
            prepare()
            self._packed = parameters if is_snapshot else None


class BoundPlan:
    """A plan with the sizes and the working memory of one kind of call."""

    def __init__(self, kernels: _Kernels, plan: Mapping[str, Any], variables: dict[str, int], buffers: Arrays) -> None:
        self._kernels, device = kernels, kernels.device
        self._fixed = {"weights": kernels.weights, **kernels.tables, **buffers}
        if "stop" in plan["pointers"]:
            self._fixed["stop"] = device.xp.zeros(1, np.int32)
        self._launches = list(_packed_launches(device, plan, variables, self._fixed))
        self._places = {name: place for place, name in enumerate(plan["pointers"])}
        self._pack = struct.Struct(f"{len(self._places)}P").pack
        self._pointers = self._with_addresses([0] * len(self._places), self._fixed)
        preparing = [launch for launch in self._launches if launch[0] == PREPARE]
        self._prepare = partial(_launch, kernels, preparing, self._pack(*self._pointers))
        self._launches = self._launches[len(preparing) :]
        self._is_quick = False
        self._is_recorded = len(self._launches) > MAX_DIRECT_LAUNCHES
        self._owned: dict[str, Any] = {}
        self._replay: Any = None

    def run(self, parameters: Any, read: Arrays, written: Arrays, carried: CarriedState | None) -> None:
        self._kernels.pack(parameters, self._prepare)
        if self._is_recorded:
            if carried:
                read, written = {**read, **carried.read}, {**written, **carried.written}
            self._run_recorded(read, written)
            return
        pointers = self._pointers
        if carried:
            if carried.plan is not self:
                carried.pointers = self._with_addresses(pointers, {**carried.read, **carried.written})
                carried.plan = self
            pointers = carried.pointers
        arrays = {**read, **written}
        head = self._pack(*self._with_addresses(pointers, arrays))
        if self._is_quick or (carried and carried.step):  # a step in place that stopped halfway would spoil the state
            _launch(self._kernels, self._launches, head)
        else:
            self._watch(head, arrays, carried)

    def _watch(self, head: bytes, *arrays: object) -> None:
        def launch(alive: object = arrays) -> None:  # kernels may outlive an interrupted call
            _launch(self._kernels, self._launches, head)

        self._is_quick = self._kernels.device.watch(launch, self._fixed.get("stop", [0]))

    def _with_addresses(self, pointers: list[int], arrays: Arrays) -> list[int]:
        pointers, places, address = pointers.copy(), self._places, self._kernels.device.address
        for symbol, array in arrays.items():
            if symbol in places:
                pointers[places[symbol]] = address(array)
        return pointers

    def _run_recorded(self, read: Arrays, written: Arrays) -> None:
        """A recording holds addresses, so it works on arrays of its own."""
        kernels, launches = self._kernels, self._launches
        if self._replay is None:
            arrays = {**read, **written}
            if sum(array.nbytes for array in arrays.values()) > _MAX_RECORDED_BYTES:
                self._is_recorded = False
                self._watch(self._pack(*self._with_addresses(self._pointers, arrays)), arrays)
                return
            self._owned = {symbol: kernels.device.xp.empty_like(array) for symbol, array in arrays.items()}
            head = self._pack(*self._with_addresses(self._pointers, self._owned))
            self._replay = kernels.device.record(lambda: _launch(kernels, launches, head))
        for symbol, array in read.items():
            self._owned[symbol][...] = array
        for symbol in written:
            if symbol.startswith(ZEROED):
                self._owned[symbol].fill(0)
        self._replay()
        for symbol, array in written.items():
            array[...] = self._owned[symbol]


def _packed_launches(
    device: Device, plan: Mapping[str, Any], variables: dict[str, int], buffers: Arrays
) -> Iterator[_Packed]:
    tensor_count, integer_count = plan.get("launch_tensors", 0), plan.get("launch_integers", 0)
    layout = struct.Struct(f"{tensor_count}P{len(plan['integers']) + integer_count}{device.integer}0P")
    starts = {name: device.address(array) for name, array in buffers.items()}
    for launch in expand(plan["steps"], variables):
        tensors = [starts[buffer] + 4 * offset for buffer, offset in launch.tensors]
        tensors += [0] * (tensor_count - len(tensors))
        integers = [launch.variables.get(name, 0) for name in plan["integers"]] + launch.integers
        integers += [0] * (integer_count - len(launch.integers))
        yield launch.kernel, launch.blocks, launch.threads, launch.shared, layout.pack(*tensors, *integers)


def _launch(kernels: _Kernels, launches: Sequence[_Packed], pointers: bytes) -> None:
    for kernel, blocks, threads, shared, rest in launches:
        kernels.launch(kernel, blocks, threads, shared, pointers + rest)


def aligned(device: Device, size: int) -> Any:
    if not device.pooled:
        return device.allocate(size)
    block = device.allocate(size + _ALIGNMENT)
    start = -device.address(block) % _ALIGNMENT
    return block[start : start + size]


class Selected(NamedTuple):
    """The plan that a call takes."""

    entry: Mapping[str, Any]  # in the manifest's list
    code: Code
    variables: dict[str, int]  # the call's, and those that the plan derives
    buffers: dict[str, int]  # bytes

    @property
    def bytes(self) -> int:
        return sum(self.buffers.values())


def select(bundle: Bundle, device: Device, entry: str, variables: Mapping[str, int]) -> Selected:
    facts = {**device.facts(), "memory": device.memory() // 2}
    chosen, code, known = choose(bundle, device.target, entry, {**variables, **facts})
    return Selected(chosen, code, known, {buffer: evaluate(size, known) for buffer, size in code.plan["buffers"]})


class Executor:
    """Serves one call at a time, on one queue. All its calls share one working memory."""

    def __init__(self, bundle: Bundle, device: Device) -> None:
        self.bundle, self.device = bundle, device
        self.prepared: dict[Any, Any] = {}  # the caller's, by whatever tells its calls apart
        self._kernels: dict[str, _Kernels] = {}
        self._arena = aligned(device, 0)

    def bind(self, selected: Selected, result_bytes: int) -> BoundPlan:
        """The caller will allocate the results."""
        chosen, code, known, sizes = selected
        name, memory = chosen["name"], self.device.memory()
        for warning in layout_warnings(self.bundle.manifest, chosen):
            warnings.warn(warning, stacklevel=6)
        call = "{batch} examples of {height} by {width} pixels over {steps} steps".format_map(known)
        if (allowed := self.bundle.manifest["asked"]["memory"]) and selected.bytes > allowed:
            raise ArgumentError(
                f"{call} need {selected.bytes:,} bytes of working memory, and the layout allows {allowed:,}; "
                "allow more, or pass smaller images"
            )
        if (needed := selected.bytes + result_bytes) > memory:
            raise ArgumentError(
                f"{call} need {_in_units(needed)}, and the device has {_in_units(memory)}; pass fewer or smaller images"
            )
        if name not in self._kernels:
            self._kernels[name] = _Kernels(self.device, code)
        return BoundPlan(self._kernels[name], code.plan, known, self._allocate(sizes, code.plan["zeroed"]))

    def _allocate(self, sizes: Mapping[str, int], zeroed: Sequence[str]) -> dict[str, Any]:
        device = self.device
        if not device.pooled:
            return {name: device.allocate(size) for name, size in sizes.items()}
        starts, end = {}, 0
        for name, size in sizes.items():
            # The odd gap keeps buffers of a round size out of each other's cache sets.
            starts[name], end = end, end + (-(-size // _ALIGNMENT) + 3) * _ALIGNMENT
        if end > len(self._arena):
            self.prepared.clear()
            self._arena = aligned(device, 0)  # let go of the old one first
            self._arena = aligned(device, end)
        buffers = {name: self._arena[start : start + sizes[name]] for name, start in starts.items()}
        for name in zeroed:
            buffers[name] = aligned(device, sizes[name])
            buffers[name].fill(0)
        return buffers


def _in_units(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


class Executors:
    """A network's executors that no call is using. There are as many as calls have run at once, up to a limit, so
    threads and CUDA streams that come and go leave no memory behind. It takes no lock, which a fork could find held."""

    def __init__(self, bundle: Bundle, device: Device) -> None:
        self._bundle, self._device = bundle, device
        self._idle: dict[Hashable, deque[Executor]] = {}

    def take(self) -> tuple[Executor, deque[Executor]]:
        """An executor for the current queue, and where to put it back."""
        queue = self._device.queue()
        if (idle := self._idle.get(queue)) is None:
            if len(queues := list(self._idle)) >= _MAX_QUEUES:
                self._idle.pop(queues[0], None)
                self._device.release_unused()
            idle = self._idle[queue] = deque(maxlen=max(self._device.threads, _MAX_QUEUES))
        try:
            return idle.pop(), idle
        except IndexError:
            return Executor(self._bundle, self._device), idle

    def clear(self) -> None:
        self._idle.clear()
