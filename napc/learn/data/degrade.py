"""Degradations (Behnke 2003, chapter 9). Each takes a whole batch, and may overwrite it.

A setting may be a range, [low, high], from which each example draws its own value.
"""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image

from napc.learn.data.memory import check_memory
from napc_runtime import ArgumentError

Images = NDArray[np.float32]  # [N, C, H, W] or [N, T, C, H, W], contiguous
Setting = float | Sequence[float]

_IN_CACHE = 1 << 15  # pixels
_BLUR_REACH = 3  # standard deviations
_JPEG_SIDE = 65500  # the longest that libjpeg takes
_DIRECTIONS = np.array([(rows, columns) for rows in (-1, 0, 1) for columns in (-1, 0, 1) if rows or columns])


def degrade(images: Images, degradations: Sequence[Mapping[str, Any]], random: Generator) -> Images:
    """Applies a recipe's list, such as [{"noise": 0.25}, {"clip": [0, 1]}], to a copy."""
    images = np.array(images, np.float32, order="C")
    for degradation in degradations:
        ((name, setting),) = degradation.items()
        images = _DEGRADATIONS[name](images, setting, random)
    return images


def _drawn(setting: Setting, images: Images, random: Generator) -> Any:
    """The number itself, or for a range a value for each example, with the images' axes."""
    if not isinstance(setting, Sequence):
        return setting
    return random.uniform(min(setting), max(setting), _one_each(images)).astype(np.float32)


def _whole_numbers(setting: Setting, count: int, random: Generator) -> NDArray[np.int64]:
    if not isinstance(setting, Sequence):
        return np.full(count, int(setting))
    return random.integers(int(min(setting)), int(max(setting)), count, endpoint=True)


def _one_each(images: Images) -> tuple[int, ...]:
    return (len(images),) + (1,) * (images.ndim - 1)


def _contrast(images: Images, levels: Sequence[Setting], random: Generator) -> Images:
    black, white = (_drawn(level, images, random) for level in levels)
    images *= white - black
    images += black
    return images


def _background(images: Images, setting: Setting, random: Generator) -> Images:
    amplitude = _drawn(setting, images, random)
    images += random.uniform(-amplitude, amplitude, _one_each(images)).astype(np.float32)
    return images


def _noise(images: Images, amplitude: Setting, random: Generator) -> Images:
    if isinstance(amplitude, Sequence):
        images += _drawn(amplitude, images, random) * _noise(np.zeros_like(images), 1, random)
        return images
    # Eight pixels from each 64 random bits: drawing floats would take longer than all else that is done to a batch.
    pixels = images.reshape(-1)
    for part in (pixels[start : start + _IN_CACHE] for start in range(0, len(pixels), _IN_CACHE)):
        noise = random.bit_generator.random_raw(-(-len(part) // 8)).view(np.int8)[: len(part)].astype(np.float32)
        noise += 0.5
        noise *= amplitude / 128
        part += noise
    return images


def _gaussian_noise(images: Images, deviation: Setting, random: Generator) -> Images:
    images += _drawn(deviation, images, random) * random.standard_normal(images.shape, np.float32)
    return images


def _clip(images: Images, bounds: Sequence[Setting], random: Generator) -> Images:
    low, high = (_drawn(bound, images, random) for bound in bounds)
    np.clip(images, low, high, out=images)
    return images


def _blur(images: Images, setting: Setting, random: Generator) -> Images:
    """A Gaussian along the rows and then along the columns, mirrored at the borders."""
    deviation = np.maximum(_drawn(setting, images, random), 1e-3)  # which leaves one tap
    radius = math.ceil(_BLUR_REACH * np.max(setting))
    taps = np.stack([np.exp(-0.5 * (offset / deviation) ** 2) for offset in range(-radius, radius + 1)])
    taps = (taps / taps.sum(axis=0)).astype(np.float32)
    for _ in range(2):
        padded = np.pad(images, [(0, 0)] * (images.ndim - 1) + [(radius, radius)], "symmetric")
        blurred = np.zeros_like(images)
        for start, tap in enumerate(taps):
            blurred += tap * padded[..., start : start + images.shape[-1]]
        images = np.ascontiguousarray(blurred.swapaxes(-1, -2))
    return images


def _jpeg(images: Images, setting: Setting, random: Generator) -> Images:
    """Three channels are a colour picture; any other number are grey ones."""
    height, width = images.shape[-2:]
    if max(height, width) > _JPEG_SIDE:
        raise ArgumentError(f"jpeg: {height} by {width} pixels are too many for that format; set `patch`")
    channels = 3 if images.shape[-3] == 3 else 1
    for example, quality in zip(images, _whole_numbers(setting, len(images), random).tolist(), strict=True):
        for planes in example.reshape(-1, channels, height, width):
            pixels = np.rint(255 * np.nan_to_num(planes).clip(0, 1)).astype(np.uint8)
            picture = Image.fromarray(pixels.transpose(1, 2, 0) if channels == 3 else pixels[0])
            picture.save(file := io.BytesIO(), "JPEG", quality=quality)
            with Image.open(file) as decoded:
                planes[...] = np.atleast_3d(np.asarray(decoded)).transpose(2, 0, 1) / np.float32(255)
    return images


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
    check_memory(frames[:, 0].nbytes * int(count), f"frames: {int(count):,}", "lower it")
    return np.asarray(frames.take(np.arange(int(count)) % frames.shape[1], axis=1))


def _occlude(images: Images, square: Mapping[str, Any], random: Generator) -> Images:
    if (largest := int(np.max(square["size"]))) > min(images.shape[-2:]):
        height, width = images.shape[-2:]
        raise ArgumentError(f"occlude: a square of {largest} does not fit {height} by {width} pixels; lower its size")
    sizes = _whole_numbers(square["size"], len(images), random)
    values = np.broadcast_to(np.ravel(_drawn(square.get("value", 0), images, random)), len(images))
    if (sizes == largest).all():
        return _cover(images, largest, values, square.get("positions"), random)
    for size in np.unique(sizes).tolist():
        chosen = sizes == size
        images[chosen] = _cover(images[chosen], size, values[chosen], square.get("positions"), random)
    return images


def _cover(images: Images, size: int, values: NDArray[Any], places: float | None, random: Generator) -> Images:
    """In a sequence the square moves to one of its eight neighbours each frame, and is reflected (section 9.5.1)."""
    frames = images if images.ndim == 5 else images[:, None]
    count, length = frames.shape[:2]
    room = np.array(images.shape[-2:]) - size + 1
    positions = np.minimum(room, int(places or room.max()))
    direction = _DIRECTIONS[random.integers(len(_DIRECTIONS), size=(count, 1))]
    travelled = random.integers(positions, size=(count, 1, 2)) + direction * np.arange(length)[:, None]
    period = np.maximum(2 * positions - 2, 1)
    corner = (room - positions) // 2 + np.minimum(travelled % period, -travelled % period)
    channels, height, width = frames.shape[2:]
    first = np.arange(count * length) * (channels * height * width) + (corner @ (width, 1)).ravel()
    within = np.arange(channels * height * width).reshape(channels, height, width)[:, :size, :size]
    images.reshape(-1)[first[:, None] + within.ravel()] = values.repeat(length)[:, None]
    return images


_DEGRADATIONS: dict[str, Callable[[Images, Any, Generator], Images]] = {
    "contrast": _contrast,
    "background": _background,
    "noise": _noise,
    "gaussian_noise": _gaussian_noise,
    "blur": _blur,
    "jpeg": _jpeg,
    "clip": _clip,
    "shrink": _shrink,
    "frames": _frames,
    "occlude": _occlude,
}
