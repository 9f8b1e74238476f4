import numpy as np
import pytest

from napc import ArgumentError
from napc.learn.data.degrade import degrade

SQUARE = {"occlude": {"size": 8, "value": 0.125, "positions": 12}}


def degraded(images, *steps):
    return degrade(images, steps, np.random.default_rng(0))


def corners(images):
    covered = images == 0.125
    assert (covered.sum(axis=(-2, -1)) == 64).all()
    return np.stack([covered.any(axis=-1).argmax(axis=-1), covered.any(axis=-2).argmax(axis=-1)], -1)


def test_the_square_takes_the_books_twelve_by_twelve_positions():
    found = corners(degraded(np.ones((2000, 1, 28, 28)), SQUARE))
    assert set(map(tuple, found[:, 0])) == {(row, column) for row in range(4, 16) for column in range(4, 16)}


def test_the_square_moves_in_eight_directions_and_is_reflected():
    path = corners(degraded(np.ones((100, 2, 28, 28), order="F"), {"frames": 30}, SQUARE))[:, :, 0]
    moves = np.diff(path, axis=1)
    assert (path.min(), path.max()) == (4, 15)
    assert len(set(map(tuple, moves[:, 0]))) == 8 and (abs(moves).max(axis=2) == 1).all()
    assert np.isin(path[:, 1:-1][np.diff(moves, axis=1) != 0], (4, 15)).all()


def test_noise_is_uniform_and_differs_by_frame_where_the_background_does_not():
    zeros = np.zeros((501, 1, 5, 5), np.float32)
    noise = degraded(zeros, {"frames": 3}, {"noise": 0.25})
    counts, _ = np.histogram(noise, 8, (-0.25, 0.25))
    assert counts.sum() == noise.size and abs(counts / counts.mean() - 1).max() < 0.05
    assert abs(np.corrcoef(noise[:, 0].ravel(), noise[:, 1].ravel())[0, 1]) < 0.05
    levels = degraded(zeros, {"frames": 3}, {"background": 0.25}).reshape(501, -1)
    assert not np.ptp(levels, axis=1).any() and 0.24 < -levels.min() <= 0.25 and 0.24 < levels.max() <= 0.25
    assert degraded(zeros, {"gaussian_noise": 2}).std() == pytest.approx(2, rel=0.03)
    assert not zeros.any()


def test_contrast_clipping_shrinking_and_repeating():
    image = np.arange(8.0).reshape(1, 1, 2, 4) / 4
    assert degraded(image, {"contrast": [0.25, 0.75]}, {"clip": [0.3, 1]}).ravel() == pytest.approx(
        [0.3, 0.375, 0.5, 0.625, 0.75, 0.875, 1, 1]
    )
    assert degraded(image, {"shrink": 2}).tolist() == [[[[0.625, 1.125]]]]
    assert degraded(np.arange(2.0).reshape(1, 2, 1, 1, 1), {"frames": 5}).ravel().tolist() == [0, 1, 0, 1, 0]


@pytest.mark.parametrize(
    ("step", "message"), [({"shrink": 4}, "4 does not divide 6 by 8"), (SQUARE, "a square of 8 does not fit 6 by 8")]
)
def test_sizes_that_do_not_fit(step, message):
    with pytest.raises(ArgumentError, match=message):
        degraded(np.zeros((1, 1, 6, 8)), step)
