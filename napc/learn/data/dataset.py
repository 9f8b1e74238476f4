"""Inputs, targets and masks paired into examples, with the validation split and the patches."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import lcm, prod
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from napc.learn.config import ROLES, Recipe
from napc.learn.data.batch import Batch
from napc.learn.data.canvas import centre_cell, on_canvas, warn_of_transparent_centres
from napc.learn.data.labels import IGNORED, one_hot
from napc.learn.data.memory import check_memory
from napc.learn.data.sources import Column, Slot, read_column
from napc.learn.optimization.losses import LOSSES
from napc.spec.network import Pair
from napc_runtime import ArgumentError, Net
from napc_runtime.arguments import Sizes

Numbers = NDArray[np.intp]

_WHOLE_UP_TO = 256 * 256  # pixels, or the spec's size if that is more; a batch of larger pictures gets patches
_MOST_HELD_OUT = 1000
_MOST_SHRINKING = 4  # times that a small picture may shorten the sides of all patches unasked


@dataclass(frozen=True)
class Dataset:
    columns: Mapping[str, Mapping[str, Column]]  # by role, then by name
    copied: tuple[str, ...]  # the inputs that start as the first target
    sizes: Numbers  # [example, 2], in pixels
    patch: Pair | None
    unit: int  # a patch starts where a cell of every column does
    numbers: Numbers  # the examples on this side of the split
    frames: int | None  # of a crop in time
    lengths: Numbers  # of each example's clips; 1 without such crops
    centred: Mapping[str, NDArray[np.float32]]  # the inputs that are the same for all examples, [C, H, W]

    @cached_property
    def epoch(self) -> Numbers:
        """Each example as often as it has patches and crops in time, so that all pixels count about the same."""
        if self.patch is None and self.frames is None:
            return self.numbers
        areas = self.sizes[self.numbers].prod(axis=1) / prod(self.patch) if self.patch else 1
        patches = np.rint(areas * self.lengths[self.numbers] / (self.frames or 1)).astype(int)
        total = int(patches.sum())
        # This list, and the shuffled ones of two epochs.
        check_memory(3 * self.numbers.itemsize * total, f"the order of {total:,} patches", "raise `patch`")
        return self.numbers.repeat(patches)

    def split(self, amount: float | None, random: Generator) -> tuple[Dataset, Dataset | None]:
        """What is trained on, and what is held out: a share, a number of examples, or the default."""
        total = len(self.numbers)
        if amount is None:
            count = min(-(-total // 10), _MOST_HELD_OUT, total - 1)
        else:
            count = int(amount) if amount >= 1 else max(round(amount * total), amount > 0)
        if count >= total:
            raise ArgumentError(f"validation takes {count} of the {total} examples, leaving none; lower it, or use 0")
        held, kept = map(np.sort, np.split(random.permutation(self.numbers), [count]))
        return replace(self, numbers=kept), replace(self, numbers=held) if count else None

    def cut(self, numbers: Numbers, random: Generator) -> Batch:
        corners = None
        if self.patch is not None:
            corners = random.integers((self.sizes[numbers] - self.patch) // self.unit + 1) * self.unit
        starts = None if self.frames is None else random.integers(self.lengths[numbers] - self.frames + 1)
        inputs, targets, masks = (
            {name: self._cut(column, numbers, corners, starts) for name, column in self.columns[role].items()}
            for role in ROLES
        )
        inputs |= {name: planes[None].repeat(len(numbers), axis=0) for name, planes in self.centred.items()}
        for arrays, role in ((inputs, "inputs"), (targets, "targets")):
            for name, column in self.columns[role].items():
                if column.ignores:
                    masks[name] = _masked(masks.get(name), arrays[name] != IGNORED)
                if column.classes:
                    arrays[name] = one_hot(arrays[name], column.classes)
        inputs |= {name: next(iter(targets.values())) for name in self.copied}  # from 0 to 1, as `napc run` feeds it
        for name, column in self.columns["targets"].items():
            if column.range != (0, 1):
                targets[name] = column.range[0] + (column.range[1] - column.range[0]) * targets[name]
        return Batch(inputs, targets, masks)

    def _cut(
        self, column: Column, numbers: Numbers, corners: Numbers | None, starts: Numbers | None
    ) -> NDArray[np.float32]:
        examples, scale = column.examples, column.scale
        if isinstance(examples, np.ndarray) and corners is None and starts is None:
            stored = examples[numbers]
        else:
            crops = [examples[number] for number in numbers.tolist()]
            if self.frames and starts is not None and crops[0].ndim == 4:
                crops = [clip[t : t + self.frames] for clip, t in zip(crops, starts.tolist(), strict=True)]
            if self.patch and corners is not None and scale is not None:
                rows, columns = (-(-side // scale) for side in self.patch)
                places = zip(crops, (corners // scale).tolist(), strict=True)
                crops = [crop[..., y : y + rows, x : x + columns] for crop, (y, x) in places]
            stored = np.stack(crops)
        values = stored.astype(np.float32, order="C", copy=False)
        if column.white != 1:
            values /= column.white
        return values


def _masked(mask: NDArray[Any] | None, counted: NDArray[np.bool_]) -> NDArray[np.float32]:
    if mask is None:
        return counted.astype(np.float32)
    if mask.ndim != counted.ndim:  # one of them is a sequence
        mask, counted = (array if array.ndim == 5 else array[:, None] for array in (mask, counted))
    return np.asarray(mask * counted, np.float32)


def read_dataset(net: Net, recipe: Recipe, data: Mapping[str, Mapping[str, Any]], degraded: bool) -> Dataset:
    """`degraded` says that a function of the caller's makes the inputs."""
    lacking = missing_inputs(net, [*data["inputs"], *recipe.centre], recipe.degrade)
    if recipe.rule:
        for name in lacking:
            raise ArgumentError(f'input "{name}" has no data; pass --input {name}=PATH')
    elif not data["targets"]:
        raise ArgumentError(
            f"there are no targets; pass --target PATH for {' or '.join(net.outputs)}, or write `targets` under `train`"
        )
    for name in data["masks"].keys() - data["targets"].keys():
        raise ArgumentError(f'output "{name}" has a mask but no target; give it one, or remove the mask')
    copied = tuple(lacking)
    for name in () if degraded else copied:
        _check_copy(net, recipe, name, next(iter(data["targets"])))
    columns = {
        role: {name: read_column(source, _slot(net, recipe, role, name)) for name, source in data[role].items()}
        for role in ROLES
    }
    columns["targets"] = {
        name: on_canvas(column, recipe.patch or net.size, recipe.margin, recipe.premultiply)
        for name, column in columns["targets"].items()
    }
    if recipe.centre and recipe.premultiply:
        for column in columns["targets"].values():
            warn_of_transparent_centres(column)
    listed = [column for named in columns.values() for column in named.values()]
    _check_pairs(listed)
    spatial = sorted((column for column in listed if column.scale), key=lambda column: column.scale or 0)
    count = len(listed[0].examples)
    sizes = _sizes(spatial) if spatial else np.tile(net.size, (count, 1))
    scales = [entry["scale"] for entry in net.inputs.values() if entry["scale"] and not entry["random"]]
    unit = lcm(*scales, *(column.scale or 1 for column in spatial))
    patch = _patch(net, recipe.patch, sizes, unit, min(scales, default=1))
    if patch and recipe.patch is None and net.bundle.manifest["tied"] and len(spatial) < len(listed):
        number = int((sizes != patch).any(axis=1).argmax())
        raise ArgumentError(
            f"{spatial[0].example(number)} is {_words(sizes[number])} pixels, but the network takes {_words(patch)}, "
            "and a global target or input is about the whole picture; resize it, or set `patch` to train on crops"
        )
    if patch and recipe.patch is None and (_MOST_SHRINKING * np.array(patch) < _usual(net, sizes)).any():
        number = int((sizes / _usual(net, sizes)).min(axis=1).argmin())
        raise ArgumentError(
            f"{spatial[0].example(number)} is only {_words(sizes[number])} pixels, and all examples would be cut to "
            "patches that small; leave it out, or set `patch`"
        )
    if patch and (small := (sizes < patch).any(axis=1)).any():
        number = int(small.argmax())
        example = spatial[0].example(number) if spatial else "an example"
        fix = "the network's global layer needs that size" if net.bundle.manifest["tied"] else "lower `patch`"
        raise ArgumentError(f"{example} is {_words(sizes[number])} pixels, less than {_words(patch)}; {fix}")
    lengths = np.ones(count, np.intp) if recipe.frames is None else _lengths(listed, recipe.frames)
    height, width = patch or sizes[0].tolist()
    whole = Sizes(1, height, width, 1)
    centred = {
        name: centre_cell(cell, whole.shape(net.inputs[name])[-2:])
        for name, cell in recipe.centre.items()
        if name not in data["inputs"]
    }
    return Dataset(columns, copied, sizes, patch, unit, np.arange(count), recipe.frames, lengths, centred)


