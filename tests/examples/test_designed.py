"""The defining property of each hand-designed network, and its command."""

import numpy as np
import pytest
from drawn import drawn_digits

import napc
from benchmarks import pages
from examples import mnist
from examples.designed import binarization, fit_gains, invariant_features, postcodes, update_modes
from napc.spec import load_network


def test_buffered_is_slow_scan_is_lopsided_and_activity_is_neither():
    by_mode = update_modes.histories(update_modes.plateau())
    steps = {mode: update_modes.settling_step(history) for mode, history in by_mode.items()}
    assert max(steps["scan"], steps["activity"]) < steps["buffered"]
    assert update_modes.asymmetry(by_mode["scan"]) > 0.5
    assert max(update_modes.asymmetry(by_mode[mode]) for mode in ("buffered", "activity")) < 1e-4


def test_the_scan_is_equation_4_10():
    history = update_modes.histories(update_modes.plateau())["scan"]
    cells = np.pad(history[0], 1).astype(float)
    for found in history[1:4]:
        for i in range(1, len(cells) - 1):
            cells[i] = np.clip(cells[i] + (cells[i - 1] + cells[i + 1]) / 2 - 0.5, 0, 1)
        assert found == pytest.approx(cells[1:-1], abs=1e-5)


def test_the_filters_follow_from_table_4_2():
    binomial, phases = np.array([1, 7, 21, 35, 35, 21, 7, 1]), np.pi / 2 * np.arange(-3, 5)
    projections = load_network("invariant_features").features["sensor.energy"].projections
    for projection, wave in zip(projections, (np.sin, np.cos), strict=True):
        assert projection.weights.fixed.ravel() == pytest.approx((wave(phases) - 1 / 16) * binomial / 32)


def test_top_features_vary_ten_times_less_under_shifts_than_between_patterns():
    signals = invariant_features.moving_patterns(30, np.random.default_rng(1))
    under_shifts, between_patterns = invariant_features.variation(invariant_features.top_features(signals))
    assert between_patterns > 10 * under_shifts > 0


def test_binarization_settles_and_breaks_fewer_strokes_than_any_threshold():
    rng = np.random.default_rng(0)
    ink = postcodes.write(drawn_digits(), rng)
    scans = postcodes.scan(ink, rng)
    net = napc.compile("handwriting_binarization")
    found, changes = map(np.array, zip(*(binarization.iterate(net, picture) for picture in scans), strict=True))
    assert changes[:, -1].max() < 1e-5
    assert (found[:, net.steps - 1] != found[:, -1]).mean() < 1e-3
    ours = postcodes.score(found[:, net.steps - 1], ink)
    theirs = postcodes.score(binarization.thresholded(scans, ink)["Best threshold"], ink)
    assert ours.broken < theirs.broken and ours.specks < theirs.specks and ours.f_measure > theirs.f_measure


def test_the_specs_gains_are_those_that_the_fit_published():
    features, page = load_network("handwriting_binarization").features, (pages.DOCS / "results.md").read_text()
    assert set(fit_gains.learning_network(1).parameters) == {f"{name}.gain" for name in fit_gains.START}
    for name, start in fit_gains.START.items():
        feature, _, projection = name.rpartition(".")
        (gain,) = {gain for p in features[feature].projections if p.name == projection for gain in p.gain.fixed}
        assert f"| `{name}` | {start:g} | {gain:.2f} |" in page


def test_the_score_counts_gaps_missing_digits_and_specks():
    ink = np.zeros((1, 9, 4 * postcodes.PITCH), bool)
    for digit in range(4):
        ink[0, 2, digit * postcodes.PITCH + 5 :][:10] = True
    found = ink.copy()
    found[0, 2, 9] = found[0, 2, -postcodes.PITCH :] = False
    found[0, 7, 60] = found[0, 3:6, 55] = True  # a speck, and a spur that is none
    assert postcodes.score(found, ink) == pytest.approx((0.5, 1, 2 * 29 / (33 + 40)))


@pytest.mark.parametrize(
    "example", [update_modes.update_modes, invariant_features.invariant_features, binarization.binarization]
)
def test_a_command_publishes_what_it_prints(monkeypatch, published, example):
    monkeypatch.setattr(mnist, "load", lambda *arguments: drawn_digits()[:5])
    monkeypatch.setattr(invariant_features, "PATTERNS", 30)
    assert len(published(example, example.__name__, data=None)) > 4
