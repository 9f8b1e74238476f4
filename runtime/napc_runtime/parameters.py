"""A network's parameters, and the weights files that hold them."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napc_runtime.arguments import unknown
from napc_runtime.errors import ArgumentError, BundleError
from napc_runtime.files import write_file

FORMAT = 1
WeightsSource = str | os.PathLike[str] | Mapping[str, Any]


class Gradients(dict[str, Any]):
    """Gradients by parameter name. They are views of `vector`, which is laid out like `Parameters.vector`."""

    vector: Any


class Parameters(MutableMapping[str, NDArray[np.float32]]):
    """Arrays by name, all views of one `vector`. Assigning one, or changing it in place, holds from the next call."""

    def __init__(self, described: Sequence[Mapping[str, Any]]) -> None:
        self._places: dict[str, tuple[slice, tuple[int, ...]]] = {}
        size = 0
        for entry in described:
            start, size = size, size + math.prod(entry["shape"])
            self._places[entry["name"]] = slice(start, size), tuple(entry["shape"])
        self._memory = bytearray(4 * size)
        self._seen = self._initial = bytes(self._memory)
        self._vector = np.frombuffer(self._memory, np.float32)

    @property
    def vector(self) -> NDArray[np.float32]:
        return self._vector

    @vector.setter
    def vector(self, value: Any) -> None:
        self._vector[...] = _checked("the parameters' vector", self._vector.shape, value)

    def start_from(self, values: Mapping[str, Any]) -> None:
        self.load(values)
        self._initial = self.snapshot()

    @property
    def untrained(self) -> bool:
        """Whether there are parameters, and all still have their starting values."""
        return bool(self._initial) and self.snapshot() is self._initial

    def snapshot(self) -> bytes:
        """The values now: the same object for as long as they stay the same."""
        if self._memory != self._seen:
            self._seen = bytes(self._memory)
        return self._seen

    def split(self, vector: Any) -> Gradients:
        named = Gradients({name: vector[part].reshape(shape) for name, (part, shape) in self._places.items()})
        named.vector = vector
        return named

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        if name not in self._places:
            raise _UnknownParameterError(unknown("parameter", name, self._places))
        part, shape = self._places[name]
        return self.vector[part].reshape(shape)

    def __setitem__(self, name: str, value: Any) -> None:
        self[name][...] = _checked(f'parameter "{name}"', self[name].shape, value)

    def __delitem__(self, name: str) -> None:
        raise ArgumentError("the spec decides which parameters there are; assign to one instead")

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __repr__(self) -> str:
        return f"Parameters({', '.join(f'{name}: {list(shape)}' for name, (_, shape) in self._places.items())})"

    def load(self, source: WeightsSource) -> None:
        """Takes all parameters from a weights file or a mapping, or none if it does not fit."""
        if not isinstance(source, Mapping | str | os.PathLike):
            raise ArgumentError(f"weights are a file, or arrays by name such as net.parameters; got {source!r}")
        values = source if isinstance(source, Mapping) else read_parameters(Path(source))
        where = "the weights" if isinstance(source, Mapping) else f"the weights in {source}"
        odd = {
            "lack": [n for n in self if n not in values],
            "have the unknown": [n for n in values if n not in self],
        }
        faults = [
            f"{fault} {', '.join(names[:3])}{', ...' * (len(names) > 3)}" for fault, names in odd.items() if names
        ]
        try:
            if faults:
                raise ArgumentError(f"they {' and '.join(faults)}")
            checked = {name: _checked(f'parameter "{name}"', self[name].shape, values[name]) for name in self}
        except ArgumentError as error:
            raise BundleError(f"{where} are for another network: {error}") from None
        self.update(checked)
        self._initial = b""


def _checked(what: str, shape: tuple[int, ...], value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):  # PyTorch's
        value = value.detach().cpu().float()
    array = np.asarray(value.get() if hasattr(value, "__cuda_array_interface__") else value)
    if array.shape != shape:
        raise ArgumentError(f"{what} has shape {list(shape)}, but got {list(array.shape)}")
    if array.dtype.kind not in "fiu":
        raise ArgumentError(f"{what} holds real numbers, but got {array.dtype}")
    return array


class _UnknownParameterError(ArgumentError, KeyError):
    __str__ = ArgumentError.__str__


def read_parameters(path: Path) -> dict[str, NDArray[Any]]:
    arrays, metadata = read_weights(path)
    if "napc_checkpoint" in metadata:
        raise BundleError(f"{path} is a checkpoint, for --resume; pass the weights file that lies beside it")
    return arrays


def read_weights(path: Path) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
    """The arrays and the metadata of a safetensors file. One from another program counts as the first format."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if (found := int(metadata.get("napc_weights", 1))) > FORMAT:
                raise BundleError(
                    f"{path} has weights format {found}, and this napc reads up to {FORMAT}; upgrade napc"
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        for name, array in arrays.items():
            if array.dtype.kind != "f":
                raise ValueError(f'"{name}" is {array.dtype}, whose scale is unknown; store it as floats')
        return arrays, metadata
    except BundleError:
        raise
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        raise BundleError(f"cannot read the weights in {path}: {error}") from None


def write_weights(path: Path, arrays: Mapping[str, NDArray[Any]], metadata: Mapping[str, str]) -> None:
    from safetensors.numpy import save

    write_file(path, save(dict(arrays), {**metadata, "napc_weights": str(FORMAT)}))
