"""The training recipe: a spec's `train` section with a caller's settings over it, checked against the network."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from napc.spec.document import from_mapping
from napc.spec.errors import Place, Report, quoted, suggest
from napc.spec.network import Network, Pair
from napc.spec.schema import SCHEMA, check_schema

ROLES = ("inputs", "targets", "masks")
LIMITS = ("updates", "epochs", "minutes")
_DEFAULT_UPDATES = 10_000
_MOST_STEPS = 1_000_000
_LARGEST = 10**15  # of any setting, so that counts stay exact as floats and fit NumPy's integers
_KEYS = SCHEMA["definitions"]["train"]["properties"]
# The keys that each optimizer reads, with its own defaults.
_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "adam": {"rate": 0.01, "momentum": 0.9, "clip": None, "schedule": "cosine", "warmup": None, "rate_drops": ()},
    "muon": {"rate": 0.01, "momentum": 0.9, "clip": None, "schedule": "cosine", "warmup": None, "rate_drops": ()},
    "momentum": {"rate": 1.0, "momentum": 0.9, "clip": None, "schedule": "cosine", "warmup": None, "rate_drops": ()},
    "rprop": {"rate": 0.01, "step_range": (1e-6, 1.0), "batch": 128, "final_batch": 1024, "renew": 0.1},
    "rule": {"rate": 1.0, "schedule": "cosine"},  # an unsupervised rule makes the moves itself
}
_TUNING = ("rate", "momentum", "clip", "schedule", "warmup", "rate_drops", "step_range")
_SUPERVISED = (
    *("targets", "masks", "validation", "metric", "patience"),
    *("optimizer", "loss", "loss_weights", "step_weights", "weight_decay", "activity"),
    *("pool", "unit_gradients", "centre", "margin", "premultiply"),
)
_POOL_CHECKPOINT_SECONDS = 60  # a pool's states can be hundreds of megabytes


class Pool(NamedTuple):
    size: int
    restart: int = 1
    damage: int = 0


@dataclass(frozen=True)
class Recipe:
    """docs/training.md explains each key. Whatever can be given by name is held by name."""

    data: Mapping[str, Mapping[str, Any]]  # by role, then by name: a path or arrays
    optimizer: str
    rate: float
    rule: Mapping[str, Mapping[str, Any]] | None = None  # one name, with its settings
    validation: float | Mapping[str, Mapping[str, Any]] | None = None  # as a mapping, like `data`
    patch: Pair | None = None
    frames: int | None = None
    centre: Mapping[str, Sequence[float]] = field(default_factory=dict)
    margin: int | None = None
    premultiply: bool = False
    degrade: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    augment: Sequence[str] = ()
    loss: Mapping[str, str] = field(default_factory=dict)
    loss_weights: Mapping[str, float] = field(default_factory=dict)
    steps: int | None = None  # of a range, the most
    fewest_steps: int | None = None
    pool: Pool | None = None
    step_weights: str | Sequence[float] | Mapping[str, float] = "linear"  # a mapping is by step, or "last"
    weight_decay: float = 0
    activity: Mapping[str, Any] | None = None
    momentum: float = 0
    clip: float | None = 0  # None follows the recent norms
    schedule: str = "constant"
    warmup: int | None = 1  # None depends on the length of the run
    rate_drops: Sequence[int] = ()
    unit_gradients: bool = False
    step_range: Sequence[float] = ()
    batch: int = 32
    final_batch: int | None = None
    renew: float = 1
    weights: Any = None  # a path, a shipped name, or arrays by name
    take: Sequence[str] = ()
    freeze: Sequence[str] = ()
    updates: int | None = None
    epochs: float | None = None
    minutes: float | None = None
    patience: int | None = None
    metric: str = "loss"
    validate_every: int | None = None
    checkpoint_every: float = 10
    seed: int = 0

    def weights_of(self, steps: int) -> str | Sequence[float]:
        """The step weights of a run of that length, as the runtime takes them."""
        if not isinstance(self.step_weights, Mapping):
            return self.step_weights
        weights = [self.step_weights.get(str(step), 0) for step in range(1, steps + 1)]
        weights[-1] += self.step_weights.get("last", 0)
        return weights

    def shrinking(self, name: str) -> int:
        """By how much the degradations shorten the sides of this input."""
        return int(prod(step.get("shrink", 1) for step in self.degrade.get(name, ())))


def check_train(network: Network) -> None:
    """Raises `SpecError` if the `train` section does not fit the network. It opens no data."""
    read_recipe(network, {})


def read_recipe(network: Network, settings: Mapping[str, Any]) -> Recipe:
    """`settings` have the section's keys. Their data and weights may also be arrays, and None means not given."""
    given = {key: value for key, value in settings.items() if value is not None}
    if isinstance(given.get("validation"), tuple):
        given["validation"] = dict(zip(ROLES, given["validation"], strict=False))
    if isinstance(by_step := given.get("step_weights"), Mapping):
        given["step_weights"] = {str(step): weight for step, weight in by_step.items()}
    bulky = [*ROLES, "weights"]
    if isinstance(given.get("validation"), Mapping):
        bulky.append("validation")
    report = Report()
    root = from_mapping({"train": {k: v for k, v in given.items() if k not in bulky}}, report)["train"]
    check_schema(root, "train")
    if report.errors:
        raise report.error()

    written = _inherited(network, given) | given | root.plain()
    places = {keys: place for keys, place in network.train_places.items() if keys[0] not in given}
    recipe = _recipe(network, written)
    for key, message in _faults(network, recipe, written):
        report.add(places.get((key,), Place(f"train.{key}")), message)
    if report.errors:
        raise report.error()
    return recipe


