"""From a gradient to a move, on flat NumPy or CuPy vectors: NumPy's functions hand over to CuPy's."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from napc.learn.config import Recipe

Memory = dict[str, Any]  # vectors laid out like the parameters
Split = Callable[[Any], Mapping[str, Any]]  # from such a vector to views of it, by parameter

_SQUARES_KEPT, _EPSILON = 0.999, 1e-8  # Adam's beta 2 and epsilon
_FASTER, _SLOWER = 1.2, 0.5  # RPROP's eta+ and eta-
_ADAM_MOVE = 0.2  # the usual root mean square of Adam's moves over its rate, which Muon's are given too
_WEAKEST = 1e-8  # of a matrix's squared singular values, beside the largest; smaller ones are rounding
_WARMUP, _DROP = 200, 0.1
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "constant": lambda progress: 1,
}


class Optimizer(NamedTuple):
    start: Callable[[Recipe], dict[str, float]]  # what each vector of its memory is filled with
    move: Callable[[Memory, Any, Recipe, float, int, Split], Any]  # given the gradient, the rate and the update, from 1


def rate_at(recipe: Recipe, update: int, progress: float) -> float:
    """For this update, counted from 1, when that part of the run is done."""
    warmup = recipe.warmup or min(_WARMUP, (recipe.updates or 10 * _WARMUP) // 10 + 1)
    drops = sum(update > drop for drop in recipe.rate_drops)
    return recipe.rate * _DROP**drops * min(update / warmup, 1) * _SCHEDULES[recipe.schedule](progress)


def _momentum(memory: Memory, gradient: Any, recipe: Recipe, rate: float, update: int, split: Split) -> Any:
    """Equation 6.7."""
    memory["move"] = recipe.momentum * memory["move"] - rate * gradient
    return memory["move"]


def _rprop(memory: Memory, gradient: Any, recipe: Recipe, rate: float, update: int, split: Split) -> Any:
    """Equations 6.9 and 6.10 (iRprop-). It multiplies signs, because a product of small gradients would be 0."""
    sign, step = np.sign(gradient), memory["step"]
    agreement = sign * memory["sign"]
    reversed_ = agreement < 0
    step *= 1 + np.float32(_FASTER - 1) * (agreement > 0) + np.float32(_SLOWER - 1) * reversed_
    step.clip(*recipe.step_range, out=step)
    memory["sign"] = sign * ~reversed_
    return -step * memory["sign"]


def _adam(memory: Memory, gradient: Any, recipe: Recipe, rate: float, update: int, split: Split) -> Any:
    """Its two averages are kept as decaying sums, which saves passes; the scalars below turn them into means."""
    gradients, squares = memory["gradients"], memory["squares"]
    gradients *= recipe.momentum
    gradients += gradient
    squares *= _SQUARES_KEPT
    squares += gradient * gradient
    to_mean = (1 - recipe.momentum) / (1 - recipe.momentum**update)
    to_root_mean = math.sqrt((1 - _SQUARES_KEPT) / (1 - _SQUARES_KEPT**update))
    move = np.sqrt(squares)
    move += _EPSILON / to_root_mean
    np.divide(gradients, move, out=move)
    move *= -rate * to_mean / to_root_mean
    return move


def _muon(memory: Memory, gradient: Any, recipe: Recipe, rate: float, update: int, split: Split) -> Any:
    """Weights, as a matrix from taps to channels, move equally far along all singular vectors of their gradient with
    Nesterov's momentum. Other parameters follow Adam."""
    move = _adam(memory, gradient, recipe, rate, update, split)
    directions = split(recipe.momentum * memory["gradients"] + gradient)
    for name, part in split(move).items():
        if name.endswith(".weights"):
            matrix = directions[name].reshape(-1, math.prod(part.shape[-3:]))
            if min(matrix.shape) > 1:
                part[...] = -rate * _ADAM_MOVE * math.sqrt(max(matrix.shape)) * _orthogonal(matrix).reshape(part.shape)
    return move


def _orthogonal(matrix: Any) -> Any:
    """U V' of its singular value decomposition."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonal(matrix.T).T
    matrix = matrix.astype(np.float64)
    squares, vectors = np.linalg.eigh(matrix @ matrix.T)
    scaled = vectors / np.sqrt(abs(squares) + _WEAKEST * squares[-1] + np.finfo(np.float64).tiny)
    return scaled @ vectors.T @ matrix


OPTIMIZERS = {
    "adam": Optimizer(lambda recipe: {"gradients": 0, "squares": 0}, _adam),
    "muon": Optimizer(lambda recipe: {"gradients": 0, "squares": 0}, _muon),
    "momentum": Optimizer(lambda recipe: {"move": 0}, _momentum),
    "rprop": Optimizer(lambda recipe: {"sign": 0, "step": recipe.rate}, _rprop),
    "rule": Optimizer(lambda recipe: {}, lambda memory, gradient, recipe, rate, update, split: -gradient),
}
