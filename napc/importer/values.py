"""Names and fixed numbers, as a person would write them in a spec."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from napc.importer.terms import Array
from napc.spec import limits
from napc.spec.stencils import binomial, sobel

# Words of the expression language, or of a feature's own parameters.
_RESERVED = frozenset({"and", "or", "not", "if", "else", "x", "pi", "level", "learn", "initial"})
MAX_FIXED = 20_000  # numbers that a buffer may put into the spec's text; a larger one becomes a parameter


def identifier(text: str, prefix: str) -> str:
    """`body.0.conv` is body_0_conv, and `0` is the prefix and _0."""
    name = re.sub(r"\W+", "_", text, flags=re.ASCII)[: limits.NAME - len(prefix) - 8]
    return name if re.match(r"_*[A-Za-z]", name) else f"{prefix}_{name.strip('_')}".rstrip("_")


def unique(name: str, taken: set[str]) -> str:
    """The name, numbered if it is taken. Adds the result to `taken`."""
    found, number = name, 1
    while found in taken:
        number += 1
        found = f"{name}_{number}"
    taken.add(found)
    return found


def local_name(name: str, taken: set[str]) -> str:
    """For a projection or a parameter, which expressions use."""
    return unique(f"{name}_in" if name in _RESERVED else name, taken)


def number(value: float) -> float | int:
    """The shortest number that is the same in float32."""
    short = float(str(np.float32(value)))
    return int(short) if short.is_integer() and abs(short) < 1e9 else short


def numbers(array: Array) -> Any:
    """One number if all are equal, else nested lists."""
    return number(array.flat[0]) if (array == array.flat[0]).all() else _nested(array)


def _nested(array: Array) -> Any:
    return [_nested(item) for item in array] if array.ndim else number(float(array))


def fixed_weights(array: Array) -> tuple[Any, bool]:
    """How to write these, and whether that shows their window. Channel axes along which nothing changes are 1 long."""
    for axis in range(array.ndim - 2):
        if (array == array.take([0], axis)).all():
            array = array.take([0], axis)
    if math.prod(array.shape[:-2]) > 1:
        return _nested(array), True
    rows, columns = array.shape[-2:]
    taps = array.reshape(rows, columns)
    if (taps == taps[0, 0]).all():
        is_mean = taps.size > 1 and taps[0, 0] == np.float32(1 / taps.size)
        return "mean" if is_mean else number(taps[0, 0]), False
    sides = str(rows) if rows == columns else f"{rows}, {columns}"
    stencils = {f"binomial({sides})": binomial((rows, columns))}
    if rows == columns == 3:
        stencils |= {f"sobel({degrees})": sobel((3, 3), degrees) for degrees in (0, 90)}
    for name, stencil in stencils.items():
        factor = number((taps * stencil).sum() / (stencil * stencil).sum())
        if np.allclose(taps, factor * stencil, rtol=1e-7, atol=0):
            return name if factor == 1 else f"{factor} * {name}", True
    return _nested(taps), True
