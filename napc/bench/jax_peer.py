"""The JAX peers: `jit` over `scan`, with the channels first or last."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from napc.bench.library import Array, Library
from napc.bench.model import Arrays, Model, sequences
from napc.bench.timing import CACHE, Contender
from napc.bench.workload import LOSS, Problem
from napc.spec.network import Pair

PRIMITIVES: dict[str, Callable[..., Array]] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "neg": jnp.negative,
    "pow": jnp.power,
    "floor": jnp.floor,
    "abs": lambda x: x * jnp.sign(x),  # jnp.abs has derivative 1 at 0
    "max": lambda a, b: jnp.where(a < b, b, a),
    "min": lambda a, b: jnp.where(b < a, b, a),
    "exp": jnp.exp,
    "ln": jnp.log,
    "root": jnp.sqrt,
    "tanh": jnp.tanh,
    "logistic": jax.nn.sigmoid,
    "log1pexp": jax.nn.softplus,
    "erf": lax.erf,
    "sin": jnp.sin,
    "cos": jnp.cos,
    "if_less": lambda a, b, then, otherwise: jnp.where(a < b, then, otherwise),
    "if_equal": lambda a, b, then, otherwise: jnp.where(a == b, then, otherwise),
}


class Jax(Library):
    primitives = PRIMITIVES

    def __init__(self, channels_last: bool) -> None:
        self.order = "NHWC" if channels_last else "NCHW"
        self.axes = (self.order.index("C"), self.order.index("H"), self.order.index("W"))

    def _ordered(self, nchw: Sequence[Any]) -> list[Any]:
        return [nchw["NCHW".index(axis)] for axis in self.order]

    def array(self, values: Any) -> Array:
        return jnp.asarray(values)

    def image(self, x: Array) -> Array:
        return x.transpose(self._ordered(range(4)))

    def plain(self, x: Array) -> Array:
        return x.transpose(0, *self.axes)

    def fill(self, x: Array, shape: tuple[int, ...]) -> Array:
        return jnp.broadcast_to(x, self._ordered(shape))

    def join(self, *parts_then_axis: Any) -> Array:
        return jnp.concatenate(parts_then_axis[:-1], parts_then_axis[-1])

    def pad(self, x: Array, margins: tuple[Pair, ...], value: float) -> Array:
        return jnp.pad(x, self._ordered([(0, 0), (0, 0), *margins]), constant_values=value)

    def merge_phases(self, weights: Array) -> Array:
        return weights.transpose(2, 0, 1, 3, 4, 5).reshape(-1, *weights.shape[3:])

    def kernel(self, weights: Array) -> Array:
        return weights.transpose(2, 3, 1, 0)

    def convolve(self, x: Array, kernel: Array, stride: Pair, zeros: Pair, dilation: Pair, groups: int) -> Array:
        margins, orders = [(margin, margin) for margin in zeros], (self.order, "HWIO", self.order)
        return lax.conv_general_dilated(x, kernel, stride, margins, None, dilation, orders, groups)

    def pool(self, x: Array, window: Pair) -> Array:
        tile = self._ordered([1, 1, *window])
        return lax.reduce_window(x, 0.0, lax.add, tile, tile, "VALID") / (window[0] * window[1])

    def pool_max(self, x: Array, window: Pair, stride: Pair, dilation: Pair) -> Array:
        if dilation == (1, 1):
            tile, step = self._ordered([1, 1, *window]), self._ordered([1, 1, *stride])
            return lax.reduce_window(x, -jnp.inf, lax.max, tile, step, "VALID")
        # `reduce_window` has no gradient with a dilation.
        for axis in (1, 0):
            x = reduce(
                PRIMITIVES["max"], [self.tap(x, axis, n, window[axis], stride, dilation) for n in range(window[axis])]
            )
        return x

    def channel_max(self, x: Array) -> Array:
        winner = x.argmax(self.axes[0], keepdims=True)  # jnp.max would share a tie's gradient
        return jnp.broadcast_to(jnp.take_along_axis(x, winner, self.axes[0]), x.shape)

    def channel_sum(self, x: Array) -> Array:
        return jnp.broadcast_to(x.sum(self.axes[0], keepdims=True), x.shape)

    def repeat(self, x: Array, ratio: Pair) -> Array:
        return x.repeat(ratio[0], self.axes[1]).repeat(ratio[1], self.axes[2])

    def shuffle(self, x: Array, ratio: Pair) -> Array:
        batch, _, rows, columns = (x := self.plain(x)).shape
        phases = x.reshape(batch, -1, *ratio, rows, columns).transpose(0, 1, 4, 2, 5, 3)
        return self.image(phases.reshape(batch, -1, rows * ratio[0], columns * ratio[1]))

    def at_least(self, x: Array, floor: float) -> Array:
        return jnp.where(x <= floor, floor, x)

    def at_most(self, x: Array, ceiling: float) -> Array:
        return jnp.where(x >= ceiling, ceiling, x)

    def softplus(self, x: Array, beta: float) -> Array:
        return jax.nn.softplus(beta * x) / beta

    def clip(self, x: Array, floor: float, ceiling: float) -> Array:
        return PRIMITIVES["min"](PRIMITIVES["max"](x, floor), ceiling)

    def silu(self, x: Array) -> Array:
        return jax.nn.silu(x)

    def gelu(self, x: Array) -> Array:
        return jax.nn.gelu(x, approximate=False)

    def elu(self, x: Array, alpha: float) -> Array:
        return jax.nn.elu(x, alpha)

    def leaky_relu(self, x: Array, slope: float) -> Array:
        return jnp.where(x > 0, x, slope * x)  # JAX's own has derivative 1 at 0

    def normalize_cells(self, x: Array, groups: int, epsilon: float) -> Array:
        return self._normalized(x, groups, epsilon, (2, 3, 4))

    def normalize_channels(self, x: Array, groups: int, epsilon: float) -> Array:
        return self._normalized(x, groups, epsilon, (2,))

    def _normalized(self, x: Array, groups: int, epsilon: float, axes: tuple[int, ...]) -> Array:
        """Over these axes of [N, groups, C / groups, H, W]."""
        shape = (x := self.plain(x)).shape
        x = x.reshape(shape[0], groups, -1, *shape[2:])
        x = (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + epsilon)
        return self.image(x.reshape(shape))

    def expand(self, x: Array, channels: int) -> Array:
        return x.repeat(channels, self.axes[0])

    def to_bfloat16(self, x: Array) -> Array:
        return x.astype(jnp.bfloat16)

    def to_float32(self, x: Array) -> Array:
        return x.astype(jnp.float32)


def configure(threads: int) -> None:
    """Must come before the process first computes with JAX, which reads the environment then."""
    os.environ["PJRT_NPROC"] = str(threads)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the GPU is shared with the other contenders
    jax.config.update("jax_compilation_cache_dir", str(CACHE / "jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    allow_tf32(False)


def allow_tf32(allowed: bool) -> None:
    jax.config.update("jax_default_matmul_precision", None if allowed else "highest")


def contender(problem: Problem, gpu: bool, channels_last: bool = False) -> Contender:
    jax.config.update("jax_default_device", jax.devices("gpu" if gpu else "cpu")[0])
    library = Jax(channels_last)
    model = Model(problem, library)

    def outputs(weights: Arrays, inputs: Arrays, _: Arrays) -> Arrays:
        constants, state = model.begin(weights, inputs)

        def advance(state: Arrays, frames: Arrays) -> tuple[Arrays, None]:
            return model.step(constants, state, frames), None

        return model.read(lax.scan(advance, state, sequences(inputs), problem.steps)[0])

    def loss(parameters: Arrays, inputs: Arrays, targets: Arrays) -> Array:
        constants, state = model.begin(model.arrange(parameters), inputs)

        def advance(state: Arrays, frames: tuple[Arrays, Arrays]) -> tuple[Arrays, Array]:
            state = model.step(constants, state, frames[0])
            return state, model.squared_error(state, targets | frames[1])

        errors = lax.scan(advance, state, (sequences(inputs), sequences(targets)), problem.steps)[1]
        return (errors * jnp.arange(1, problem.steps + 1)).sum() / 2

    def gradients(parameters: Arrays, inputs: Arrays, targets: Arrays) -> Arrays:
        value, found = jax.value_and_grad(loss)(parameters, inputs, targets)
        return {LOSS: value, **found}

    parameters = {name: library.array(x) for name, x in problem.parameters.items()}
    first = jax.jit(model.arrange)(parameters) if problem.targets is None else parameters
    compute = jax.jit(outputs if problem.targets is None else gradients)
    on_device = jax.device_put(model.given)
    return Contender(
        call=lambda: jax.device_get(compute(first, *model.given)),
        resident=lambda: jax.block_until_ready(compute(first, *on_device)),
    )
