"""napc show"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from enum import StrEnum
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import napc
from napc.cli import options
from napc.cli.inputs import centred_inputs, open_inputs, read_inputs
from napc.cli.jobs import Job, plan_jobs
from napc.cli.terminal import one_line
from napc.images import write_frames
from napc.ir.lower import optional_inputs
from napc.spec import Network
from napc_runtime import ArgumentError, Net
from napc_runtime.arguments import unknown

if TYPE_CHECKING:
    from napc.show.activity import Activities
    from napc.show.panels import Panel


class View(StrEnum):
    PYRAMID = "pyramid"
    ACTIVITY = "activity"
    PROJECTIONS = "projections"
    WEIGHTS = "weights"


_OF_A_PICTURE = (View.ACTIVITY, View.PROJECTIONS)

Pictures = Annotated[
    list[str] | None,
    typer.Argument(metavar="PICTURE", help="A picture or .npy file; NAME=PICTURE if there are several inputs."),
]
Out = Annotated[
    str | None,
    typer.Option("-o", "--out", metavar="OUT", help="A .png or .gif file, or a folder. By default build/NAME.png."),
]
Views = Annotated[list[View] | None, typer.Option("--view", help="Draw this view alone. Repeatable.")]
Only = Annotated[
    list[str] | None,
    typer.Option("--only", metavar="NAME", help="A layer, layer.feature or pattern such as *.state. Repeatable."),
]


def show(
    spec: options.Spec,
    pictures: Pictures = None,
    out: Out = None,
    views: Views = None,
    only: Only = None,
    overwrite: options.Overwrite = False,
    weights: options.Weights = None,
    steps: options.Steps = None,
    backend: options.Backend = "auto",
    seed: options.Seed = 0,
    settings: options.Constants = None,
) -> None:
    """Draws a spec's pyramid. With a picture, also every feature's activity over the steps, each projection's
    contribution, and the weights.

    Several views go to several files, such as OUT-activity.png. A .gif file plays the steps.
    """
    from napc.show.activity import Activities
    from napc.show.recording import probed, record, reference_is_quicker

    network = options.read_network(spec, settings)
    if out is None or not (pictures or os.path.splitext(out)[1]):  # noqa: PTH122 (Path's drops the slash of v1.2/)
        # In a folder, a picture would lend its name.
        out = str(Path(out or "build", f"{network.name}.png"))
    centred = {} if pictures else centred_inputs(network)
    wanted = _views(views, bool(pictures), bool(centred), weights is not None, Path(out).suffix.lower() == ".gif")
    features = _features(network, only)
    inputs = _described_inputs(network) if pictures else {}
    jobs = plan_jobs(pictures or (), inputs, wanted, 1, out, ".png", overwrite, number_pages=True)
    left_out = {feature.name for name, feature in network.inputs.items() if name not in {*jobs[0].pictures, *centred}}
    watched = probed(
        network, [name for name in features if name not in left_out] or features, View.PROJECTIONS in wanted
    )
    net = napc.compile(watched, "reference", options.choose_weights(spec, weights), seed=seed)
    steps = steps or network.steps
    if backend == "auto" and reference_is_quicker(watched, _pixels(network, jobs), steps):
        backend = "reference"
    untrained = net.parameters.untrained
    if backend != "reference":
        net = napc.compile(watched, backend, net.parameters)
    title = f"{network.name} (untrained)" if untrained else network.name

    @lru_cache(1)
    def activities(number: int, page: int) -> Activities:
        with open_inputs(jobs[number]) as opened:
            arrays, _ = read_inputs(net, opened, page)
        return Activities(network, record(net, arrays or centred, steps, seed), title)

    for number, job in enumerate(jobs):
        for path, frames in _draw(network, net, features, job, partial(activities, number), title):
            write_frames(path, frames)
            print(one_line(path))


def _views(asked: list[View] | None, has_picture: bool, grows: bool, has_weights: bool, animated: bool) -> list[View]:
    if not asked:
        if has_picture or (grows and animated):
            return list(_OF_A_PICTURE if animated else View)
        return [View.PYRAMID, View.WEIGHTS] if has_weights else [View.PYRAMID]
    for view in asked:
        if view in _OF_A_PICTURE and not has_picture and not grows:
            raise ArgumentError(f"--view {view} runs the network; pass a picture after the spec")
    return list(dict.fromkeys(asked))


def _features(network: Network, patterns: list[str] | None) -> list[str]:
    chosen: set[str] = set()
    for pattern in patterns or ["*"]:
        found = {n for n, f in network.features.items() if fnmatchcase(n, pattern) or fnmatchcase(f.layer, pattern)}
        if not found:
            known = [*(layer.name for layer in network.layers), *network.features]
            raise ArgumentError(f"--only: {unknown('layer or feature', pattern, known)}")
        chosen |= found
    return [name for name in network.features if name in chosen]


def _described_inputs(network: Network) -> dict[str, dict[str, bool]]:
    optional, inputs = optional_inputs(network), network.inputs | network.random_inputs
    return {name: {"optional": name in optional, "random": bool(each.random)} for name, each in inputs.items()}


def _pixels(network: Network, jobs: list[Job]) -> int:
    """At most so many cells of scale 1 are computed in a step, over all pictures."""
    coarsest = max(feature.scale or 1 for feature in network.inputs.values())
    usual = network.size[0] * network.size[1]  # which a global input does not change
    return sum(max(job.extent.pixels * coarsest**2, usual) * job.extent.pages for job in jobs)


def _draw(
    network: Network, net: Net, features: list[str], job: Job, activities: Callable[[int], Activities], title: str
) -> Iterator[tuple[Path, list[Panel]]]:
    """`activities` gives those of a page."""
    from napc.show.pyramid import draw_pyramid
    from napc.show.weights import draw_weights

    if any(result.output in _OF_A_PICTURE for result in job.results):
        activities(0)  # a picture that cannot be used leaves no file
    for (view, _, page), path in job.results.items():
        animated = path.suffix.lower() == ".gif"
        if view == View.PYRAMID:
            yield path, [draw_pyramid(network, options.summarise(network))]
        elif view == View.WEIGHTS:
            yield path, [draw_weights(network, net.parameters, features, title)]
        elif view == View.ACTIVITY:
            yield path, list(activities(page).step_by_step()) if animated else [activities(page).over_steps()]
        else:
            yield path, list(activities(page).contributions(slice(None) if animated else slice(-1, None)))
