"""Unsupervised training, on synthetic bars."""

import numpy as np
import pytest
import yaml
from training import QUIETLY

import napc
from napc.learn.config import read_recipe
from napc.learn.loop import TrainingError
from napc.learn.rules.hebbian import Hebbian
from napc.spec import SpecError, load_network

TEXT = """\
napc: 1
name: bars
size: {height: 4, width: 4}
steps: 1
layout: {cpu: {plan: examples}}
layers:
  - name: pixels
    features:
      - {name: image, input: true}
      - {name: sum, projections: {all: {from: image, weights: 1}}}
  - name: bars
    scale: 4
    features:
      - &inhibitory {name: inhibitory, projections: {shrink: {from: below.sum, weights: mean}}}
      - name: cells
        count: 4
        transfer: p_sat
        projections:
          specific: {from: below.image, sign: positive, gain: learn}
          unspecific: &unspecific {from: inhibitory, weights: -1, gain: learn}
      - &sum {name: sum, projections: {all: {from: cells, weights: 0.25}}}
  - name: top
    scale: 4
    features:
      - *inhibitory
      - name: cells
        count: 2
        transfer: p_sat
        projections:
          specific: {from: below.cells, sign: positive, gain: learn}
          unspecific: *unspecific
      - *sum
outputs: {bars: bars.cells}
"""
SPEC = yaml.safe_load(TEXT)
NETWORK = load_network(SPEC)
WEIGHTS, EXCITATION, INHIBITION = (f"bars.cells.{n}" for n in ("specific.weights", "specific.gain", "unspecific.gain"))
BARS = np.zeros((4, 1, 4, 4), np.float32)
BARS[0, 0, 1] = BARS[1, 0, 2] = BARS[2, 0, :, 1] = BARS[3, 0, :, 2] = 1


def train(spec=NETWORK, **settings):
    data = {} if "batches" in settings else {"inputs": BARS}
    return napc.train(spec, **QUIETLY | data | {"rule": "hebbian", "updates": 10} | settings)


def test_an_update_follows_the_books_equations():
    rule = Hebbian(NETWORK, NETWORK.features["bars.cells"])
    parameters = {WEIGHTS: np.full((4, 1, 4, 4), 1 / 16), EXCITATION: np.full(4, 2.0), INHIBITION: np.full(4, 0.005)}
    cells = np.array([0.2, 0.5, 0.1, 0])
    sums = {"bars.inhibitory": np.full((1, 1, 1, 1), 0.6), "bars.sum": np.full((1, 1, 1, 1), 0.2)}
    loss = rule.learn({"pixels.image": BARS[:1], "bars.cells": cells.reshape(1, 4, 1, 1), **sums}, parameters, 0.25)

    grown = np.full((4, 4), 1 / 16)
    grown[1] += (0.5 - 0.2) * np.array([2**0.5 - 1, 1, 1, 2**0.5 - 1])
    np.testing.assert_allclose(parameters[WEIGHTS][1, 0], grown / grown.sum(), rtol=1e-6)
    np.testing.assert_allclose(parameters[WEIGHTS][[0, 2, 3]], 1 / 16)
    completeness = 0.1 / 4 * cells * (0.6 - 0.2)
    inhibition = 0.005 + 0.1 * np.array([-1 / 3, 1, -1 / 3, -1 / 3]) - completeness
    excitation = 2 + completeness + 0.1 * np.array([0, 0.75 - 0.5, 0, 0]) - inhibition * [1, 0, 1, 1]
    np.testing.assert_allclose(parameters[INHIBITION], inhibition * [0, 1, 0, 0], rtol=1e-6)
    np.testing.assert_allclose(parameters[EXCITATION], excitation, rtol=1e-6)
    assert loss == 0.25**2


