"""What is timed: a PyTorch model, the sizes of a call, and synthetic inputs."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from napc.bench.timing import BenchmarkError
from napc.bench.workload import LOSS, Floats
from napc.spec.network import Pair


class Model(nn.Module):
    """A recurrent model is one step. `forward` returns a tensor for each of `outputs`, or the only one by itself."""

    outputs: tuple[str, ...] = ("result",)
    state: tuple[tuple[str, str], ...] = ()  # each input that a later step takes from an output, with that output
    trained = False  # whether the weights came from a file

    def example(self, batch: int, steps: int, size: Pair) -> dict[str, Tensor]:
        """The state before the first step and the other inputs, which in a recurrent model are [N, T, C, H, W]."""
        raise NotImplementedError

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.forward).parameters)


@dataclass(frozen=True)
class Task:
    """A run gives the model's first output; a gradient, that of half its sum of squares at the last step."""

    name: str  # also that of a file of weights
    model: type[Model]
    arguments: tuple[int, ...]
    size: Pair  # height and width
    steps: int = 1
    batch: int = 1
    gradient: bool = False
    every_step: bool = False  # whether a run gives the output of each step, as for a video
    weights: Path | None = None  # a folder

    @property
    def title(self) -> str:
        words = [self.name, f"{self.size[1]}x{self.size[0]}"]
        if self.steps > 1:
            words.append(f"{self.steps} {'frames' if self.every_step else 'steps'}")
        return ", ".join([*words, f"{'gradient of' if self.gradient else 'run'} {self.batch}"])

    def cut_down(self) -> Task:
        return replace(self, size=(16, 24), steps=min(self.steps, 3), batch=min(self.batch, 2))

    def build(self) -> tuple[Model, Floats]:
        """The model and its inputs, the same each time."""
        torch.manual_seed(0)
        model = self.model(*self.arguments).eval()
        if self.weights and (file := self.weights / f"{self.name}.safetensors").exists():
            try:
                model.load_state_dict(load_file(file))
            except RuntimeError as error:
                raise BenchmarkError(f"{file} does not fit {self.name}: {' '.join(str(error).split())}") from None
            model.trained = True
        torch.manual_seed(1)
        return model, {name: x.numpy() for name, x in model.example(self.batch, self.steps, self.size).items()}


def first_step(inputs: Floats) -> dict[str, Tensor]:
    return {name: torch.tensor(x[:, 0] if x.ndim == 5 else x) for name, x in inputs.items()}


def by_weight(model: Model, weights: Mapping[str, Any], found: Mapping[str, Any]) -> dict[str, Any]:
    """A loss and the gradients of `weights`, in the names and shapes of the model's parameters.

    napc names and arranges parameters in its own way, so a weight is known by its value: each gets the sum of the
    gradients of all weights that equal it.
    """
    values, which = np.unique(np.concatenate([np.ravel(w) for w in weights.values()]), return_inverse=True)
    sums = np.bincount(which, np.concatenate([np.ravel(found[name]) for name in weights]))
    results = {LOSS: found[LOSS]}
    for name, parameter in model.named_parameters():
        wanted = parameter.numpy(force=True)
        if not np.isin(wanted, values).all():
            raise BenchmarkError(f"the network has lost or changed weights of {name}, so gradients cannot be compared")
        results[name] = sums[np.searchsorted(values, wanted)]
    return results
