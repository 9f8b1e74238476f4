import re

import numpy as np
import pytest
import yaml
from pyramids import pyramid

import napc
from commands import ADDER, refusal, write_spec
from napc.bundle.choices import choices
from napc.bundle.layout_file import as_written, load_layout
from napc.schedule.layout import Layout, Settings, TargetLayout
from napc.spec import load_network
from napc.tuning.layout_text import layout_text

NETWORK = load_network(pyramid())
FULL = {
    "history": 2,
    "memory": 8_000_000,
    "cpu": {"plan": "examples", "threads": 2, "history": 3, "registers": [4, 1, 3], "channel_order": "hwc"},
    "cuda": {"plan": "tiled", "threads": 64, "fuse": False, "layers": {"level1": {"tile": [2, 8]}}},
}


def errors(layout, network=NETWORK):
    with pytest.raises(napc.SpecError) as raised:
        load_layout(network, layout)
    return list(raised.value.messages)


def test_a_mapping_a_file_a_section_and_a_layout_are_the_same(tmp_path):
    expected = Layout(
        TargetLayout("examples", 2, Settings((4, 1, 3), channel_order="hwc"), history=3),
        TargetLayout("tiled", 64, Settings(fuse=False), {"level1": Settings(tile=(2, 8))}),
        history=2,
        memory=8_000_000,
    )
    file = write_spec(tmp_path / "a.yaml", layout_text(expected, ["cpu"], ["A heading."]))
    for source in (FULL, file, str(file), expected):
        assert load_layout(NETWORK, source) == expected
    assert load_layout(load_network(pyramid(layout=FULL))) == expected
    assert as_written(expected) == FULL


def test_an_argument_replaces_the_sections_that_it_has():
    network = load_network(pyramid(layout={"history": 2, "cpu": {"plan": "sweep"}, "cuda": {"threads": 64}}))
    layout = load_layout(network, {"cpu": {"threads": 1}})
    assert layout == Layout(TargetLayout(threads=1), TargetLayout(threads=64), history=2)
    assert load_layout(network, {"cpu": {}}).cpu == TargetLayout()
    assert load_layout(network, Layout()) == Layout()


def test_a_level_overrides_its_repeated_layer_and_that_the_whole_network():
    layers = {"level1": {"registers": [1, 2, 1]}, "level": {"registers": [2, 2, 1], "fuse": False}}
    own = load_layout(NETWORK, {"cpu": {"registers": [4, 1, 1], "channel_order": "chw", "layers": layers}}).cpu
    assert own.of("camera") == Settings((4, 1, 1), channel_order="chw")
    assert own.of("level0") == Settings((2, 2, 1), channel_order="chw", fuse=False)
    assert own.of("level1") == Settings((1, 2, 1), channel_order="chw", fuse=False)


def test_a_setting_that_belongs_to_one_plan_selects_it():
    layout = load_layout(NETWORK, {"cpu": {"channel_order": "hwc"}, "cuda": {"tile": [10, 20]}})
    assert (layout.cpu.plan, layout.cuda.plan, layout.cuda.threads) == ("examples", "tiled", 224)


@pytest.mark.parametrize(("text", "size"), [("8MB", 8_000_000), ("1.5 GiB", 3 << 29), ("64 kb", 64_000), (1e6, 10**6)])
def test_amounts_of_memory(text, size):
    assert load_layout(NETWORK, {"memory": text}).memory == size


@pytest.mark.parametrize(
    "own",
    [
        {"cpu": {"registers": [2, 3, 1]}},
        {"cpu": {"channel_order": "chw"}},
        {"cuda": {"plan": "tiled", "threads": 96}},
        {"cuda": {"tile": [3, 5]}},
        {"cuda": {"plan": "tiled", "registers": [2, 3, 1]}},
        {"cuda": {"plan": "tiled", "channel_order": "hwc"}},
    ],
    ids=str,
)
def test_a_setting_reaches_every_plan_of_its_target_and_no_other(own):
    def sources(layout):
        offered = choices(NETWORK, load_layout(NETWORK, layout))
        return {(c.target, c.name): c.source for c in offered if c.entry == "run"}

    default = sources({"cuda": {"plan": "tiled"}})
    for (target, name), source in sources({"cuda": {"plan": "tiled"}} | own).items():
        assert (source != default[target, name]) == (target in own), name


