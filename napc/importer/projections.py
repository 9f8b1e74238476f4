"""The keys of a projection in a spec, without those that have their default."""

from __future__ import annotations

from typing import Any

import numpy as np

from napc.importer.terms import Constant, Projection
from napc.importer.values import MAX_FIXED, fixed_weights, number
from napc.spec.network import Pair, layer_shape


def is_backward(p: Projection) -> bool:
    return p.scale is not None and (p.source.scale is None or p.source.scale > p.scale)


def is_copy(p: Projection) -> bool:
    """Whether the name of its source says all."""
    return p.weights == "copy" and p.offset == (0, 0) and (p.scale == p.source.scale or is_backward(p))


def is_parameter(weights: Constant) -> bool:
    return weights.learned or np.size(fixed_weights(weights.array)[0]) > MAX_FIXED


def keys_of(p: Projection, size: Pair, same_as: str | None = None) -> dict[str, Any]:
    """Which channels and cells it reads, and with which weights."""
    if p.weights == "bilinear":
        return {"weights": "bilinear"}
    keys, shows_window = _weights(p, same_as)
    stride = _stride(p, size)
    window = p.window or stride
    # Without its window, one fixed weight from a layer to a global one would follow the layer's size.
    ties_size = p.window and p.scale is None and p.source.scale is not None and keys.keys() & {"weights", "pool"}
    if not shows_window and (window != stride or ties_size):
        keys["window"] = _pair(window)
    if p.dilation != (1, 1):
        keys["dilation"] = _pair(p.dilation)
    if p.offset != tuple((stride[a] - (window[a] - 1) * p.dilation[a] - 1) // 2 for a in (0, 1)):
        keys["offset"] = _pair(p.offset)
    if p.border != 0:
        keys["border"] = p.border if isinstance(p.border, str) else number(p.border)
    return keys


def _weights(p: Projection, same_as: str | None) -> tuple[dict[str, Any], bool]:
    """Those keys, and whether they show the window."""
    if same_as:
        return {"weights": f"same({same_as})"}, True
    keys: dict[str, Any] = {}
    if p.count > 1 and (isinstance(p.weights, str) or p.groups == p.count == p.source.count):
        keys["channelwise"] = True
    elif p.groups > 1:
        keys["groups"] = p.groups
    if p.weights == "max":
        return keys | {"pool": "max"}, False
    if isinstance(p.weights, str):
        return keys | {"weights": "mean" if p.weights == "mean" else 1}, False
    if is_parameter(p.weights):
        return keys, False
    keys["weights"], shows_window = fixed_weights(p.weights.array)
    if np.ndim(keys["weights"]) in (0, 2) and min(p.weights.array.shape[-4:-2]) > 1:
        keys["channelwise"] = False
    return keys, shows_window


def _stride(p: Projection, size: Pair) -> Pair:
    if p.scale is None:
        return layer_shape(size, p.source.scale)
    ratio = 1 if p.source.scale is None else max(int(p.scale / p.source.scale), 1)
    return ratio, ratio


def _pair(pair: Pair) -> int | list[int]:
    return int(pair[0]) if pair[0] == pair[1] else [int(pair[0]), int(pair[1])]