def missing_inputs(net: Net, given: Collection[str], degraded: Collection[str] = ()) -> list[str]:
    """Those that are needed and not `given`. Random ones are drawn, and beside others, optional ones are zero."""
    absent = {name: entry for name, entry in net.inputs.items() if name not in given and not entry["random"]}
    needed = [name for name, entry in absent.items() if not entry["optional"] or name in degraded]
    return needed if needed or given else list(absent)


def _lengths(columns: list[Column], frames: int) -> Numbers:
    clips = [column for column in columns if column.examples[0].ndim == 4]
    if not clips:
        raise ArgumentError("`frames` crops clips, and the data has none; pass [N, T, C, H, W], or a folder of clips")
    first, *others = (np.array([len(example) for example in column.examples]) for column in clips)
    for column, lengths in zip(clips[1:], others, strict=True):
        if (wrong := lengths != first).any():
            n = int(wrong.argmax())
            raise ArgumentError(
                f"{column.example(n)} has {lengths[n]} frames, but {clips[0].example(n)} has {first[n]}; "
                "they must be as many"
            )
    if first.min() < frames:
        raise ArgumentError(f"{clips[0].example(int(first.argmin()))} has only {first.min()} frames; lower `frames`")
    return first


def _slot(net: Net, recipe: Recipe, role: str, name: str) -> Slot:
    entry = (net.inputs if role == "inputs" else net.outputs)[name]
    slot = Slot(role[:-1], name, entry["channels"], entry["scale"], of_clips=recipe.frames is not None)
    if role == "inputs" or (role == "targets" and recipe.premultiply):
        slot = replace(slot, may_be_labels=False)
    if role != "targets":
        return slot
    if LOSSES[recipe.loss[name]].of_probabilities:  # however the output is drawn
        return replace(slot, of_probabilities=True, one_class_each=recipe.loss[name] == "softmax_cross_entropy")
    return replace(slot, range=tuple(entry["range"]))


