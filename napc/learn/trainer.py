"""`napc.train`, which puts the parts together:

spec and settings -> Recipe             config
files and arrays  -> batches            data/
batches           -> steps and a state  rollouts
batch             -> gradient           optimization/, summed over ranks
batch             -> a move             rules/, in place of that where there are no targets
gradient          -> parameters         loop, with optimization/
all that          -> files and a bar    state, files, progress
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from napc.bundle.layout_file import LayoutSource
from napc.driver import Document, compile, network_of
from napc.learn.config import Recipe, read_recipe
from napc.learn.data.feed import open_data
from napc.learn.data.memory import reuse_freed_arrays
from napc.learn.files import Files
from napc.learn.loop import Loop, Result
from napc.learn.optimization.constraints import Constraints, load_start
from napc.learn.optimization.objective import Objective
from napc.learn.optimization.optimizers import OPTIMIZERS
from napc.learn.progress import displayed
from napc.learn.ranks import joined
from napc.learn.rollouts import PooledRollouts, Rollouts
from napc.learn.rules.unsupervised import Unsupervised
from napc.learn.state import State, read_checkpoint
from napc.spec import Network
from napc.spec.network import Precision
from napc_runtime import ArgumentError, Net
from napc_runtime.limits import usable_cores


def train(
    spec: Document | Network,
    inputs: Any = None,
    targets: Any = None,
    *,
    batches: Iterable[Any] | None = None,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    backend: str = "auto",
    constants: Mapping[str, float] | None = None,
    layout: LayoutSource | None = None,
    threads: int | None = None,
    precision: Precision | None = None,
    **settings: Any,
) -> Result:
    """Trains a spec's parameters, and returns the network with the best of them. See docs/training.md.

    `inputs`, `targets` and `settings` are keys of the spec's `train` section, and override it. Data may also be
    arrays; `augment` and `degrade` functions from a `Batch` and a random generator to a batch; and `metric` a
    function from the network to a number that is lower when better. `batches` replaces the data with an iterable
    of (inputs, targets) or (inputs, targets, masks). `out` names the weights file; without it nothing is written.
    """
    with joined() as ranks:
        network = network_of(spec, constants, precision)
        if not network.parameters:
            raise ArgumentError(f"{network.name} has nothing to learn; write `learn` for some weights or biases")
        if backend == "reference":
            raise ArgumentError("the reference backend has no gradients; train with auto, cpu or cuda")
        if batches is not None and any(given is not None for given in (inputs, targets, settings.get("masks"))):
            raise ArgumentError("`batches` replaces inputs, targets and masks; pass one or the other")
        if resume and (out is None or overwrite):
            raise ArgumentError("to resume a run, name its weights file as `out`, and do not ask to overwrite it")
        functions = {key: settings.pop(key) for key in ("augment", "degrade", "metric") if callable(settings.get(key))}
        recipe = read_recipe(network, {"inputs": inputs, "targets": targets, **settings})
        if recipe.rule and ranks.count > 1:
            raise ArgumentError("an unsupervised rule runs in one process; start it without mpirun")
        files = Files(Path(out)) if out is not None and ranks.rank == 0 else None
        resumed = files is not None and files.claim(resume, overwrite)

        threads = max(usable_cores() // ranks.local_count, 1) if threads is None else threads
        build = partial(compile, backend=backend, layout=layout, seed=recipe.seed, threads=threads)
        net = build(network)
        objective = Objective(network, recipe, build, net, ranks)
        xp = objective.xp
        if xp is not np and ranks.local_count > 1:
            xp.cuda.Device(ranks.local_rank % xp.cuda.runtime.getDeviceCount()).use()
        data = open_data(net, recipe, ranks, batches, functions.get("augment"), functions.get("degrade"))
        if recipe.epochs and data.epoch:
            recipe = replace(recipe, updates=math.ceil(recipe.epochs * data.epoch / data.batch))
        metric: Callable[[Net], float] | None = functions.get("metric")
        if not data.validation and not metric and (recipe.patience or recipe.metric != "loss"):
            raise ArgumentError("`patience` and `metric` need a validation set, and there is none; set `validation`")

        rule = Unsupervised(network, recipe, build) if recipe.rule else None
        for learner in rule.learners if rule else ():
            learner.start(net.parameters)

        # Only rank 0 touches the run's files, so the machines need not share a disk.
        state = ranks.from_first(_start(network, net, recipe, files if resumed else None) if ranks.rank == 0 else None)
        assert state is not None
        reuse_freed_arrays()
        with displayed(progress and ranks.rank == 0) as display:
            constraints = Constraints(network, recipe, xp)
            rollouts = (PooledRollouts if recipe.pool else Rollouts)(network, net, recipe, data, objective, ranks)
            on_device = state.converted(xp.asarray)
            loop = Loop(
                net, recipe, data, rollouts, objective, constraints, metric, ranks, files, display, on_device, rule
            )
            return loop.run()


def _start(network: Network, net: Net, recipe: Recipe, resumed: Files | None) -> State:
    memory = OPTIMIZERS[recipe.optimizer].start(recipe)
    if resumed:
        return read_checkpoint(resumed.checkpoint, net, recipe, list(memory))
    load_start(net, recipe)
    vector = Constraints(network, recipe, np).confine(net.parameters.vector.copy())
    return State(vector, vector, {name: np.full_like(vector, value) for name, value in memory.items()})
