"""The compiler's own choices, written as a layout and read back, give the same kernels."""

import os
import random
from dataclasses import replace

import pytest
import yaml
from test_random_layouts import random_layout

from napc.bench.workload import Workload
from napc.bundle.layout_file import load_layout
from napc.schedule.cuda.machine import CARDS
from napc.schedule.layout import Layout, TargetLayout
from napc.spec import load_network
from napc.tuning.explain import plan_call
from napc.tuning.layout_text import layout_text
from napc.tuning.own_layout import not_followed, own_layout
from random_specs import random_spec

SEEDS = range(*map(int, os.environ.get("NAPC_TEST_OWN_LAYOUT_SEEDS", "0:6").split(":")))


def round_trip(network, layout, workload, target, lanes=16, threads=2):
    facts = CARDS["sm_90"].facts() if target == "cuda" else {"threads": threads, "lanes": lanes, "shared_limit": 0}
    first = plan_call(network, layout, workload, target, facts, 1 << 34)
    text = layout_text(own_layout(network, layout, first), [target], [])
    written = load_layout(network, yaml.safe_load(text))
    second = plan_call(network, written, workload, target, facts, 1 << 34)
    assert second.plan.name == f"{first.plan.name}_case1"
    assert str(second.plan.schedule).partition("forward")[2] == str(first.plan.schedule).partition("forward")[2], text
    assert second.plan.source.replace("_case1", "") == first.plan.source, text
    assert second.buffers == first.buffers, text
    assert [each[:4] for each in second.launches()] == [each[:4] for each in first.launches()]
    assert not list(not_followed(written, second))
    return text


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("seed", SEEDS)
def test_random_specs(seed, target):
    rng, network = random.Random(seed), load_network(random_spec(seed))
    has_size = not network.tied and any(feature.scale for feature in network.inputs.values())
    size = rng.choice([None, (37, 53), (1500, 2000)]) if has_size else None
    batch = 1 if size == (1500, 2000) else rng.choice([1, 40, 3000])
    workload = Workload(batch, size, None, not network.is_serial and size != (1500, 2000) and rng.random() < 0.6)
    layout = load_layout(network, random_layout(network, target, seed)) if seed % 3 == 2 else Layout()
    round_trip(network, layout, workload, target, rng.choice([4, 8, 16]), rng.choice([1, 2, 8]))


@pytest.mark.parametrize(
    ("name", "precision", "workload", "target", "shown"),
    [
        ("growing_nca", "bfloat16", Workload(2, gradient=True), "cpu", "bfloat16: true"),
        ("growing_nca", "bfloat16", Workload(64), "cuda", "tensor_cores: true"),
        ("video_gru", "float32", Workload(2, gradient=True), "cpu", "winograd: true"),
        ("video_gru", "bfloat16", Workload(8), "cuda", "tensor_cores: true"),
        ("digit_classifier", "float32", Workload(1), "cpu", "channels_per_vector: 16"),
        ("super_resolution", "float32", Workload(2000, (64, 64), gradient=True), "cuda", "block_tiles"),
        ("contrast_norm", "float32", Workload(1, (1080, 1920)), "cuda", "pooled: true"),
    ],
)
def test_the_forms_that_small_random_specs_lack(name, precision, workload, target, shown):
    network = replace(load_network(name), precision=precision)
    assert shown in round_trip(network, Layout(TargetLayout("columns")), workload, target)
