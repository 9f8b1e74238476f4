"""The examples that restore photographs and video. The shipped weights stand in for training, which takes minutes."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import napc
from examples import command, photos
from examples.photographs import restore
from examples.video import denoise, motion
from napc.learn.config import read_recipe
from napc.learn.data.feed import open_data
from napc.learn.ranks import Ranks
from napc.spec import load_network


@pytest.fixture(autouse=True)
def shipped(monkeypatch, tmp_path):
    def train(options, name, spec, **settings):
        """Draws the first batch, and returns the shipped weights."""
        net, recipe = napc.compile(spec, "cpu", threads=1), read_recipe(load_network(spec), settings)
        batch = open_data(net, recipe, Ranks(), None, None, None).draw((0, 0), 0).batch
        assert batch.size == recipe.batch and batch.inputs.keys() == net.inputs.keys()
        return SimpleNamespace(net=net, history=[SimpleNamespace(update=0, examples=0)])

    monkeypatch.setattr(command, "train", train)
    monkeypatch.setattr(command, "ship", lambda options, name: None)


def scores(row):
    return np.array(row.split("|")[2:-1], float)


@pytest.mark.parametrize(("example", "lead"), [(restore.denoiser, 0.5), (restore.upscaler, 0.5)])
def test_a_photograph_is_restored_better_than_by_a_classical_method(published, monkeypatch, tmp_path, example, lead):
    with Image.open(photos.TEST[1]) as picture:
        picture.crop((100, 100, 341, 281)).save(tmp_path / "crop.png")
    monkeypatch.setattr(photos, "TEST", [tmp_path / "crop.png"])
    *_, classical, ours = published(example, f"photo_{example.__name__}", updates=None)
    assert scores(ours) > scores(classical) + lead


def test_a_stream_gains_from_the_frames_before(published, monkeypatch):
    monkeypatch.setattr(denoise, "TRAINING", {"count": 2, "frames": 16, "side": 64})
    monkeypatch.setattr(denoise, "TEST", {"count": 2, "frames": 32, "side": 64})
    *_, noisy, separate, streamed = map(scores, published(denoise.denoise, "video_gru", updates=None)[2:])
    assert streamed[0] > separate[0] + 1 > noisy[0] + 5
    assert streamed[1] == pytest.approx(separate[1], abs=0.011)  # the first frame, with the same weights


def test_synthetic_motion_is_smooth_and_seeded():
    clips = motion.clips(photos.TEST, 2, 12, 32, seed=0).astype(int)
    assert (clips == motion.clips(photos.TEST, 2, 12, 32, seed=0)).all()
    assert 0 < np.abs(np.diff(clips, axis=1)).mean() < np.abs(clips[:, 0] - clips[:, -1]).mean() / 2
