"""Synthetic clips: a camera pans over one photograph, while discs cut from others drift in front of it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

_FINE = 2  # a photograph's pixels along one of a frame
_PAN, _DRIFT = 0.5, 1.5  # the highest speeds along each axis, in pixels a frame
_DISCS, _DIAMETERS = 2, (0.2, 0.4)  # of the frame's side


def clips(photos: Sequence[Path], count: int, frames: int, side: int, seed: int) -> NDArray[np.uint8]:
    """[count, frames, 3, side, side]"""
    random, pictures = np.random.default_rng(seed), []
    for path in photos:
        with Image.open(path) as picture:
            pictures.append(picture.convert("RGB"))
    return np.stack([_clip(pictures, frames, side, random) for _ in range(count)])


def _clip(pictures: Sequence[Image.Image], frames: int, side: int, random: np.random.Generator) -> NDArray[np.uint8]:
    span = _FINE * side
    scene = pictures[random.integers(len(pictures))]
    corners = _path(np.subtract(scene.size, span), _FINE * _PAN, frames, random)
    discs = []
    for _ in range(_DISCS):
        source, diameter = pictures[random.integers(len(pictures))], round(span * random.uniform(*_DIAMETERS))
        left, top = random.integers(np.subtract(source.size, diameter))
        mask = Image.new("L", (diameter, diameter))
        ImageDraw.Draw(mask).ellipse((0, 0, diameter - 1, diameter - 1), 255)
        places = _path(np.full(2, span - diameter), _FINE * _DRIFT, frames, random)
        discs.append((source.crop((left, top, left + diameter, top + diameter)), mask, places))
    clip = []
    for frame, (left, top) in enumerate(corners):
        view = scene.resize((span, span), Image.Resampling.BICUBIC, (left, top, left + span, top + span))
        for disc, mask, places in discs:
            view.paste(disc, tuple(round(value) for value in places[frame]), mask)
        clip.append(np.asarray(view.reduce(_FINE)).transpose(2, 0, 1))
    return np.stack(clip)


def _path(room: NDArray[np.int64], speed: float, frames: int, random: np.random.Generator) -> NDArray[np.float64]:
    """[frames, 2]: a straight line at a random velocity, reflected so that it stays between 0 and `room`."""
    travelled = random.uniform(0, room) + random.uniform(-speed, speed, 2) * np.arange(frames)[:, None]
    return np.abs((travelled + room) % (2 * room) - room)
