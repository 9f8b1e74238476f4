"""Degradations (Behnke 2003, chapter 9). Each takes a whole batch, and may overwrite it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from napc_runtime import ArgumentError

Images = NDArray[np.float32]  # [N, C, H, W] or [N, T, C, H, W], contiguous

_IN_CACHE = 1 << 15  # pixels
_DIRECTIONS = np.array([(rows, columns) for rows in (-1, 0, 1) for columns in (-1, 0, 1) if rows or columns])


def degrade(images: Images, degradations: Sequence[Mapping[str, Any]], random: Generator) -> Images:
    """Applies a recipe's list, such as [{"noise": 0.25}, {"clip": [0, 1]}], to a copy."""
    images = np.array(images, np.float32, order="C")
    for degradation in degradations:
        ((name, setting),) = degradation.items()
        images = _DEGRADATIONS[name](images, setting, random)
    return images


def _contrast(images: Images, levels: Sequence[float], random: Generator) -> Images:
    images *= levels[1] - levels[0]
    images += levels[0]
    return images


def _background(images: Images, amplitude: float, random: Generator) -> Images:
    images += random.uniform(-amplitude, amplitude, (len(images), *[1] * (images.ndim - 1))).astype(np.float32)
    return images


def _noise(images: Images, amplitude: float, random: Generator) -> Images:
    # Eight pixels from each 64 random bits: drawing floats would take longer than all else that is done to a batch.
    pixels = images.reshape(-1)
    for part in (pixels[start : start + _IN_CACHE] for start in range(0, len(pixels), _IN_CACHE)):
        noise = random.bit_generator.random_raw(-(-len(part) // 8)).view(np.int8)[: len(part)].astype(np.float32)
        noise += 0.5
        noise *= amplitude / 128
        part += noise
    return images


def _gaussian_noise(images: Images, deviation: float, random: Generator) -> Images:
    images += deviation * random.standard_normal(images.shape, np.float32)
    return images


def _clip(images: Images, bounds: Sequence[float], random: Generator) -> Images:
    return images.clip(bounds[0], bounds[1], out=images)


def _shrink(images: Images, factor: float, random: Generator) -> Images:
    side, (height, width) = int(factor), images.shape[-2:]
    if height % side or width % side:
        raise ArgumentError(f"shrink: {side} does not divide {height} by {width} pixels; set `patch` to a multiple")
    # Sums of slices, because NumPy is slow to reduce short axes.
    rows = sum((images[..., row::side, :] for row in range(1, side)), images[..., ::side, :])
    cells = sum((rows[..., column::side] for column in range(1, side)), rows[..., ::side])
    return cells / np.float32(side**2)


def _frames(images: Images, count: float, random: Generator) -> Images:
    """A sequence that is too short starts again."""
    frames = images if images.ndim == 5 else images[:, None]
    return np.asarray(frames.take(np.arange(int(count)) % frames.shape[1], axis=1))


def _occlude(images: Images, square: Mapping[str, float], random: Generator) -> Images:
    """In a sequence the square moves to one of its eight neighbours each frame, and is reflected (section 9.5.1)."""
    frames = images if images.ndim == 5 else images[:, None]
    (count, length), size = frames.shape[:2], int(square["size"])
    room = np.array(images.shape[-2:]) - size + 1
    if room.min() < 1:
        height, width = images.shape[-2:]
        raise ArgumentError(f"occlude: a square of {size} does not fit {height} by {width} pixels; lower its size")
    positions = np.minimum(room, int(square.get("positions", room.max())))
    direction = _DIRECTIONS[random.integers(len(_DIRECTIONS), size=(count, 1))]
    travelled = random.integers(positions, size=(count, 1, 2)) + direction * np.arange(length)[:, None]
    period = np.maximum(2 * positions - 2, 1)
    corner = (room - positions) // 2 + np.minimum(travelled % period, -travelled % period)
    channels, height, width = frames.shape[2:]
    first = np.arange(count * length) * (channels * height * width) + (corner @ (width, 1)).ravel()
    within = np.arange(channels * height * width).reshape(channels, height, width)[:, :size, :size]
    images.reshape(-1)[first[:, None] + within.ravel()] = square.get("value", 0)
    return images


_DEGRADATIONS: dict[str, Callable[[Images, Any, Generator], Images]] = {
    "contrast": _contrast,
    "background": _background,
    "noise": _noise,
    "gaussian_noise": _gaussian_noise,
    "clip": _clip,
    "shrink": _shrink,
    "frames": _frames,
    "occlude": _occlude,
}