def matching(patterns: Iterable[str], names: Iterable[str]) -> list[str]:
    """A pattern matches a dotted name, or its first parts: `edges` stands for everything in that layer."""
    globs = [glob for pattern in patterns for glob in (pattern, f"{pattern}.*")]
    return [name for name in names if any(fnmatchcase(name, glob) for glob in globs)]


def by_name(value: Any, names: Iterable[str]) -> dict[str, Any]:
    """A value that is not given by name is for the first name."""
    if value is None:
        return {}
    return dict(value) if isinstance(value, Mapping) else {next(iter(names), ""): value}


def _inherited(network: Network, given: Mapping[str, Any]) -> dict[str, Any]:
    """What still holds of the spec's section, with its paths taken from the spec's folder."""
    section = dict(network.train)
    stale = [*LIMITS] if given.keys() & set(LIMITS) else []
    if "rule" in given and "rule" not in section:
        stale += [*_SUPERVISED, *_TUNING]
    elif "rule" in section and "optimizer" in given:
        stale += ["rule", *_TUNING]
    elif given.get("optimizer", (own := section.get("optimizer", "adam"))) != own:
        stale += _TUNING
    section = {key: value for key, value in section.items() if key not in stale}
    place = next(iter(network.train_places.values()), Place(""))
    folder = Path(place.name).parent if place.line else Path()

    def rooted(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: rooted(item) for key, item in value.items()}
        return str(folder / os.path.expanduser(value)) if isinstance(value, str) else value  # noqa: PTH111

    paths = [*ROLES, "validation"]
    if Path(section.get("weights", "")).suffix:  # a file, and not a shipped name
        paths.append("weights")
    return {key: rooted(value) if key in paths else value for key, value in section.items()}