def _check_copy(net: Net, recipe: Recipe, name: str, target: str) -> None:
    if name not in recipe.degrade:
        raise ArgumentError(
            f'input "{name}" has no data; pass --input {name}=PATH, or make it from the target with --degrade'
        )
    wanted, given = net.inputs[name], net.outputs[target]
    shrunk = given["scale"] and given["scale"] * recipe.shrinking(name)
    if wanted["channels"] != given["channels"] or wanted["scale"] != shrunk:
        raise ArgumentError(
            f'input "{name}" has {wanted["channels"]} channels at scale {wanted["scale"] or "global"}, but degrading '
            f'target "{target}" gives {given["channels"]} at scale {shrunk or "global"}; '
            "set `shrink` to the ratio of the scales, or give the input data of its own"
        )


def _check_pairs(columns: list[Column]) -> None:
    folders = [(column, column.files) for column in columns if column.files]
    for (_, files), (other, others) in ((a, b) for a in folders for b in folders):
        if alone := [file for key, file in files.items() if key not in others]:
            more = f" (nor do {len(alone) - 1} more)" if len(alone) > 1 else ""
            raise ArgumentError(
                f"{alone[0]} has no partner among the {other.what}{more}; "
                "pair pictures by their names, or by a pattern such as 'truth/*_gt.png'"
            )
    for column in columns:
        if len(column.examples) != len(columns[0].examples):
            raise ArgumentError(
                f"{column.what} has {len(column.examples)} examples, "
                f"but {columns[0].what} has {len(columns[0].examples)}; they must be as many"
            )


def _sizes(spatial: list[Column]) -> Numbers:
    """Those of the first column, which is the finest, once the others are found to fit."""

    def cells(column: Column) -> Numbers:
        if isinstance(column.examples, np.ndarray):
            return np.tile(column.examples.shape[-2:], (len(column.examples), 1))
        return np.array([example.shape[-2:] for example in column.examples])

    sizes = cells(spatial[0]) * (spatial[0].scale or 1)
    for column in spatial[1:]:
        found, expected = cells(column), -(-sizes // (column.scale or 1))
        if (wrong := (found != expected).any(axis=1)).any():
            n = int(wrong.argmax())
            raise ArgumentError(
                f"{column.example(n)} is {_words(found[n])}, but to fit {spatial[0].example(n)} "
                f"it must be {_words(expected[n])}"
            )
    return sizes


def _patch(net: Net, wanted: Pair | None, sizes: Numbers, unit: int, input_scale: int) -> Pair | None:
    """None where the examples are used whole."""
    if net.bundle.manifest["tied"]:
        wanted = net.size
    elif wanted is None:
        alike = (sizes == sizes[0]).all() and not (sizes[0] % input_scale).any()
        if alike and sizes[0].prod() <= max(_WHOLE_UP_TO, prod(net.size)):
            return None
        wanted = tuple(np.maximum(np.minimum(net.size, sizes.min(axis=0)) // unit * unit, unit).tolist())
    elif any(side % input_scale for side in wanted):
        raise ArgumentError(f"a patch of {_words(wanted)} cuts the input's cells; use multiples of {input_scale}")
    return None if (sizes == wanted).all() else wanted


def _usual(net: Net, sizes: Numbers) -> Numbers:
    """The patch that the examples would get without the smaller half."""
    return np.asarray(np.minimum(net.size, np.sort(sizes, axis=0)[len(sizes) // 2]))


def _words(size: Any) -> str:
    return f"{size[0]} by {size[1]}"
