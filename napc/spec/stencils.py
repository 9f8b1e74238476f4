"""Fixed windows of weights: `binomial`, `gaussian`, `gabor`, `sobel` and `bilinear`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from napc.spec.algebra import PRIMITIVES, Call, Const, Expr, walk
from napc.spec.network import Pair

Array = NDArray[np.float64]


def binomial(shape: Pair) -> Array:
    rows, columns = ([math.comb(n - 1, i) / 2 ** (n - 1) for i in range(n)] for n in shape)
    return np.outer(rows, columns)


def _from_centre(shape: Pair) -> tuple[Array, Array]:
    """Each tap's row and column, (v, u)."""
    rows, columns = (np.linspace((1 - n) / 2, (n - 1) / 2, n) for n in shape)
    return rows[:, None], columns


def _gaussian(shape: Pair, sigma: float) -> Array:
    v, u = _from_centre(shape)
    squares = u**2 + v**2
    # Measured from the nearest tap, so that a narrow bell on an even window does not underflow everywhere.
    bell: Array = np.exp((squares.min() - squares) / (2 * sigma**2))
    return bell / float(bell.sum())


def _gabor(shape: Pair, degrees: float, wavelength: float, sigma: float, phase: float) -> Array:
    v, u = _from_centre(shape)
    along = u * math.cos(math.radians(degrees)) + v * math.sin(math.radians(degrees))
    wave: Array = _gaussian(shape, sigma) * np.cos(2 * np.pi * along / wavelength + phase)
    wave -= wave.mean()
    length = float(np.linalg.norm(wave))
    # A wave that no tap samples is rounding noise, which must not be scaled up into weights.
    return wave / length if length > 1e-12 else np.full(shape, np.nan)


def sobel(shape: Pair, degrees: float) -> Array:
    across = np.outer([1, 2, 1], [-1, 0, 1]) / 8
    # Rounded, so that a right angle leaves taps of exactly 0.
    cosine, sine = (round(f(math.radians(degrees)), 15) for f in (math.cos, math.sin))
    slope: Array = cosine * across + sine * across.T
    return slope


def bilinear(ratio: int) -> Array:
    """[ratio, ratio, 1, 1, 3, 3]: each phase's weights for the coarse cells around it, by their centres' distance."""
    centres = (np.arange(ratio) + 0.5) / ratio - 0.5
    line: Array = np.maximum(0, 1 - np.abs(centres[:, None] - [-1, 0, 1]))
    return line[:, None, None, None, :, None] * line[:, None, None, None, :]


_KINDS: dict[str, Callable[..., Array]] = {
    "binomial": binomial,
    "gaussian": _gaussian,
    "gabor": _gabor,
    "sobel": sobel,
}
SIGNATURES = (
    "binomial(rows, columns=rows)",
    "gaussian(n, sigma)",
    "gabor(n, degrees, wavelength, sigma, phase=0)",
    "sobel(degrees)",
)


@dataclass(frozen=True)
class Stencil(Expr):
    """A leaf of a `weights` expression. Its shape is known before its taps are computed."""

    kind: str
    shape: Pair
    arguments: tuple[float, ...]


def common_shape(shapes: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    """The shape that holds all these stencils; () if there are none."""
    return tuple(max(sides) for sides in zip(*filter(None, shapes), strict=True))


def centred(stencil: Array, shape: tuple[int, ...]) -> Array:
    """A stencil padded with zeros to `shape`; a number fills it."""
    if stencil.ndim == 0:
        return np.broadcast_to(stencil, shape)
    return np.pad(stencil, [((new - old) // 2,) * 2 for new, old in zip(shape, stencil.shape, strict=True)])


@lru_cache(maxsize=64)
def evaluate_stencils(root: Expr, mean: float) -> Array:
    """The value of an expression over stencils and `mean`, its only variable."""
    values: dict[Expr, Array] = {}
    with np.errstate(all="ignore"):
        for node in walk(root):
            match node:
                case Stencil(kind, shape, arguments):
                    values[node] = _KINDS[kind](shape, *arguments)
                case Call(op, args):
                    common = common_shape(values[a].shape for a in args)
                    values[node] = np.asarray(PRIMITIVES[op](*(centred(values[a], common) for a in args)))
                case _:
                    values[node] = np.asarray(node.value if isinstance(node, Const) else mean)
    return values[root]
