"""A network's parameters, and the weights files that hold them."""

from __future__ import annotations

import math
import os
import stat
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napc_runtime.arguments import unknown
from napc_runtime.errors import ArgumentError, BundleError
from napc_runtime.files import write_file

FORMAT = 1
_FLOAT_TYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}
WeightsSource = str | os.PathLike[str] | Mapping[str, Any]
Migration = Mapping[str, Sequence[str]]  # each parameter of an earlier spec, and those that now take its values


class Gradients(dict[str, Any]):
    """Gradients by parameter name. They are views of `vector`, which is laid out like `Parameters.vector`."""

    vector: Any


class Parameters(MutableMapping[str, NDArray[np.float32]]):
    """Arrays by name, all views of one `vector`. Assigning one, or changing it in place, holds from the next call."""

    def __init__(self, described: Sequence[Mapping[str, Any]], migrate: Migration | None = None) -> None:
        self._migrate = migrate or {}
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
        where = "the weights" if isinstance(source, Mapping) else f"the weights in {source}"
        try:
            if isinstance(source, Mapping):
                self._check_names(source)
            else:
                with _opened(Path(source)) as file:  # its header, so that another network's large file is never read
                    _refuse_checkpoint(Path(source), file.metadata() or {})
                    names = file.keys()
                self._check_names(names)
                source = read_parameters(Path(source))
            if self._is_earlier(source):
                source = self._migrated(source)
            checked = {name: _checked(f'parameter "{name}"', self[name].shape, source[name]) for name in self}
        except ArgumentError as error:
            raise BundleError(f"{where} are for another network: {error}") from None
        self.update(checked)
        self._initial = b""

    def _is_earlier(self, given: Collection[Any]) -> bool:
        return bool(self._migrate) and set(given) == set(self._migrate) != set(self._places)

    def _migrated(self, earlier: Mapping[str, Any]) -> dict[str, Any]:
        zeros = {name: np.zeros_like(values) for name, values in self.items()}
        return zeros | {name: earlier[old] for old, names in self._migrate.items() for name in names}

    def _check_names(self, given: Collection[Any]) -> None:
        if self._is_earlier(given):
            return
        faults = []
        if missing := [name for name in self._places if name not in given]:
            faults.append(f"lack {_first_few(missing)}")
        if extra := [str(name) for name in given if name not in self._places]:
            faults.append(f"have the unknown {_first_few(extra)}")
        if faults:
            raise ArgumentError(f"they {' and '.join(faults)}")


def _first_few(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 3 else [*names[:3], "..."])


def _checked(what: str, shape: tuple[int, ...], value: Any) -> NDArray[np.float32]:
    try:
        array = _on_host(value)
    except (ImportError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{what} is not an array of numbers: {error}") from None
    if array.shape != shape:
        raise ArgumentError(f"{what} has shape {list(shape)}, but got {list(array.shape)}")
    if array.dtype.kind not in "fiu" and array.dtype.name != "bfloat16":  # JAX's, which NumPy takes for raw bytes
        raise ArgumentError(f"{what} holds real numbers, but got {array.dtype}")
    try:
        with np.errstate(over="raise", invalid="ignore"):
            return array.astype(np.float32, copy=False)
    except FloatingPointError:
        raise ArgumentError(f"{what} holds float32, but got a number that is too large for it") from None


def _on_host(value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):  # PyTorch's
        value = value.detach().cpu().float()
    elif hasattr(value, "get") and hasattr(value, "__cuda_array_interface__"):  # CuPy's, which refuse np.asarray
        value = value.get()
    elif not hasattr(value, "__array__") and hasattr(value, "__cuda_array_interface__"):  # JAX's copy themselves
        import cupy

        value = cupy.asarray(value).get()
    return np.asarray(value)


class _UnknownParameterError(ArgumentError, KeyError):
    __str__ = ArgumentError.__str__


def read_parameters(path: Path) -> dict[str, NDArray[Any]]:
    arrays, metadata = read_weights(path)
    _refuse_checkpoint(path, metadata)
    return arrays


def _refuse_checkpoint(path: Path, metadata: Mapping[str, str]) -> None:
    if "napc_checkpoint" in metadata:
        raise BundleError(f"{path} is a checkpoint, for --resume; pass the weights file that lies beside it")


def read_weights(path: Path) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
    """The arrays and the metadata of a safetensors file. One from another program counts as the first format."""
    from safetensors import deserialize

    with _opened(path) as file:
        # As bytes, because NumPy has no bfloat16.
        tensors = deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
        arrays = {name: _floats(name, **tensor) for name, tensor in tensors}
        return dict(sorted(arrays.items())), file.metadata() or {}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """The file, with its header checked. A fault in reading it is a BundleError."""
    from safetensors import SafetensorError, safe_open

    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise ValueError("it is not a regular file")
        with safe_open(path, "numpy") as file:
            if (found := int((file.metadata() or {}).get("napc_weights", 1))) > FORMAT:
                raise BundleError(
                    f"{path} has weights format {found}, and this napc reads up to {FORMAT}; upgrade napc"
                )
            yield file
    except BundleError:
        raise
    except SafetensorError as error:
        cause = f"not a whole safetensors file ({error})"
        with path.open("rb") as other:
            if other.read(4) == b"PK\3\4":
                cause = "it is a zip archive, as torch.save writes; napc.torch.convert takes a model with its weights"
        raise BundleError(f"cannot read the weights in {path}: {cause}") from None
    except MemoryError:
        raise BundleError(f"cannot read the weights in {path}: they do not fit in memory") from None
    except (OSError, ValueError) as error:
        raise BundleError(f"cannot read the weights in {path}: {getattr(error, 'strerror', None) or error}") from None


def _floats(name: str, dtype: str, shape: Sequence[int], data: bytes) -> NDArray[Any]:
    if dtype == "BF16":  # the upper half of a float32
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32).reshape(shape)
    if dtype not in _FLOAT_TYPES:
        raise ValueError(f'"{name}" is {dtype}, whose scale is unknown; store it as floats of 16, 32 or 64 bits')
    return np.frombuffer(data, _FLOAT_TYPES[dtype]).reshape(shape)


def write_weights(path: Path, arrays: Mapping[str, NDArray[Any]], metadata: Mapping[str, str]) -> None:
    from safetensors.numpy import save

    write_file(path, save(dict(arrays), {**metadata, "napc_weights": str(FORMAT)}))