# Where the fault is, the layout with a hole for that value, the value, and the message before the fix.
IMPOSSIBLE = [
    ("cuda.threads", "{cuda: {threads: %s}}", 100, "a block's threads are a multiple of 32 up to 1024, not 100"),
    ("cuda.threads", "{cuda: {threads: %s}}", 2048, "a block's threads are a multiple of 32 up to 1024, not 2048"),
    ("cpu.threads", "{cpu: {threads: %s}}", 5000, "5000 threads are over the limit of 1024"),
    (
        "cuda.tile",
        "{cuda: {threads: 64, tile: %s}}",
        [8, 16],
        "the tile [8, 16] takes 128 threads, and a block has 64",
    ),
    (
        "cpu.layers.level.registers",
        "{cpu: {layers: {level: {registers: %s}}}}",
        [4, 4, 4],
        "[4, 4, 4] takes 69 registers, and the largest processors have 32 vector registers",
    ),
    (
        "cuda.registers",
        "{cuda: {threads: 1024, registers: %s}}",
        [4, 8, 2],
        "[4, 8, 2] takes 69 registers, and a thread in a block of 1024 can spare 40",
    ),
    (
        "cuda.registers",
        "{cuda: {registers: %s}}",
        [99999, 99999, 99999],
        "[99999, 99999, 99999] takes 39,999,200,009 registers, and a thread can spare 231",
    ),
    (
        "cpu.channel_order",
        "{cpu: {plan: columns, channel_order: %s}}",
        "hwc",
        "the plan columns loads neighbouring columns as one vector, and hwc stores them apart",
    ),
    (
        'cpu.features."level.state".weight_gradient.registers',
        "{cpu: {features: {level.state: {weight_gradient: {registers: %s}}}}}",
        [4, 4, 3, 3],
        "[4, 4, 3, 3] takes 149 registers, and the largest processors have 32 vector registers",
    ),
    ("memory", "{memory: %s}", 100, "even a run of one example takes"),
]


@pytest.mark.parametrize(("where", "layout", "value", "limit"), IMPOSSIBLE)
def test_an_impossible_layout_is_refused_with_one_that_fits(where, layout, value, limit):
    (message,) = errors(yaml.safe_load(layout % str(value)))
    assert message.startswith(f"layout.{where}: {limit}")
    load_layout(NETWORK, yaml.safe_load(layout % re.search(r"; (.*?) fits", message)[1]))


def test_plans_that_cannot_run_the_network():
    assert errors({"cpu": {"plan": "sweep"}}, load_network(pyramid(border="wrap"))) == [
        "layout.cpu.plan: a sweep holds only a few rows at a time, and camera.image wraps around; columns fits"
    ]
    (message,) = errors({"cuda": {"plan": "resident"}}, load_network(pyramid(size={"height": 480, "width": 640})))
    assert re.fullmatch(
        r"layout.cuda.plan: resident takes [\d,]+ KiB of shared memory, "
        r"and the largest cards give a block 227 KiB; tiled fits",
        message,
    )
    with_top = pyramid()
    with_top["layers"].append(
        {"name": "top", "scale": "global", "features": [{"name": "f", "projections": {"p": {"from": "below.state"}}}]}
    )
    assert (
        "and a global layer has a weight for each cell; columns fits"
        in errors({"cpu": {"plan": "sweep"}}, load_network(with_top))[0]
    )
    scanned = yaml.safe_load(ADDER)
    scanned["layers"][0]["features"][1]["update"] = "scan"
    for own in ({"plan": "sweep"}, {"channel_order": "hwc"}):
        assert "pixels.total is updated a cell at a time" in errors({"cpu": own}, load_network(scanned))[0]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"history": 2, "cuda": {"plan": "resident"}}, "history: the resident plan runs all steps in one launch"),
        ({"cuda": {"plan": "resident", "tile": [2, 2]}}, "cuda.tile: a resident block covers a whole example"),
        ({"cuda": {"layers": {"camera": {"tile": [2, 2]}}}}, 'tile: layer "camera" has no overlapping windows'),
        ({"cpu": {"layers": {"levl": {}}}}, 'there is no layer "levl"; did you mean "level"?'),
        ({"cpu": {"tile": [2, 2]}}, 'layout.cpu.tile: unknown key "tile"; choose from plan, threads'),
        ({"cpu": {"plan": "tiled"}}, '"plan" must be examples, columns or sweep, not "tiled"'),
        ({"cuda": {"registers": [4, 2]}}, "must be a list of channels, rows and columns, not a list of 2"),
        ({"history": 0}, '"history" must be a whole number from 1 to 100000, not 0'),
        ({"memory": "8 bananas"}, '"8 bananas" is not an amount of memory; write a number and one of kB'),
        (Layout(cuda=TargetLayout(threads=33)), "layout.cuda.threads: a block's threads are a multiple of 32"),
        ({"cpu": {"features": {"level1.stat": {}}}}, 'there is no feature "level1.stat"; did you mean "level1.state"?'),
        ({"cpu": {"operations": {"level1.stat error": {}}}}, 'there is no feature "level1.stat"; did you mean'),
        ({"cpu": {"operations": {"state": {}}}}, 'there is no operation "state"; napc explain shows their names'),
        ({"cpu": {"features": {"level.state": {"fuse": False}}}}, '"fuse" holds for whole layers; move it under'),
        ({"cpu": {"layers": {"level": {"deferred": True}}}}, '"deferred" is for weight gradients; move it under'),
        ({"cpu": {"weight_gradient": {"registers": [1, 1, 1]}}}, "a weight gradient's registers are channels, source"),
        ({"cpu": {"registers": [1, 1, 1, 1]}}, 'a list of 4 belongs under "weight_gradient"'),
        ({"cpu": {"forward": {"backward": {}}}}, 'these settings are for one pass already; move "backward"'),
        ({"cuda": {"weight_gradient": {"tile": [2, 2]}}}, '"tile" is for updates, and not for weight gradients'),
        ({"cpu": {"when": {"batch": 1}}}, 'layout.cpu.when: "when" belongs in an item of "calls"'),
        ({"cpu": {"calls": [{"plan": "sweep"}]}}, 'layout.cpu.calls[0]: the key "when" is missing'),
        ({"cpu": {"calls": [{"when": {"batch": [4, 2]}}]}}, "no batch lies from 4 to 2; write [2, 4]"),
        ({"cuda": {"calls": [{"when": {}, "threads": 50}]}}, "calls[0].threads: a block's threads are a multiple"),
        (5, "layout: a layout must be a mapping, not 5"),
    ],
)
def test_other_faults(layout, message):
    (found,) = errors(layout)
    assert message in found


