"""What training minimises: the loss as a weighted mean over examples, steps and cells, and the activity prior."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from napc.learn.randomness import Purpose, feature_seed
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


class Call(NamedTuple):
    """What one update asks of the network, beside its batch."""

    steps: int
    seed: int | None  # of the random features
    state: Mapping[str, Any] | None  # in place of the initial activities
    return_state: bool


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
        self._gamma = lru_cache(lambda steps: step_weights_of(recipe.weights_of(steps), steps)[1:])

    def steps(self, batch: Batch) -> int:
        """Of a range, the most."""
        return self._recipe.steps or batch.length or self._net.steps

    def gradient(self, batch: Batch, call: Call, parameters: Any) -> tuple[Any, Any, Mapping[str, Any]]:
        """The loss and the gradient over all ranks' batches, on the device, and if asked for this rank's last state.

        Only the gradient includes the prior.
        """
        if batch.masks or not batch.targets.keys() <= self._compiled:
            return self._pulled_back(batch, call, parameters)
        steps, options = call.steps, _options(call, parameters)
        half_sum, gradients, *last = self._net.loss_and_grad(
            batch.inputs, batch.targets, steps, self._recipe.weights_of(steps), **options
        )
        cells = sum(target.size // (steps if target.ndim == 5 else 1) for target in batch.targets.values())
        half_sum, weight = self._ranks.sum(
            np.array([float(half_sum), cells * float(self._gamma(steps).sum())])
        ).tolist()
        vector = self._ranks.sum(gradients.vector)
        vector *= 2 / weight
        return 2 * half_sum / weight, vector, last[0] if last else {}

    def _pulled_back(self, batch: Batch, call: Call, parameters: Any) -> tuple[Any, Any, Mapping[str, Any]]:
        xp, recipe, steps = self.xp, self._recipe, call.steps
        inputs = {name: xp.asarray(array) for name, array in batch.inputs.items()}
        outputs, last = _run(self._learner, inputs, call, parameters)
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
        gradients, *_ = self._learner.pullback(
            inputs, seeds, steps, state=call.state, seed=call.seed, parameters=parameters
        )
        return total / weight, self._ranks.sum(gradients.vector), last

    def state_losses(self, batch: Batch, state: Mapping[str, NDArray[Any]]) -> NDArray[np.float64]:
        """Each example's, over the outputs that the state holds. On the host."""
        losses = np.zeros(batch.size)
        for name, target in batch.targets.items():
            if (source := self._network.outputs[name]).feature not in state:
                continue
            mask = _last_frame(batch.masks[name]) if name in batch.masks else None
            output = state[source.feature][:, None, source.start : source.stop]
            if (target := _last_frame(target)).shape != output.shape:
                continue  # the call says what is wrong
            terms = LOSSES[self._recipe.loss[name]].terms(output, target, mask)
            counted = terms if mask is None else terms * mask
            losses += self._recipe.loss_weights.get(name, 1) * counted.sum(axis=(1, 2, 3, 4))
        return losses

    def scores(self, batches: Sequence[Batch], parameters: Any) -> Scores:
        """Every rank passes all the batches."""
        steps = self.steps(batches[0])
        sums, metric = self._measure(batches, parameters, steps)
        total, weight = sums @ self._gamma(steps)
        return Scores(float(total / max(weight, _TINY)), sums[0] / np.maximum(sums[1], _TINY), metric)

    def step_losses(self, batches: Sequence[Batch], parameters: Any) -> NDArray[np.float64]:
        """At each of twice the trained steps, unless sequences fix their number."""
        sums, _ = self._measure(batches, parameters, self.steps(batches[0]) * (1 if batches[0].length else 2))
        return np.asarray(sums[0] / np.maximum(sums[1], _TINY))

    def _measure(self, batches: Sequence[Batch], parameters: Any, steps: int) -> tuple[Sums, float]:
        """The loss's sums, [2, steps], and the metric."""
        metric, sums = METRICS.get(self._recipe.metric), self.xp.zeros((2, steps))
        judged: dict[str, Any] = {}
        if metric is not None:  # the sums of no example, since a rank may get no batch
            for name in batches[0].targets:
                empty = np.zeros((0, self._net.outputs[name]["channels"], 1, 1))
                judged[name] = metric.sums(empty, empty, empty, 1)
        for aims in self._held_out_aims(batches, parameters, steps):
            sums += self._sums(aims)
            if metric is not None:
                for aim in aims:
                    judged[aim.name] += metric.sums(*self._last_step(aim))
        value = math.nan if metric is None else metric.value([self._ranks.sum(each) for each in judged.values()])
        return to_host(self._ranks.sum(sums)), value

    def _held_out_aims(self, batches: Sequence[Batch], parameters: Any, steps: int) -> Iterator[list[_Aim]]:
        """Of each piece of this rank's batches. Random features draw the same numbers in every validation."""
        for number in range(self._ranks.rank, len(batches), self._ranks.count):
            pieces, state = batches[number].pieces(steps), None
            for count, piece in enumerate(pieces):
                seed = feature_seed(self._recipe.seed, Purpose.HELD_OUT_FEATURES, number, count)
                outputs, state = _run(self._net, piece.inputs, Call(steps, seed, state, len(pieces) > 1), parameters)
                yield list(self._aims(piece, outputs, steps))

    def _last_step(self, aim: _Aim) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any], float]:
        """What a metric takes."""
        output, target = to_host(aim.output[:, -1]), to_host(aim.target[:, -1])
        weights = np.ones_like(output[:, :1]) if aim.mask is None else to_host(aim.mask[:, -1])
        black, white = self._net.outputs[aim.name]["range"]
        return output, target, weights, 1 if LOSSES[self._recipe.loss[aim.name]].of_probabilities else white - black

    def _aims(self, batch: Batch, outputs: dict[str, Any], steps: int) -> Iterator[_Aim]:
        inputs, targets = ({name: array.shape for name, array in arrays.items()} for arrays in batch[:2])
        sizes_of(self._net.bundle.manifest, inputs, steps, targets=targets)  # NumPy would broadcast a wrong shape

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


def _options(call: Call, parameters: Any) -> dict[str, Any]:
    return {"state": call.state, "return_state": call.return_state, "seed": call.seed, "parameters": parameters}


def _run(net: Net, inputs: Mapping[str, Any], call: Call, parameters: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The outputs at every step, and the last state if it is asked for."""
    results = net.run(inputs, call.steps, True, **_options(call, parameters))
    outputs, state = results if call.return_state else (results, {})
    return outputs, state


def _last_frame(array: Any) -> NDArray[Any]:
    return to_host(array[:, -1:] if array.ndim == 5 else array[:, None])