def _recipe(network: Network, written: Mapping[str, Any]) -> Recipe:
    trained = by_name(written.get("targets"), network.outputs)

    def data(section: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        targets = by_name(section.get("targets"), trained or network.outputs)
        masks = by_name(section.get("masks"), targets or network.outputs)
        return {"inputs": by_name(section.get("inputs"), network.inputs), "targets": targets, "masks": masks}

    optimizer = written.get("optimizer", "rule" if "rule" in written else "adam")
    values = {"optimizer": optimizer, **_OPTIMIZERS[optimizer], **{k: v for k, v in written.items() if k not in ROLES}}
    if rule := written.get("rule"):
        values |= {"rule": {rule: {}} if isinstance(rule, str) else rule, "validation": 0}
    for key, value in written.items():
        if _KEYS[key].get("$ref", "").endswith("natural") or key in ("seed", "margin"):
            values[key] = int(value)  # the schema lets 64.0 pass for 64
    if not written.keys() & set(LIMITS):
        values["updates"] = _DEFAULT_UPDATES
    if isinstance(validation := written.get("validation"), Mapping):
        values["validation"] = data(validation)
    if patch := written.get("patch"):
        values["patch"] = tuple(map(int, patch if isinstance(patch, list) else [patch, patch]))
    if steps := written.get("steps"):
        fewest, most = int(min(_numbers(steps))), int(max(_numbers(steps)))
        values |= {"steps": most, "fewest_steps": fewest if fewest < most else None}
    if pool := written.get("pool"):
        values["pool"] = Pool(**{key: int(value) for key, value in pool.items()})
        values.setdefault("checkpoint_every", _POOL_CHECKPOINT_SECONDS)
    given = by_name(written.get("inputs"), network.inputs)
    values["centre"] = {name: cell for name, cell in written.get("centre", {}).items() if name not in given}
    loss = written.get("loss", "squared")
    values["loss"] = dict.fromkeys(network.outputs, "squared") | (
        loss if isinstance(loss, dict) else dict.fromkeys(network.outputs, loss)
    )
    values["degrade"] = by_name(written.get("degrade") or None, network.inputs)
    return Recipe(data(written), **values)


def _numbers(value: Any) -> Iterator[float]:
    if isinstance(value, int | float):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _numbers(item)


def _faults(network: Network, recipe: Recipe, written: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each with the key that it is about."""

    def unknown(key: str, kind: str, names: Iterable[str], known: Iterable[str]) -> Iterator[tuple[str, str]]:
        choices = list(known)
        for name in dict.fromkeys(names):
            if name not in choices:
                yield key, f"there is no {kind} {quoted(str(name))}; {suggest(str(name), choices)}"

    def unmatched(key: str, kind: str, patterns: Iterable[str], known: Iterable[str]) -> Iterator[tuple[str, str]]:
        names = list(known)
        for pattern in patterns:
            if not matching([pattern], names):
                stems = dict.fromkeys(name.rsplit(".", cut)[0] for name in names for cut in (3, 2, 1, 0))
                yield key, f"{quoted(pattern)} matches no {kind}; {suggest(pattern, stems)}"

    for key, value in written.items():
        most = _MOST_STEPS if key == "steps" else _LARGEST
        if key not in (*ROLES, "weights", "validation", "seed") and any(abs(n) > most for n in _numbers(value)):
            yield key, f"this is beyond the limit of {most:,}; lower it"
    if "rule" in written:
        yield from unknown("rule", "rule", recipe.rule or [""], SCHEMA["definitions"]["rule"]["properties"])
        for key in written.keys() & set(_SUPERVISED):
            yield key, f'an unsupervised rule has no use for "{key}"; remove it, or remove `rule`'
    if isinstance(recipe.validation, Mapping):
        yield from unknown("validation", "key", written["validation"], ROLES)
        trained = recipe.data["targets"] or network.outputs  # `batches` may bring any
        for name in recipe.validation["targets"]:
            if name in network.outputs and name not in trained:
                yield "validation", f'output "{name}" has a target for validation but none for training; remove it'
    elif recipe.validation and recipe.validation > 1 and recipe.validation % 1:
        yield "validation", f"{recipe.validation} is neither a share below 1 nor a whole number of examples"
    for role in ROLES:
        kind, known = ("input", network.inputs) if role == "inputs" else ("output", network.outputs)
        yield from unknown(role, kind, recipe.data[role], known)
        if isinstance(recipe.validation, Mapping):
            yield from unknown("validation", kind, recipe.validation[role], known)
    yield from unknown("degrade", "input", recipe.degrade, network.inputs)
    yield from unknown("centre", "input", recipe.centre, network.inputs)
    yield from unknown("loss", "output", recipe.loss, network.outputs)
    yield from unknown("loss", "loss", recipe.loss.values(), _KEYS["loss"]["examples"])
    yield from unknown("loss_weights", "output", recipe.loss_weights, network.outputs)
    for name, source in network.outputs.items():
        if recipe.loss[name] == "softmax_cross_entropy" and source.stop - source.start == 1:
            yield "loss", f'output "{name}" has one channel, so its softmax is always 1; use cross_entropy for it'

    if isinstance(recipe.step_weights, str):
        yield from unknown("step_weights", "step weighting", [recipe.step_weights], _KEYS["step_weights"]["examples"])
    elif not any(recipe.weights_of(recipe.fewest_steps or recipe.steps or network.steps)):
        yield "step_weights", "no step counts; give at least one a weight above 0"
    elif isinstance(recipe.step_weights, Mapping):
        for key in recipe.step_weights:
            if not re.fullmatch("[1-9][0-9]*|last", key):
                yield "step_weights", f"{quoted(key)} is not a step; use a number from 1, or last"
    elif recipe.fewest_steps:
        yield "step_weights", "a list fits one number of steps, and `steps` is a range; write as in {4: 0.1, last: 1}"
    elif recipe.steps not in (None, count := len(recipe.step_weights)):
        yield "step_weights", f"there are {count} weights for {recipe.steps} steps; give one for each"

    yield from unmatched("take", "parameter", recipe.take, network.parameters)
    yield from unmatched("freeze", "parameter", recipe.freeze, network.parameters)
    yield from unmatched("activity", "computed feature", (recipe.activity or {}).get("features", ()), network.order)
    if network.parameters and len(matching(recipe.freeze, network.parameters)) == len(network.parameters):
        yield "freeze", "this freezes every parameter; leave some to train"

    for key in _TUNING:
        if key in written and key not in _OPTIMIZERS[recipe.optimizer]:
            mover = "an unsupervised rule" if recipe.optimizer == "rule" else f"the optimizer {recipe.optimizer}"
            yield key, f'{mover} has no "{key}"; remove it'
    if recipe.step_range and not 0 < recipe.step_range[0] <= recipe.step_range[1]:
        yield "step_range", "the smallest step comes first, and is above 0; for example, [1e-6, 1]"
    if "final_batch" in written and written["final_batch"] < recipe.batch:
        yield "final_batch", f"the batch starts at {recipe.batch} and can only grow; raise this or lower `batch`"
    if recipe.updates and recipe.epochs:
        yield "epochs", "both `updates` and `epochs` set the length of the run; keep one"
    if recipe.patch and network.tied and recipe.patch != network.size:
        yield "patch", f"a global layer ties the network to {list(network.size)}; use that, or remove `patch`"
    for step in (step for steps in recipe.degrade.values() for step in steps):
        if "clip" in step and max(_numbers(step["clip"][0])) > min(_numbers(step["clip"][1])):
            yield "degrade", "`clip` takes the lower bound first; for example, [0, 1]"
    yield from _rollout_faults(network, recipe, written)


def _rollout_faults(network: Network, recipe: Recipe, written: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, cell in recipe.centre.items():
        if name in network.inputs and len(cell) != (count := network.inputs[name].count):
            yield "centre", f'input "{name}" has {count} channels, and here are {len(cell)} values; give one for each'
    if recipe.margin is not None and 2 * recipe.margin >= min(canvas := recipe.patch or network.size):
        yield "margin", f"this leaves no room on a canvas of {list(canvas)}; lower it"
    if recipe.frames and recipe.fewest_steps:
        yield "steps", "the steps of a clip are its frames, so they cannot be a range; give one number"
    elif recipe.frames and recipe.steps and recipe.frames % recipe.steps:
        yield "frames", f"a crop is trained in pieces of {recipe.steps} steps; use a multiple of that"
    if recipe.pool is None:
        return
    from napc.ir.lower import carried  # late, so that checking most specs loads the front end alone

    if recipe.pool.size < recipe.batch:
        yield "pool", f"a batch takes {recipe.batch} states, and the pool has {recipe.pool.size}; raise its `size`"
    if recipe.pool.restart + recipe.pool.damage > recipe.batch:
        yield "pool", f"`restart` and `damage` take more than the {recipe.batch} states of a batch; lower them"
    for key in written.keys() & {"final_batch", "renew"}:
        yield key, f'a pool decides what is in each batch, so it has no use for "{key}"; remove it'
    if not (states := carried(network)):
        yield "pool", "no feature is read a step later, so the network has no state to keep; remove `pool`"
    for feature in states:
        if not isinstance(feature.initial, str) and feature.initial.parameter:
            yield "pool", f'a pool gives no gradient to the `initial` of "{feature.name}"; make that a fixed value'
        if feature.random or (isinstance(feature.initial, str) and network.features[feature.initial].random):
            yield "pool", f'a pool cannot restart "{feature.name}", which starts at random; start it from an input'
