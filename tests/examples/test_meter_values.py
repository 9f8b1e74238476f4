"""The meter value example, on a few synthetic marks."""

from argparse import Namespace

import numpy as np
import pytest

import napc
from examples.meter_values import classifiers, preprocessing, recognize, synthetic
from examples.rejection import reject_curve


def codes(*marks):
    """From each digit's activities by class."""
    return np.array([[[side.get(number, 0) for number in range(10)] for side in mark] for mark in marks], np.float32)


def test_values_have_the_frequencies_of_the_book():
    values = synthetic.draw_values(50_000, np.random.default_rng(0))
    assert (values == 460).mean() == pytest.approx(0.581, abs=0.01)
    assert np.isin(values, list(synthetic.COUNTS)).mean() == pytest.approx(0.992, abs=0.002)


def test_a_seed_fixes_the_marks():
    first, again, other = (synthetic.marks(3, seed).blocks for seed in (0, 0, 1))
    assert first.shape == (3, 1, 16, 32) and (first == again).all() and (first != other).any()


@pytest.mark.parametrize(("top", "left"), [(4, 6), (9, 14)])
def test_the_block_is_centred_on_the_second_gap_from_the_right(top, left):
    region = np.full((24, 48, 3), 200, np.uint8)
    for column in range(left, left + 28, 7):
        region[top : top + 10, column : column + 4] = (190, 60, 120)
    inked = preprocessing.block(region) > 0.2
    assert np.flatnonzero(inked[8, 8:24]).tolist() == [3, 4, 5, 6, 10, 11, 12, 13]
    assert np.flatnonzero(inked[:, 12]).tolist() == list(range(3, 13))


def test_slant_is_removed():
    ink = np.zeros((24, 48))
    ink[8 + np.arange(48) // 8, np.arange(48)] = 1
    assert np.ptp(preprocessing.deslanted(ink).argmax(axis=0)) <= 1


def test_blank_paper_gives_blank_pictures():
    block = preprocessing.block(np.full((24, 48, 3), 200, np.uint8))
    assert block.shape == (16, 32) and not block.any() and not preprocessing.digit(block, 0).any()


def test_only_doubtful_digits_are_combined():
    block, digits = codes([{4: 1}, {6: 0.5, 4: 0.4}]), codes([{9: 1}, {4: 1}])
    assert classifiers.combined(block, digits) == pytest.approx(codes([{4: 1}, {6: 0.25, 4: 0.7}]))


def test_the_least_confident_marks_are_rejected_first():
    found = codes([{4: 1}, {6: 0.9}], [{4: 1}, {4: 0.2}], [{9: 0.8}, {6: 1}], [{4: 0.5}, {6: 1}])
    assert reject_curve(found, np.array([[4, 6]] * 4)) == pytest.approx([2 / 4, 1 / 3, 1 / 2, 0])


def test_the_example_publishes_what_it_prints(published, monkeypatch):
    for name, value in {"TRAINED": 32, "VALIDATED": 32, "TESTED": 32, "HIDDEN": (16,)}.items():
        monkeypatch.setattr(recognize, name, value)
    assert len(published(recognize.recognize, "meter_values", updates=2)) == 8


def test_the_hebbian_start_trains_the_feature_layers_alone(published):
    marks = synthetic.marks(32, 0)
    start = classifiers.sparse_start(classifiers.Lessons(marks, marks, Namespace(updates=24, threads=1)))
    for layer in ("edges", "strokes", "parts"):
        assert start[f"{layer}.excitatory.specific.weights"].sum(axis=(1, 2, 3)) == pytest.approx(1, abs=1e-4)
    top = "value.digits.forward.weights"
    assert (start[top] == napc.compile("meter_value").parameters[top]).all()
