"""The PyTorch peers: eager, channels-last and compiled, each optionally replayed as a CUDA graph."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable
from functools import cache
from itertools import accumulate, product
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from napc.bench.graph import Pass
from napc.bench.library import Array, Library, Strip
from napc.bench.model import Arrays, Model, sequences
from napc.bench.timing import CACHE, Contender
from napc.bench.workload import LOSS, Floats, Problem
from napc.spec.network import Pair

PRIMITIVES: dict[str, Callable[..., Array]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "pow": operator.pow,
    "floor": torch.floor,
    "abs": torch.abs,
    "max": lambda a, b: torch.where(a < b, b, a),
    "min": lambda a, b: torch.where(b < a, b, a),
    "exp": torch.exp,
    "ln": torch.log,
    "root": torch.sqrt,
    "tanh": torch.tanh,
    "logistic": torch.sigmoid,
    "log1pexp": functional.softplus,
    "erf": torch.erf,
    "sin": torch.sin,
    "cos": torch.cos,
    "if_less": lambda a, b, then, otherwise: torch.where(a < b, then, otherwise),
    "if_equal": lambda a, b, then, otherwise: torch.where(a == b, then, otherwise),
}


class _CopyStrips(torch.autograd.Function):  # type: ignore[misc]
    """Padding in one pass each way. Autograd over slices fills and adds a whole array for every strip."""

    @staticmethod
    def forward(context: Any, x: Array, rows: list[Strip], columns: list[Strip], layout: Any) -> Array:
        (down, height), (across, width) = _placed(rows), _placed(columns)
        context.shape, context.layout = x.shape, layout
        context.blocks = [((..., v[0], u[0]), (..., v[1], u[1]), v[2] * u[2]) for v, u in product(down, across)]
        padded = torch.empty((*x.shape[:2], height, width), device=x.device, memory_format=layout)
        for source, place, factor in context.blocks:
            padded[place] = x[source] if factor == 1 else x[source] * factor
        return padded

    @staticmethod
    def backward(context: Any, padded: Array) -> tuple[Array, None, None, None]:
        (_, interior, _), *border = context.blocks
        gradient = padded[interior].clone(memory_format=context.layout)
        for source, place, factor in border:
            gradient[source].add_(padded[place], alpha=factor)
        return gradient, None, None, None


def _placed(strips: list[Strip]) -> tuple[list[tuple[slice, slice, float]], int]:
    """Where each strip comes from and goes, with a whole copy of the axis first; and the padded length."""
    ends = list(accumulate(stop - start for start, stop, _ in strips))
    placed = [(slice(a, b), slice(end - (b - a), end), f) for (a, b, f), end in zip(strips, ends, strict=True)]
    return sorted(placed, key=lambda strip: (strip[0].start - strip[0].stop, -strip[2])), ends[-1]


class Torch(Library):
    axes = (1, 2, 3)
    primitives = PRIMITIVES

    def __init__(self, device: str, channels_last: bool, compiled: bool) -> None:
        self.device = device
        self.format = torch.channels_last if channels_last else torch.contiguous_format
        self.compiled = compiled

    def array(self, values: Any) -> Array:
        return torch.tensor(np.array(values, np.int64 if values.dtype.kind == "i" else np.float32), device=self.device)

    def image(self, x: Array) -> Array:
        return x.contiguous(memory_format=self.format)

    def fill(self, x: Array, shape: tuple[int, ...]) -> Array:
        return self.image(x.expand(shape))

    def plain(self, x: Array) -> Array:
        return x

    def join(self, *parts_then_axis: Any) -> Array:
        return torch.cat(parts_then_axis[:-1], parts_then_axis[-1])

    def pad(self, x: Array, margins: tuple[Pair, ...], value: float) -> Array:
        return functional.pad(x, margins[1] + margins[0], value=value)

    def copy_strips(self, x: Array, rows: list[Strip], columns: list[Strip]) -> Array:
        if self.compiled or not x.requires_grad:
            return super().copy_strips(x, rows, columns)
        return _CopyStrips.apply(x, rows, columns, self.format)

    def merge_phases(self, weights: Array) -> Array:
        return weights.permute(2, 0, 1, 3, 4, 5).flatten(0, 2)

    def kernel(self, weights: Array) -> Array:
        return self.image(weights)

    def convolve(self, x: Array, kernel: Array, stride: Pair, zeros: Pair, dilation: Pair, groups: int) -> Array:
        if self.compiled and kernel.shape[:2] == (1, 1):  # the libraries' convolutions are at their worst here
            padded = self.pad(x, tuple((margin, margin) for margin in zeros), 0.0)
            return super().stencil(padded, kernel, ((kernel[0, 0], stride),), stride, dilation)
        return functional.conv2d(x, kernel, stride=stride, padding=zeros, dilation=dilation, groups=groups)

    def stencil(self, x: Array, kernel: Array, passes: tuple[Pass, ...], stride: Pair, dilation: Pair) -> Array:
        if self.compiled:
            return super().stencil(x, kernel, passes, stride, dilation)
        return self.convolve(x, kernel, stride, (0, 0), dilation, x.shape[1])

    def pool(self, x: Array, window: Pair) -> Array:
        return functional.avg_pool2d(x, window)

    def pool_max(self, x: Array, window: Pair, stride: Pair, dilation: Pair) -> Array:
        return functional.max_pool2d(x, window, stride, dilation=dilation)

    def channel_max(self, x: Array) -> Array:
        return x.max(1, keepdim=True).values.expand_as(x)

    def channel_sum(self, x: Array) -> Array:
        return x.sum(1, keepdim=True).expand_as(x)

    def repeat(self, x: Array, ratio: Pair) -> Array:
        if self.compiled:  # Inductor makes the gradient of `interpolate` a scatter, and of this a sum
            return x.repeat_interleave(ratio[0], 2).repeat_interleave(ratio[1], 3)
        return functional.interpolate(x, (x.shape[2] * ratio[0], x.shape[3] * ratio[1]), mode="nearest-exact")

    def shuffle(self, x: Array, ratio: Pair) -> Array:
        batch, _, rows, columns = x.shape
        if (rows, columns) == (1, 1):
            return x.reshape(batch, -1, *ratio)
        return functional.pixel_shuffle(x, ratio[0])

    def at_least(self, x: Array, floor: float) -> Array:
        return functional.threshold(x, floor, floor)

    def at_most(self, x: Array, ceiling: float) -> Array:
        return functional.hardtanh(x, -torch.inf, ceiling)

    def softplus(self, x: Array, beta: float) -> Array:
        return functional.softplus(x, beta)

    def clip(self, x: Array, floor: float, ceiling: float) -> Array:
        return x.clamp(floor, ceiling)

    def silu(self, x: Array) -> Array:
        return functional.silu(x)

    def gelu(self, x: Array) -> Array:
        return functional.gelu(x)

    def elu(self, x: Array, alpha: float) -> Array:
        return functional.elu(x, alpha)

    def leaky_relu(self, x: Array, slope: float) -> Array:
        return functional.leaky_relu(x, slope)

    def normalize_cells(self, x: Array, groups: int, epsilon: float) -> Array:
        return torch.group_norm(x, groups, eps=epsilon)  # `functional` refuses a group of one value

    def normalize_channels(self, x: Array, groups: int, epsilon: float) -> Array:
        cells = x.movedim(1, -1).unflatten(-1, (groups, -1))
        return self.image(functional.layer_norm(cells, cells.shape[-1:], eps=epsilon).flatten(-2).movedim(-1, 1))

    def expand(self, x: Array, channels: int) -> Array:
        return x.expand(-1, channels, -1, -1)

    def to_bfloat16(self, x: Array) -> Array:
        return x.bfloat16()

    def to_float32(self, x: Array) -> Array:
        return x.float()


def configure(threads: int) -> None:
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(CACHE / "torch"))
    torch.set_flush_denormal(True)
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True
    allow_tf32(False)


def allow_tf32(allowed: bool) -> None:
    """By default PyTorch uses TF32 in convolutions, and not in matrix products."""
    torch.backends.cudnn.allow_tf32 = allowed


def contender(
    problem: Problem, gpu: bool, channels_last: bool = False, compiled: bool = False, replayed: bool = False
) -> Contender:
    library = Torch("cuda" if gpu else "cpu", channels_last, compiled)
    model = Model(problem, library)
    compute, given = _computation(problem, model, library), model.given
    on_device = [{name: library.array(x) for name, x in arrays.items()} for arrays in given]

    def resident() -> Arrays:
        return compute(*on_device)

    run = as_cuda_graph(resident) if replayed and gpu else resident

    def call() -> Floats:
        if gpu or replayed:
            for tensors, arrays in zip(on_device, given, strict=True):
                for name, x in arrays.items():
                    tensors[name].copy_(torch.from_numpy(x))
        return {name: x.detach().cpu().numpy() for name, x in run().items()}

    return Contender(call, run)


def _computation(problem: Problem, model: Model, library: Torch) -> Callable[[Arrays, Arrays], Arrays]:
    parameters = {name: library.array(x) for name, x in problem.parameters.items()}

    def scored_step(constants: Arrays, state: Arrays, frames: Arrays, targets: Arrays) -> tuple[Arrays, Array]:
        state = model.step(constants, state, frames)
        return state, model.squared_error(state, targets)

    begin = model.begin
    advance: Callable[..., Any] = model.step if problem.targets is None else scored_step
    if library.compiled:
        # One step is compiled: all of them unrolled take minutes. Other networks have used the same code objects.
        torch.compiler.reset()
        begin, advance = (torch.compile(part, fullgraph=True, dynamic=False) for part in (begin, advance))

    def at(arrays: Arrays, t: int) -> Arrays:
        return {name: x[t] for name, x in sequences(arrays).items()}

    weights = model.arrange(parameters)

    def outputs(inputs: Arrays, _: Arrays) -> Arrays:
        with torch.inference_mode():
            constants, state = begin(weights, inputs)
            for t in range(problem.steps):
                state = advance(constants, state, at(inputs, t))
            return model.read(state)

    def gradients(inputs: Arrays, targets: Arrays) -> Arrays:
        leaves = {name: x.detach().requires_grad_() for name, x in parameters.items()}
        constants, state = begin(model.arrange(leaves), inputs)
        if library.compiled:  # or the first step, whose state needs no gradient, would be compiled apart
            state = {name: x if x.requires_grad else x.detach().requires_grad_() for name, x in state.items()}
        loss: Array = 0
        for t in range(problem.steps):
            state, error = advance(constants, state, at(inputs, t), targets | at(targets, t))
            loss = loss + (t + 1) / 2 * error
        found = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        return {LOSS: loss.detach(), **dict(zip(leaves, found, strict=True))}

    return outputs if problem.targets is None else gradients


def as_cuda_graph(run: Callable[[], Arrays]) -> Callable[[], Arrays]:
    """A graph keeps the kernels that it was captured with, so there is one with TF32 and one without."""
    replay_for = cache(lambda _: _captured(run))
    return lambda: replay_for(torch.backends.cudnn.allow_tf32)()


def _captured(run: Callable[[], Arrays]) -> Callable[[], Arrays]:
    """Warms up on a side stream, as capture requires. The results stay in the graph's own memory."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            run()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()

    def replay(_owner: object = run) -> Arrays:  # the graph reads arrays that only `run` keeps alive
        graph.replay()
        return results

    return replay
