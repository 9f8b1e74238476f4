"""All that a run has reached, and the checkpoint file that holds it."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from napc.learn.config import LIMITS, Recipe
from napc.learn.ranks import to_host
from napc_runtime import ArgumentError, BundleError, Net
from napc_runtime.parameters import Parameters, read_weights, write_weights

FORMAT = 1
# A resumed run may differ in these. Any other change would leave the stored losses or moves without meaning.
_MAY_CHANGE = {*LIMITS, "data", "weights", "take", "rate", "clip", "patience", "validate_every", "checkpoint_every"}
_VECTORS = ("parameters", "best_parameters")
_ARRAYS = (*_VECTORS, "memory", "history", "carried")


class Record(NamedTuple):
    """One validation, and one row of the log. What was not measured is NaN."""

    update: int
    examples: int  # that have gone into gradients
    seconds: float
    rate: float
    loss: float  # the mean over the training batches since the record before
    validation_loss: float
    last_step_loss: float
    metric: float


@dataclass
class State:
    parameters: Any
    best_parameters: Any
    memory: dict[str, Any]  # the optimizer's
    update: int = 0
    examples: int = 0
    seconds: float = 0
    span: tuple[int, int] = (0, 0)  # where the feed stands
    usual_norm: float = 0  # of the gradient
    loss_sum: float = 0  # since the last record
    history: tuple[Record, ...] = ()
    best: int = 0  # in the history
    course: str = ""  # the settings that a resumed run may change, and then goes another way
    carried: dict[str, Any] = field(default_factory=dict)  # from one rollout to the next, on the host

    def converted(self, convert: Callable[[Any], Any]) -> State:
        """With its vectors on another device."""
        vectors = {name: convert(getattr(self, name)) for name in _VECTORS}
        return replace(self, **vectors, memory={name: convert(vector) for name, vector in self.memory.items()})


def write_checkpoint(path: Path, state: State, net: Net, recipe: Recipe) -> None:
    host = state.converted(to_host)
    vectors = {name: getattr(host, name) for name in _VECTORS} | host.memory
    arrays = {
        f"{kind}/{name}": a for kind, vector in vectors.items() for name, a in net.parameters.split(vector).items()
    }
    arrays |= {f"carried/{name}": array for name, array in state.carried.items()}
    scalars = {f.name: getattr(state, f.name) for f in fields(state) if f.name not in _ARRAYS}
    metadata = {"napc_checkpoint": str(FORMAT), "state": json.dumps(scalars), "recipe": json.dumps(_settings(recipe))}
    write_weights(path, arrays | {"history": np.array(state.history, np.float64)}, metadata | {"network": net.name})


def read_checkpoint(path: Path, net: Net, recipe: Recipe, memory: list[str]) -> State:
    arrays, metadata = read_weights(path)
    if "napc_checkpoint" not in metadata:
        raise BundleError(f"{path} is not a checkpoint; to start from weights, pass them as --weights")

    def kind_of(kind: str) -> dict[str, Any]:
        return {name.partition("/")[2]: a for name, a in arrays.items() if name.startswith(f"{kind}/")}

    try:
        if (found := int(metadata["napc_checkpoint"])) > FORMAT:
            raise BundleError(f"{path} has checkpoint format {found}, and this napc reads up to {FORMAT}; upgrade napc")
        scalars, before = json.loads(metadata["state"]), json.loads(metadata["recipe"])
        history = tuple(Record(int(row[0]), int(row[1]), *row[2:]) for row in arrays["history"].tolist())
        state = State(
            None, None, {}, **scalars | {"span": tuple(scalars["span"])}, history=history, carried=kind_of("carried")
        )
        _check_scalars(state, before)
    except BundleError:
        raise
    except (IndexError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise BundleError(f"{path} is damaged ({error!r}); start again from the best weights, with --weights") from None

    def vector(kind: str) -> Any:
        parameters = Parameters(net.bundle.manifest["parameters"])
        try:
            parameters.load(kind_of(kind))
        except BundleError as error:
            raise BundleError(f"cannot resume from {path}: {error}") from None
        return parameters.vector

    state.parameters, state.best_parameters = map(vector, _VECTORS)
    unset = _settings(Recipe({}, recipe.optimizer, recipe.rate))  # for keys that are newer than the checkpoint
    for key, now in _settings(recipe).items():
        if (then := before.get(key, unset[key])) != now:
            raise ArgumentError(
                f"{path} was trained with {key}: {json.dumps(then)}, not {json.dumps(now)}; "
                "resume with the same settings, or start a new run from its weights with --weights"
            )
    return replace(state, memory={kind: vector(kind) for kind in memory})


def _check_scalars(state: State, settings: Any) -> None:
    start, stop = state.span
    counts, amounts = (state.update, state.examples, state.best, start, stop), (state.seconds, state.usual_norm)
    if not all(type(count) is int and 0 <= count < 2**62 for count in counts):
        raise ValueError("a count is not a whole number")
    if not all(map(math.isfinite, (*amounts, state.loss_sum))) or not isinstance(settings, dict):
        raise ValueError("a number is not finite, or the recipe is no mapping")
    if start > stop or state.best >= len(state.history) or state.history[-1].update > state.update:
        raise ValueError("its counts contradict each other")
    clip, examples = state.carried.get("clip", np.zeros(2)), state.carried.get("examples", np.zeros(0))
    if clip.shape != (2,) or not (0 <= clip[0] < 2**53 and 0 <= clip[1] <= 1):
        raise ValueError("its place in a clip is impossible")
    if not ((examples >= -1) & (examples < 2**53)).all():
        raise ValueError("its pool has impossible examples")


def _settings(recipe: Recipe) -> dict[str, Any]:
    """As they come back from JSON."""
    settings = {f.name: getattr(recipe, f.name) for f in fields(recipe) if f.name not in _MAY_CHANGE}
    if isinstance(recipe.validation, dict):
        settings["validation"] = "data of its own"
    return dict(json.loads(json.dumps(settings)))
