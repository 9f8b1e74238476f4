"""napc show"""

from __future__ import annotations

import os
from collections.abc import Iterator
from enum import StrEnum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import napc
from napc.cli import options
from napc.cli.inputs import open_inputs, read_inputs
from napc.cli.jobs import Job, plan_jobs
from napc.cli.terminal import one_line
from napc.images import write_frames
from napc.spec import Network
from napc_runtime import ArgumentError, Net
from napc_runtime.arguments import unknown

if TYPE_CHECKING:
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
    from napc.show.recording import probed

    network = options.read_network(spec, settings)
    if out is None or not (pictures or os.path.splitext(out)[1]):  # noqa: PTH122 (Path's drops the slash of v1.2/)
        # In a folder, a picture would lend its name.
        out = str(Path(out or "build", f"{network.name}.png"))
    wanted = _views(views, bool(pictures), weights is not None, Path(out).suffix.lower() == ".gif")
    features = _features(network, only)
    jobs = plan_jobs(pictures or (), list(network.inputs) if pictures else [], wanted, 1, out, ".png", overwrite)
    file = options.choose_weights(spec, weights)
    net = napc.compile(probed(network, features, View.PROJECTIONS in wanted), backend, file, seed=seed)
    for job in jobs:
        for path, frames in _draw(network, net, features, job, steps or network.steps):
            write_frames(path, frames)
            print(one_line(path))


def _views(asked: list[View] | None, has_picture: bool, has_weights: bool, animated: bool) -> list[View]:
    if not asked:
        if has_picture:
            return list(_OF_A_PICTURE if animated else View)
        return [View.PYRAMID, *[View.WEIGHTS] * has_weights]
    for view in asked:
        if view in _OF_A_PICTURE and not has_picture:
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


def _draw(network: Network, net: Net, features: list[str], job: Job, steps: int) -> Iterator[tuple[Path, list[Panel]]]:
    from napc.show.activity import Activities
    from napc.show.pyramid import draw_pyramid
    from napc.show.recording import record
    from napc.show.weights import draw_weights

    title = network.name + " (untrained)" * net.parameters.untrained
    if any(view in _OF_A_PICTURE for view, _, _ in job.results):
        with open_inputs(job) as pictures:
            inputs, _ = read_inputs(net, pictures, 0)
        activities = Activities(network, record(net, inputs, steps), title)
    for (view, _, _), path in job.results.items():
        animated = path.suffix.lower() == ".gif"
        if view == View.PYRAMID:
            yield path, [draw_pyramid(network, options.summarise(network))]
        elif view == View.WEIGHTS:
            yield path, [draw_weights(network, net.parameters, features, title)]
        elif view == View.ACTIVITY:
            yield path, list(activities.step_by_step()) if animated else [activities.over_steps()]
        else:
            yield path, list(activities.contributions(slice(None) if animated else slice(-1, None)))
