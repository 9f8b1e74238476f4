"""A job's pictures as a network's inputs, for `napc run` and `napc show`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from napc.cli.jobs import Job
from napc.images import Picture, Resolution, open_picture, page_of
from napc.images.raster import Raster
from napc_runtime import ArgumentError, Net
from napc_runtime.arguments import Sizes

if TYPE_CHECKING:
    from napc.spec import Network

Arrays = dict[str, Any]  # by the name of an input or an output
Compute = Callable[[Arrays], Arrays]


@contextmanager
def open_inputs(job: Job) -> Iterator[dict[str, Picture]]:
    """Each has the job's pages, or a single one that serves for all."""
    with ExitStack() as stack:
        pictures = {name: stack.enter_context(open_picture(path)) for name, path in job.pictures.items()}
        for picture in pictures.values():
            if (pages := len(picture.pages)) > job.extent.pages:
                raise ArgumentError(f"{picture.path}: it has {pages} pages, which a pipe cannot bring; pass a file")
            if pages not in (1, job.extent.pages):
                raise ArgumentError(f"{picture.path}: it has {pages} pages, and another input {job.extent.pages}")
        yield pictures


def read_inputs(net: Net, pictures: Mapping[str, Picture], page: int) -> tuple[Arrays, Resolution | None]:
    """The arrays, and the resolution that the first picture to state one gives a layer of scale 1."""
    arrays, finest_dpi = {}, None
    for name, picture in pictures.items():
        described = net.inputs[name]
        raster = picture.decode(min(page, len(picture.pages) - 1))
        arrays[name] = input_of(net, name, raster, picture.place(page))
        if (dpi := raster.dpi) and described["scale"] and not finest_dpi:
            finest_dpi = dpi[0] * described["scale"], dpi[1] * described["scale"]
    return arrays, finest_dpi


def input_of(net: Net, name: str, raster: Raster, place: str) -> Any:
    """A batch of one example."""
    array = page_of(raster, net.inputs[name]["channels"], place).planes[None]
    _check_size(net, name, array.shape, place)
    return array


def centred_inputs(network: Network) -> Arrays:
    """The inputs of an automaton that grows from one cell, as its `train.centre` gives them; else none."""
    if not network.train.get("centre"):
        return {}
    from napc.learn.config import read_recipe
    from napc.learn.data.canvas import centre_cell

    cells = read_recipe(network, {}).centre
    if cells.keys() != network.inputs.keys():
        return {}
    shapes = {layer.name: layer.shape(network.size) for layer in network.layers}
    return {name: centre_cell(cells[name], shapes[each.layer])[None] for name, each in network.inputs.items()}


def _check_size(net: Net, name: str, shape: tuple[int, ...], place: str) -> None:
    described = net.inputs[name]
    expected = Sizes(1, *net.size, 1).shape(described)
    if shape != expected and described["scale"] is None:
        raise ArgumentError(f'{place}: input "{name}" is global; pass a .npy array of shape {list(expected[1:])}')
    if shape != expected and net.bundle.manifest["tied"]:
        found, needed = (f"{each[-1]}x{each[-2]}" for each in (shape, expected))
        raise ArgumentError(
            f'{place}: it is {found} pixels, but the global layer of {net.name} ties input "{name}" to '
            f"{needed}; resize or crop the picture"
        )