def test_registers_for_a_network_without_sums_are_refused():
    assert errors({"cpu": {"registers": [1, 2, 2]}}, load_network(yaml.safe_load(ADDER))) == [
        "layout.cpu.registers: the network has no window sum to keep in registers; remove this"
    ]


def test_history_on_the_cpu_goes_with_a_resident_gpu():
    layout = load_layout(NETWORK, {"cpu": {"history": 2}, "cuda": {"plan": "resident"}})
    assert (layout.history_on("cpu"), layout.history_on("cuda")) == (2, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("napc: 1\ncuda:\n  threads: 50\n", ":3:3: a block's threads are a multiple of 32 up to 1024, not 50; 64 fits"),
        ("napc: 1\ncpu: {plan: colums}\n", ':2:13: "plan" must be examples, columns or sweep, not "colums"; did you'),
        ("cpu: {}\n", ':1:1: the key "napc" is missing; start the file with "napc: 2"'),
        ("napc: 3\n", ':1:7: "napc" must be 1 or 2, the versions of layouts that this napc reads'),
        ("", ':1:1: the layout is empty; it needs at least "napc: 2"'),
        (ADDER, ":1:1: this is a spec, not a layout"),
        (None, ": cannot be read: No such file or directory"),
    ],
)
def test_a_fault_in_a_file_has_its_place(tmp_path, text, message):
    file = tmp_path / "a.yaml"
    if text is not None:
        file.write_text(text)
    (found,) = errors(file)
    assert found.startswith(f"{file}{message}")


def test_a_fault_in_the_spec_s_section_has_its_place(tmp_path):
    spec = write_spec(tmp_path / "a.yaml", ADDER + "layout:\n  cuda: {threads: 40}\n")
    assert refusal("check", spec).startswith(f"{spec}:15:10: a block's threads are a multiple of 32")


def test_a_call_that_cannot_have_its_layout_warns():
    spec, wide = yaml.safe_load(ADDER), {"image": np.ones((4, 600))}
    with pytest.warns(UserWarning, match="asks for the resident plan, but this call runs run_tiled.*4 by 6 pixels"):
        napc.compile(spec, "cuda-sim", layout={"cuda": {"plan": "resident"}}).run(wide)


def test_a_call_keeps_to_its_memory_or_is_refused():
    net = napc.compile(yaml.safe_load(ADDER), "cpu", layout={"memory": "100 kB"}, threads=16)
    image = {"image": np.ones((64, 1, 40, 3000))}
    assert (net.run(image)["total"] == 0.5).all()
    with pytest.raises(napc.ArgumentError, match="bytes of working memory, and the layout allows 100,000; allow more"):
        net.loss_and_grad(image, {"total": image["image"]})
