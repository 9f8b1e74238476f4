"""The two examples that learn without labels, on synthetic digits and objects."""

import numpy as np
import pytest
from drawn import drawn_digits
from scipy import ndimage

import napc
from examples import mnist
from examples.sparse_features import digits, hierarchy
from examples.sparse_profiles import coil, recognition
from napc.spec import load_network


def test_a_slanted_stroke_comes_out_upright_and_24_pixels_high():
    rows, columns = np.nonzero(digits.normalised(drawn_digits()[2:3])[0, 0] > 0.5)
    assert (rows.min(), rows.max()) == (4, 27) and abs(np.polyfit(rows, columns, 1)[0]) < 0.05
    assert columns.mean() == pytest.approx(15.5, abs=0.5)


def test_edges_of_all_orientations_emerge_and_win_equally_often():
    angles = np.arange(0, 360, 15)
    y, x = np.mgrid[-15.5:16, -15.5:16]
    across = [np.cos(a) * y + np.sin(a) * x for a in np.radians(angles)]
    bars = np.array([(2 - abs(side - 2)).clip(0, 1) * (np.hypot(y, x) < 12) for side in across], np.float32)[:, None]
    frozen = ["lines", "strokes", "curves", "digits"]
    net = napc.train("sparse_features", bars, freeze=frozen, updates=400, batch=24, progress=False).net
    wins = (hierarchy.contests(net, bars)["edges"] > 0).sum(axis=(2, 3))
    shares = wins.sum(axis=0) / wins.sum() * 8
    assert 0.6 < shares.min() <= shares.max() < 1.4
    tuning = np.exp(2j * np.radians(angles)) @ wins / wins.sum(axis=0)  # of length 0 for a feature without a preference
    assert abs(tuning).min() > 0.5 and abs(tuning.mean()) < 0.3


def test_the_classifier_is_1920_128_10():
    weights = [p for p in load_network("digit_classifier").parameters.values() if p.name.endswith("weights")]
    assert sum(np.prod(p.shape) for p in weights) == 1920 * 128 + 128 * 10


def test_the_hierarchy_publishes_what_it_prints(published, monkeypatch):
    data = {"images": np.tile(drawn_digits(), (2, 1, 1)), "labels": np.arange(30, dtype=np.uint8) % 3}
    monkeypatch.setattr(mnist, "load", lambda part, kind, folder: data[kind])
    assert len(published(hierarchy.hierarchy, "sparse_features", data=None, updates=5)) == 12


def objects():
    """Six textured discs, each in 8 views that turn a little."""
    disc = np.hypot(*np.mgrid[-31.5:32, -31.5:32]) < 20
    textures = ndimage.gaussian_filter(np.random.default_rng(0).random((6, 64, 64)), (0, 2, 2)) > 0.5
    views = [ndimage.rotate(disc * (0.4 + 0.5 * textures), turn, (1, 2), False, order=1) for turn in range(8)]
    return np.stack(views, axis=1).astype(np.float32)


def test_clutter_stays_behind_the_object():
    views = objects()
    masks = coil.silhouettes(views)
    cluttered = coil.clutter(views[:3], masks[:3], views[3:], masks[3:], np.random.default_rng(0))
    on_object = masks[:3] == 1
    assert (cluttered[on_object] == views[:3][on_object]).all() and cluttered[~on_object].mean() > 0.1


def test_the_nearest_stored_view_names_the_object():
    stored = np.array([[0, 5], [10, 6]], np.float32).reshape(2, 2, 1, 1)
    seen = np.array([[1], [5.9]], np.float32).reshape(2, 1, 1, 1)
    trial = recognition.Trial(stored, (seen, seen[::-1]))
    assert recognition.recognised(lambda views: views.reshape(-1, 1), trial, [1, 2]).tolist() == [[1, 1], [0, 0]]


def test_the_experiments_publish_what_they_print_and_no_weights(published, monkeypatch, tmp_path):
    monkeypatch.setattr(coil, "load", lambda path: objects())
    monkeypatch.setattr(recognition, "SPARSENESS", (0.5,))
    rows = published(recognition.recognition, "sparse_profiles", data=None, seeds=2)
    assert rows[4].startswith("| Learned profiles | 100.0") and not (tmp_path / "specs").exists()
