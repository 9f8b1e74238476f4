"""What training minimises: the loss as a weighted mean over examples, steps and cells, and the activity prior."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from napc.learn.config import Recipe
from napc.learn.data.batch import Batch
from napc.learn.optimization import prior
from napc.learn.optimization.losses import LOSSES
from napc.learn.optimization.metrics import METRICS, Sums
from napc.learn.ranks import Ranks, to_host
from napc.spec import Network
from napc_runtime import ArgumentError, Net
from napc_runtime.arguments import sizes_of, step_weights_of

_IN_CACHE = 1 << 20  # values; larger temporary arrays cost more in page faults than in arithmetic
_TINY = 1e-30  # divides in place of 0 where everything is masked
_DEFAULT_MEAN_ACTIVITY = 0.1


class Scores(NamedTuple):
    loss: float
    step_losses: NDArray[np.float64]
    metric: float  # NaN if the recipe has none


class _Aim(NamedTuple):
    """An output with what it is compared to, all with a step axis."""

    name: str
    output: Any
    target: Any
    mask: Any  # or None


class Objective:
    def __init__(
        self, network: Network, recipe: Recipe, compile: Callable[[Network], Net], net: Net, ranks: Ranks
    ) -> None:
        self._network, self._recipe, self._net, self._ranks = network, recipe, net, ranks
        self.xp: Any = import_module("cupy") if net.backend == "cuda" else np
        self._prior = recipe.activity if recipe.activity and recipe.activity["strength"] else None
        self._learner = compile(prior.with_means(network, self._prior)) if self._prior else net
        self._compiled = {
            name
            for name, loss in recipe.loss.items()
            if loss == "squared" and recipe.loss_weights.get(name, 1) == 1 and not self._prior
        }
        self._gamma = lru_cache(lambda steps: step_weights_of(recipe.step_weights, steps)[1:])

    def steps(self, batch: Batch) -> int:
        lengths = (array.shape[1] for arrays in batch for array in arrays.values() if array.ndim == 5)
        return self._recipe.steps or next(lengths, self._net.steps)

    def gradient(self, batch: Batch, parameters: Any) -> tuple[Any, Any]:
        """The loss and the gradient over all ranks' batches, on the device. Only the gradient includes the prior."""
        steps = self.steps(batch)
        if batch.masks or not batch.targets.keys() <= self._compiled:
            return self._pulled_back(batch, parameters, steps)
        half_sum, gradients = self._net.loss_and_grad(
            batch.inputs, batch.targets, steps, self._recipe.step_weights, parameters=parameters
        )
        cells = sum(target.size // (steps if target.ndim == 5 else 1) for target in batch.targets.values())
        half_sum, weight = self._ranks.sum(
            np.array([float(half_sum), cells * float(self._gamma(steps).sum())])
        ).tolist()
        vector = self._ranks.sum(gradients.vector)
        vector *= 2 / weight
        return 2 * half_sum / weight, vector

    def _pulled_back(self, batch: Batch, parameters: Any, steps: int) -> tuple[Any, Any]:
        xp, recipe = self.xp, self._recipe
        inputs = {name: xp.asarray(array) for name, array in batch.inputs.items()}
        outputs = self._learner.run(inputs, steps, every_step=True, parameters=parameters)
        aims, gamma = list(self._aims(batch, outputs, steps)), xp.asarray(self._gamma(steps))
        total, weight = self._ranks.sum((self._sums(aims) * gamma).sum(axis=1))
        weight = xp.maximum(weight, _TINY)
        seeds = {}
        for name, output, target, mask in aims:
            factor = (gamma * recipe.loss_weights.get(name, 1) / weight).astype(np.float32).reshape(-1, 1, 1, 1)
            seeds[name] = LOSSES[recipe.loss[name]].slope(output, target, mask)
            seeds[name] *= factor if mask is None else factor * mask
        if self._prior:
            pulls = prior.strengths(self._network, self._prior, batch.targets)
            sums = [outputs[name].sum(axis=(0, 1, 3, 4), dtype=np.float64) for name in pulls]
            *means, count = xp.split(
                self._ranks.sum(xp.concatenate([*sums, xp.full(1, float(batch.size * steps))])),
                np.cumsum([len(pull) for pull in pulls.values()]).tolist(),
            )
            for (name, pull), mean in zip(pulls.items(), means, strict=True):
                slope = xp.asarray(pull) * (mean / count - self._prior.get("mean", _DEFAULT_MEAN_ACTIVITY)) / count
                seeds[name] = xp.broadcast_to(slope.reshape(-1, 1, 1), outputs[name].shape)
        gradients, _ = self._learner.pullback(inputs, seeds, steps, parameters=parameters)
        return total / weight, self._ranks.sum(gradients.vector)

    def scores(self, batches: Sequence[Batch], parameters: Any) -> Scores:
        """Every rank passes all the batches."""
        steps = self.steps(batches[0])
        sums, metric = self._measure(batches, parameters, steps)
        total, weight = sums @ self._gamma(steps)
        return Scores(float(total / max(weight, _TINY)), sums[0] / np.maximum(sums[1], _TINY), metric)

    def step_losses(self, batches: Sequence[Batch], parameters: Any) -> NDArray[np.float64]:
        """At each of twice the trained steps, unless sequences fix their number."""
        still = all(array.ndim == 4 for arrays in batches[0] for array in arrays.values())
        sums, _ = self._measure(batches, parameters, self.steps(batches[0]) * (2 if still else 1))
        return np.asarray(sums[0] / np.maximum(sums[1], _TINY))

    def _measure(self, batches: Sequence[Batch], parameters: Any, steps: int) -> tuple[Sums, float]:
        """The loss's sums, [2, steps], and the metric."""
        metric, sums = METRICS.get(self._recipe.metric), self.xp.zeros((2, steps))
        judged: dict[str, Any] = {}
        if metric is not None:  # the sums of no example, since a rank may get no batch
            for name in batches[0].targets:
                empty = np.zeros((0, self._net.outputs[name]["channels"], 1, 1))
                judged[name] = metric.sums(empty, empty, empty, 1)
        for batch in batches[self._ranks.rank :: self._ranks.count]:
            outputs = self._net.run(batch.inputs, steps, every_step=True, parameters=parameters)
            aims = list(self._aims(batch, outputs, steps))
            sums += self._sums(aims)
            if metric is not None:
                for aim in aims:
                    judged[aim.name] += metric.sums(*self._last_step(aim))
        value = math.nan if metric is None else metric.value([self._ranks.sum(each) for each in judged.values()])
        return to_host(self._ranks.sum(sums)), value

    def _last_step(self, aim: _Aim) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any], float]:
        """What a metric takes."""
        output, target = to_host(aim.output[:, -1]), to_host(aim.target[:, -1])
        weights = np.ones_like(output[:, :1]) if aim.mask is None else to_host(aim.mask[:, -1])
        black, white = self._net.outputs[aim.name]["range"]
        return output, target, weights, 1 if LOSSES[self._recipe.loss[aim.name]].of_probabilities else white - black

    def _aims(self, batch: Batch, outputs: dict[str, Any], steps: int) -> Iterator[_Aim]:
        inputs, targets = ({name: array.shape for name, array in arrays.items()} for arrays in batch[:2])
        sizes_of(self._net.bundle.manifest, inputs, targets, steps, "target")  # NumPy would broadcast a wrong shape

        def stepwise(array: Any) -> Any:
            return self.xp.asarray(array if array.ndim == 5 else array[:, None])

        for name, target in batch.targets.items():
            output, mask = outputs[name], stepwise(batch.masks[name]) if name in batch.masks else None
            if mask is not None:
                channels = 1 if self._recipe.loss[name] == "softmax_cross_entropy" else output.shape[2]
                if (
                    len(mask) != len(output)
                    or mask.shape[1] not in (1, steps)
                    or mask.shape[2] not in (1, channels)
                    or mask.shape[3:] != output.shape[3:]
                ):
                    expected = f"{[len(output), 1, *output.shape[3:]]}"
                    if channels > 1:
                        expected += f", or {channels} channels"
                    raise ArgumentError(f'mask "{name}" has shape {list(batch.masks[name].shape)}; expected {expected}')
            yield _Aim(name, output, stepwise(target), mask)

    def _sums(self, aims: Sequence[_Aim]) -> Any:
        """[2, steps]: the sum of the loss's terms, and how many there are."""
        recipe = self._recipe
        total = 0
        for name, output, target, mask in aims:
            few = max(_IN_CACHE // math.prod(output.shape[1:]) if self.xp is np else len(output), 1)
            for part in (slice(start, start + few) for start in range(0, len(output) or 1, few)):
                masked = None if mask is None else mask[part]
                terms = LOSSES[recipe.loss[name]].terms(output[part], target[part], masked)
                total += self._by_step(terms, masked, recipe.loss_weights.get(name, 1))
        return total

    def _by_step(self, terms: Any, mask: Any, factor: float) -> Any:
        xp, (count, steps, channels, rows, columns) = self.xp, terms.shape
        if mask is None:
            counted = xp.full(steps, float(count * channels * rows * columns))
        else:
            terms *= mask
            counted = mask.sum(axis=(2, 3, 4)).sum(axis=0, dtype=np.float64) * (channels // mask.shape[2])
        # Each example's cells in float32, which is quick, and the long sum over examples in float64.
        summed = terms.sum(axis=(2, 3, 4)).sum(axis=0, dtype=np.float64)
        return xp.stack([factor * summed, xp.broadcast_to(counted, (steps,))])
