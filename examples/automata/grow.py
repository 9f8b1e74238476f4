"""Trains growing_nca on a drawn picture with its own settings, and measures how the picture grows, lasts and heals.

python -m examples.automata.grow fish
"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

import napc
from benchmarks.pages import table
from examples import command
from examples.automata.pictures import DRAWINGS, drawn
from napc.cli.inputs import centred_inputs
from napc.learn.config import read_recipe
from napc.learn.data.canvas import on_canvas
from napc.learn.data.sources import Slot, read_column
from napc.spec import Network, find_weights, load_network
from napc_runtime.parameters import read_weights

SPEC, SHIPPED = "growing_nca", "fish"
STATE = "grid.state"
RUNS = 16  # each with other random numbers, and a wound in another place
GROWING = (12, 24, 36, 48)  # steps that are only shown
GROWN, LATE, HEALING = 96, 500, 200
WOUND_RADIUS, WOUND_DISTANCE = 10, 10  # cells; the second from the grid's centre

Pictures = NDArray[np.float32]  # [run, 4, H, W], premultiplied


def target_of(path: Path, network: Network) -> NDArray[np.float32]:
    """What training made of the picture, in the middle of the whole grid."""
    recipe = read_recipe(network, {})
    column = read_column(path, Slot("target", "picture", 4, 1, may_be_labels=False))
    column = on_canvas(column, recipe.patch or network.size, recipe.margin, recipe.premultiply)
    return on_canvas(column, network.size, 0, False).examples[0]


def wounded(cells: NDArray[np.float32]) -> NDArray[np.float32]:
    """Without a disc. Those of the runs lie around the centre, at equal angles."""
    angles = np.linspace(0, 2 * np.pi, len(cells), endpoint=False).reshape(-1, 1, 1, 1)
    rows, columns = (axis - side // 2 for axis, side in zip(np.indices(cells.shape[2:]), cells.shape[2:], strict=True))
    distances = np.hypot(rows - WOUND_DISTANCE * np.sin(angles), columns - WOUND_DISTANCE * np.cos(angles))
    return cells * (distances > WOUND_RADIUS)


def life(net: napc.Net, network: Network) -> dict[str, Pictures]:
    seed = {name: cell.repeat(RUNS, axis=0) for name, cell in centred_inputs(network).items()}
    stages, state, done = {}, None, 0
    for step in (*GROWING, GROWN, LATE):
        outputs, state = net.run(seed, step - done, state=state, return_state=True, seed=1)
        stages[f"Step {step}"], done = outputs["picture"], step
    cells = wounded(state[STATE])
    stages["Wounded"] = cells[:, :4]
    stages[f"{HEALING} steps later"] = net.run(seed, HEALING, state={STATE: cells}, seed=2)["picture"]
    return stages


def grow(options: Namespace) -> None:
    network, name = load_network(SPEC), SPEC if options.drawing == SHIPPED else f"growing_{options.drawing}"
    options.out.mkdir(parents=True, exist_ok=True)
    drawn(options.drawing).save(path := options.out / f"{options.drawing}.png")
    if options.weights:
        net = napc.compile(SPEC, weights=options.weights, threads=options.threads)
        updates = read_weights(find_weights(options.weights))[1].get("update")
        effort = f"\n\nTrained for {int(updates):,} updates." if updates else ""
    else:
        result = command.train(options, name, SPEC, targets=path, updates=options.updates)
        net, effort = result.net, f"\n\n{command.effort(result)}"
        if options.drawing == SHIPPED:
            command.ship(options, name)

    target, stages = target_of(path, network), life(net, network)
    judged = list(stages)[len(GROWING) :]
    errors = np.array([((stages[title] - target) ** 2).mean(axis=(1, 2, 3)) for title in judged])
    rows = [
        [f"Mean of {RUNS} runs", *(f"{error:.1e}" for error in errors.mean(axis=1))],
        ["Worst", *(f"{error:.1e}" for error in errors.max(axis=1))],
    ]
    text = table([f"Mean squared error, {options.drawing}", *judged], rows) + effort
    figure = _draw({title: pictures[0] for title, pictures in stages.items()} | {"Target": target})
    command.report(options, f"growing_{options.drawing}", text, figure, f"The {options.drawing} grows, lasts and heals")


def _draw(pictures: Mapping[str, NDArray[np.float32]]) -> Figure:
    figure = Figure((1.1 * len(pictures), 1.35), dpi=100, layout="constrained")
    for axes, (title, planes) in zip(figure.subplots(1, len(pictures)), pictures.items(), strict=True):
        on_white = (planes[:3] + 1 - planes[3].clip(0, 1)).clip(0, 1)
        axes.imshow(on_white.transpose(1, 2, 0)[12:-12, 12:-12], interpolation="nearest")
        axes.set_title(title, fontsize=9)
        axes.set_axis_off()
    return figure


if __name__ == "__main__":
    parser = command.parser(__doc__)
    parser.add_argument("drawing", choices=DRAWINGS)
    parser.add_argument("--updates", type=int, help="default: the spec's")
    parser.add_argument("--weights", help="judge these, and train none")
    command.run(grow, parser)
