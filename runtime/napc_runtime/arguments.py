"""Checks what a call brings, for every backend, and works out its sizes."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from napc_runtime import borrowed
from napc_runtime.errors import ArgumentError

Arrays = Mapping[str, Any]
Shape = tuple[int, ...]
Described = Mapping[str, Any]  # the manifest's entry for an input, an output or a state

MAX_STEPS, MAX_THREADS = 10_000_000, 1024
_FLOAT32 = np.dtype(np.float32)
_CUDA_DLPACK = (2, 13)  # DLPack's codes for device and managed memory
_NAMED_AFTER = {"target": "output", "mask": "output", "output gradient": "output", "state gradient": "state"}
_STEP_WEIGHTS = {"linear": 1, "constant": 0, "quadratic": 2}  # powers of t


class Sizes(NamedTuple):
    batch: int
    height: int
    width: int
    steps: int

    def shape(self, described: Described, *frames: int) -> Shape:
        scale = described["scale"]
        cells = (1, 1) if scale is None else ((self.height + scale - 1) // scale, (self.width + scale - 1) // scale)
        return (self.batch, *frames, described["channels"], *cells)


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    import difflib

    names = list(known)
    close = difflib.get_close_matches(str(name), names, 1)
    hint = f'did you mean "{close[0]}"?' if close else f"there is {', '.join(names) or 'none'}"
    return f'no {kind} "{name}"; {hint}'


def as_float32(value: Any, what: str, backend: str) -> Any:
    """A contiguous float32 NumPy array or, if the value is on a GPU, such a CuPy array."""
    if type(value) is np.ndarray and value.dtype == _FLOAT32 and value.flags.c_contiguous and value.flags.aligned:
        return value
    xp: Any = np
    if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _CUDA_DLPACK:
        if backend != "cuda":
            raise ArgumentError(f"{what} is on a GPU, but the backend is {backend}; copy it, or use backend='cuda'")
        import cupy as xp  # type: ignore[no-redef]
    try:
        foreign = hasattr(value, "__dlpack__") and not isinstance(value, xp.ndarray)
        array = xp.from_dlpack(value) if foreign else xp.asarray(value)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise ArgumentError(f"{what} is not an array of numbers: {error}") from None
    if array.dtype.kind != "f":
        scale = f" / {np.iinfo(array.dtype).max}" if array.dtype in (np.uint8, np.uint16) else ""
        fix = f"; convert it with x.astype(np.float32){scale}" if array.dtype.kind in "iub" else ""
        raise ArgumentError(f"{what} has type {array.dtype}, and must be floating point{fix}")
    if xp is not np and array.device != xp.cuda.Device():
        raise ArgumentError(f"{what} is on GPU {array.device.id}; make the call under `with x.device:`")
    if xp is np:
        return np.require(array, _FLOAT32, ["C", "A", "E"])
    if (converted := xp.ascontiguousarray(array, _FLOAT32)) is not array:
        borrowed.hold(xp, [array])
    return converted


def copy_of(array: Any) -> Any:
    """Of what `as_float32` gave, on the same device."""
    copy = array.copy()
    if not isinstance(array, np.ndarray):
        import cupy

        borrowed.hold(cupy, [array])
    return copy


def arrays_of(given: Any, kind: str, known: Mapping[str, Described], backend: str) -> dict[str, Any]:
    if type(given) is not dict and not isinstance(given, Mapping):
        example = ", ".join(f'"{name}": array' for name in known)
        raise ArgumentError(f"{kind}s are given by name, as {{{example}}}; got {type(given).__name__}")
    arrays = {}
    for name, value in given.items():
        if name not in known:
            raise ArgumentError(unknown(_NAMED_AFTER.get(kind, kind), name, known))
        arrays[name] = as_float32(value, f'{kind} "{name}"', backend)
    return arrays


def copies_of(given: Any, kind: str, known: Mapping[str, Described], backend: str) -> dict[str, Any]:
    return {name: copy_of(array) for name, array in arrays_of(given, kind, known, backend).items()}


def full_shape(shape: Shape, described: Described, what: str) -> Shape:
    """[N, C, H, W] or [N, T, C, H, W]."""
    if len(shape) == 2:
        return (*shape, 1, 1) if described["scale"] is None else (1, 1, *shape)
    if len(shape) == 3:
        raise ArgumentError(
            f"{what} has shape {list(shape)}, and three axes are ambiguous; pass x[:, None] for [N, H, W], "
            "x[None] for [C, H, W], or x.transpose(2, 0, 1)[None] for [H, W, C]"
        )
    if len(shape) not in (4, 5):
        raise ArgumentError(f"{what} has shape {list(shape)}; expected [N, C, H, W] or [N, T, C, H, W]")
    return shape


def sizes_of(
    manifest: Mapping[str, Any],
    inputs: Mapping[str, Shape],
    steps: Any,
    state: Mapping[str, Shape] | None = None,
    *,
    targets: Mapping[str, Shape] | None = None,
    state_gradients: Mapping[str, Shape] | None = None,
    target_role: str = "target",
) -> Sizes:
    """The sizes that these shapes imply, once they are found to fit each other."""
    for entry in manifest["inputs"]:
        # A call that brings nothing at all has forgotten something.
        may_lack = entry["random"] or (entry["optional"] and (inputs or state))
        if entry["name"] not in inputs and not may_lack:
            raise ArgumentError(f'input "{entry["name"]}" is missing')

    def listed(role: str, entries: str, shapes: Mapping[str, Shape] | None) -> list[tuple[str, Described, Shape]]:
        named = [
            (f'{role} "{e["name"]}"', e, shapes[e["name"]]) for e in manifest[entries] if shapes and e["name"] in shapes
        ]
        return [(what, entry, full_shape(shape, entry, what)) for what, entry, shape in named]

    sizing, states = listed("input", "inputs", inputs), listed("state", "states", state)
    states += listed("state gradient", "states", state_gradients)
    given = [*sizing, *states, *listed(target_role, "outputs", targets)]
    for what, _, shape in states:
        if len(shape) == 5:
            raise ArgumentError(f"{what} has shape {list(shape)}; a state is one step, [N, C, H, W]")
    if len(sizing) < len(manifest["inputs"]):
        sizing += states

    for what, entry, shape in given:
        if shape[-3] != entry["channels"] and shape[-1] == entry["channels"] and entry["scale"]:
            raise ArgumentError(
                f"{what} has shape {list(shape)}, with {shape[-3]} channels; expected {entry['channels']}. "
                "If they are its last axis, pass np.moveaxis(x, -1, -3)"
            )

    height, width = manifest["size"]
    note = f"; the network's global layer ties it to {height} by {width} pixels" if manifest["tied"] else ""
    spatial = [item for item in sizing if item[1]["scale"]]
    if spatial and not manifest["tied"]:
        what, entry, shape = min(spatial, key=lambda item: item[1]["scale"])
        height, width = shape[-2] * entry["scale"], shape[-1] * entry["scale"]
        if not height or not width:
            raise ArgumentError(f"{what} has shape {list(shape)}, which holds no pixel")

    lengths = [shape[1] for _, _, shape in given if len(shape) == 5]
    if steps is None:
        steps = lengths[0] if lengths else manifest["steps"]
    steps = whole_number("steps", steps, MAX_STEPS)
    sizes = Sizes(given[0][2][0] if given else 1, height, width, steps)
    for what, entry, shape in given:
        if len(shape) == 5 and shape[1] != steps:
            raise ArgumentError(f"{what} is a sequence of {shape[1]} frames, but the call has {steps} steps")
        if shape != (expected := sizes.shape(entry, *shape[1:-3])):
            why = note if shape[-2:] != expected[-2:] else ""
            raise ArgumentError(f"{what} has shape {list(shape)}; expected {list(expected)}{why}")
    return sizes


def whole_number(what: str, value: Any, limit: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 1 <= operator.index(value) <= limit:
        raise ArgumentError(f"{what} must be a whole number from 1 to {limit:,}; got {value!r}")
    return operator.index(value)


def seed_of(value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < 0:
        raise ArgumentError(f"seed must be a whole number from 0 up; got {value!r}")
    return operator.index(value)


def step_weights_of(given: str | Sequence[float], steps: int) -> NDArray[np.float32]:
    """gamma_t for t = 0..steps (equation 6.14)."""
    if isinstance(given, str):
        if given != "last" and given not in _STEP_WEIGHTS:
            raise ArgumentError(unknown("step weights", given, [*_STEP_WEIGHTS, "last"]))
        t = np.arange(1.0, steps + 1)
        weights = t == steps if given == "last" else t ** _STEP_WEIGHTS[given]
    else:
        weights = np.asarray(given)
        if weights.shape != (steps,) or weights.dtype.kind not in "fiu" or not np.isfinite(weights).all():
            raise ArgumentError(f"step_weights needs one finite number for each of the {steps} steps; got {given!r}")
    return np.concatenate([[0], weights], dtype=np.float32)
