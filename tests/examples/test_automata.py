"""The shipped automaton, through its example and its command."""

import numpy as np
from PIL import Image

from commands import succeed
from examples.automata import grow


def test_the_shipped_fish_grows_lasts_and_heals(published, monkeypatch):
    monkeypatch.setattr(grow, "RUNS", 2)
    worst = published(grow.grow, "growing_fish", drawing="fish", weights="growing_nca")[-1]
    grown, late, wounded, healed = map(float, worst.split("|")[2:-1])
    assert max(grown, late, healed) <= 1e-3 and wounded > 1e-2


def test_it_runs_without_a_picture(tmp_path):
    for name in ("a.npy", "a.png"):
        succeed("run", "growing_nca", "-o", tmp_path / name, "--threads", 1)
    cells = np.load(tmp_path / "a.npy")
    assert cells.shape == (4, 72, 72)
    with Image.open(tmp_path / "a.png") as picture:
        np.testing.assert_allclose(np.asarray(picture.getchannel("A")), 255 * cells[3].clip(0, 1), atol=0.501)
