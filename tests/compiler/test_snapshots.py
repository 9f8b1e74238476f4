"""Generated code is read by people, so changes to it are looked at. NAPC_RENEW_SNAPSHOTS=1 accepts them."""

import os
from pathlib import Path

import pytest

from napc.bundle.choices import choices
from napc.schedule.layout import Layout
from napc.spec import load_network
from plans import one_layer

STATE = {
    "name": "state",
    "count": 4,
    "transfer": "sigmoid",
    "projections": {"input": {"from": "image"}, "lateral": {"from": "state", "window": 3}},
}


@pytest.mark.parametrize(("plan", "suffix"), [("run_columns_any_x16", "c"), ("gradient_tiled_usual", "cu")])
def test_the_kernels_are_as_last_read(plan, suffix):
    network = load_network(one_layer(STATE, height=64, width=64, steps=5, name="small", border="wrap"))
    (source,) = (each.source for each in choices(network, Layout()) if each.name == plan)
    kernels, path = source[source.index("/* Updates") :], Path(__file__).parent / "snapshots" / f"{plan}.{suffix}"
    if os.environ.get("NAPC_RENEW_SNAPSHOTS"):
        path.write_text(kernels)
    assert kernels == path.read_text()
