"""Where rows are short and of a known length, a CPU register holds several channels."""

import numpy as np
import pytest

import napc
from cases import relative_error
from napc.bundle.choices import choices
from napc.schedule.layout import Layout
from napc.spec import load_network
from napc_runtime import devices
from plans import compile_plan


def pyramid(width, ratio):
    def state(count, **sources):
        projections = {name: {"from": source, "window": window} for name, (source, window) in sources.items()}
        return {"name": "state", "count": count, "transfer": "tanh", "bias": "learn", "projections": projections}

    fine = state(6, input=("image", 3), lateral=("state", 3))
    coarse = state(19, forward=("below.state", 5), lateral=("state", 3))
    top = state(11) | {"projections": {"forward": {"from": "below.state"}, "lateral": {"from": "state"}}}
    for feature in (fine, coarse):
        feature["projections"]["backward"] = {"from": "above.state"}
    layers = [
        {"name": "fine", "features": [{"name": "image", "input": True}, fine]},
        {"name": "coarse", "scale": ratio, "features": [coarse]},
        {"name": "top", "scale": "global", "features": [top]},
    ]
    size, outputs = {"height": 5, "width": width}, {"map": "fine.state", "code": "top.state"}
    return load_network({"napc": 1, "size": size, "steps": 3, "border": "edge", "layers": layers, "outputs": outputs})


CASES = [(16, 2, 2), (16, 7, 2), (16, 18, 3), (8, 2, 3), (8, 4, 2)]


@pytest.mark.parametrize(("lanes", "width", "ratio"), CASES)
def test_outputs_and_gradients(lanes, width, ratio, monkeypatch):
    monkeypatch.setattr(devices.Cpu, "facts", lambda _: {"threads": 2, "lanes": lanes, "shared_limit": 0})
    network, random = pyramid(width, ratio), np.random.default_rng(0)
    inputs = {"image": random.random((2, 1, 5, width), np.float32)}
    net, expected = compile_plan(network, "cpu", "columns"), napc.compile(network, "reference").run(inputs)
    for name, output in net.run(inputs).items():
        assert relative_error(output, expected[name]) < 1e-5
    found, wanted = (each.pullback(inputs, expected) for each in (net, compile_plan(network, "cpu", "examples")))
    assert relative_error(found[0].vector, wanted[0].vector) < 1e-5
    assert relative_error(found[1]["image"], wanted[1]["image"]) < 1e-5


def test_these_cases_take_every_number_of_channels():
    seen = set()
    for lanes, *shape in CASES:
        (plan,) = (c for c in choices(pyramid(*shape), Layout()) if c.name == f"gradient_columns_usual_x{lanes}")
        tiles = [own.tile for own in plan.schedule.updates.values() if own.tile.interleaved]
        seen |= {(lanes, tile.channels_per_vector) for tile in tiles}
    assert seen == {(16, 2), (16, 4), (16, 8), (16, 16), (8, 2), (8, 4), (8, 8)}