def test_only_active_peaks_and_ridges_learn():
    below = np.array([[[[1, 2, 1], [2, 4, 2], [1, 2, 3]]]], np.float32)
    cells = np.ones((1, 4, 3, 3), np.float32)
    cells[0, :, 0, 1] = 0
    found = Hebbian(NETWORK, NETWORK.features["bars.cells"]).contests({"bars.inhibitory": below, "bars.cells": cells})
    assert found[0].tolist() == [[0, 0, 0], [1, 1, 1], [0, 1, 1]]


def test_each_bar_gets_a_feature_of_its_own():
    net = train(updates=400).net
    answers = net.run({"image": BARS})["bars"][:, :, 0, 0]
    assert sorted(answers.argmax(axis=1)) == [0, 1, 2, 3]
    np.testing.assert_allclose(answers.max(axis=1), 0.75, atol=0.05)
    np.testing.assert_allclose((net.parameters[WEIGHTS][answers.argmax(axis=1)] * BARS).sum(axis=(1, 2, 3)), 1, 0.01)


def test_a_feature_finishes_before_the_next_begins():
    both, lower = train(updates=10).net.parameters, train(updates=5, freeze=["top"]).net.parameters
    np.testing.assert_array_equal(both[WEIGHTS], lower[WEIGHTS])
    assert lower["top.cells.specific.gain"].tolist() == [1, 1]
    assert both["top.cells.specific.gain"].min() > 1


def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path):
    out, batches = tmp_path / "bars.safetensors", [(BARS, None)] * 10
    assert train(batches=iter(batches[:7]), out=out).stopped == "data"
    train(batches=batches, out=out, resume=True)
    resumed = napc.compile(NETWORK, "cpu", weights=out).parameters.vector
    np.testing.assert_array_equal(resumed, train(batches=batches).net.parameters.vector)


def test_blank_pictures_teach_nothing_and_a_nan_stops_the_run():
    assert train(inputs=0 * BARS).net.parameters[EXCITATION].tolist() == [2] * 4
    with pytest.raises(TrainingError, match='update 2: input "image" holds a NaN'):
        train(batches=[(BARS, None), (BARS * np.nan, None)])


def test_a_rule_and_an_optimizer_replace_each_other():
    supervised = load_network(SPEC | {"train": {"targets": "a", "optimizer": "rprop", "rate": 5, "batch": 7}})
    recipe = read_recipe(supervised, {"rule": "hebbian"})
    assert (recipe.rule, recipe.data["targets"], recipe.rate, recipe.batch) == ({"hebbian": {}}, {}, 1, 7)
    recipe = read_recipe(load_network(SPEC | {"train": {"rule": "hebbian", "rate": 5}}), {"optimizer": "adam"})
    assert (recipe.rule, recipe.rate) == (None, 0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rule": "hebian"}, 'there is no rule "hebian"; did you mean "hebbian"'),
        ({"rule": {"hebbian": {"activty": 1}}}, 'unknown key "activty"; did you mean "activity"'),
        ({"targets": BARS}, 'an unsupervised rule has no use for "targets"'),
        ({"momentum": 0.5}, 'an unsupervised rule has no "momentum"'),
        ({"inputs": None}, 'input "image" has no data; pass --input image=PATH'),
        ({"updates": 1}, "2 features learn in turn, so the run needs at least 2 updates"),
        ({"freeze": ["*.weights"]}, "the rule hebbian has no weights to train"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises((SpecError, napc.ArgumentError), match=message):
        train(**settings)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("count: 2", "count: 1", '"top.cells": its channels compete.*name it in `freeze`'),
        ("below.cells, sign: positive", "below.cells", '"top.cells": .* with `sign: positive`'),
        ("cells, sign: positive, gain: learn", "cells, sign: positive", 'projection "specific" needs `gain: learn`'),
        ("weights: -1", "weights: 1", '"bars.cells": it needs exactly one inhibitory projection'),
        ("      - *sum\n", "", '"top.cells": it needs a feature of one channel in its layer that sums it'),
    ],
)
def test_a_feature_that_does_not_fit_is_named(old, new, message):
    with pytest.raises(napc.ArgumentError, match=message):
        train(yaml.safe_load(TEXT.replace(old, new)))
