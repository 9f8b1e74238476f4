import numpy as np
import pytest
from PIL import Image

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
    ("step", "measure", "low", "high"),
    [
        ({"noise": [0.1, 0.3]}, lambda images: abs(images - 1).max(axis=1), 0.1, 0.3),
        ({"gaussian_noise": [0.3, 0.1]}, lambda images: images.std(axis=1), 0.1, 0.3),
        ({"contrast": [0, [0.5, 0.8]]}, lambda images: images[:, 0], 0.5, 0.8),
        ({"clip": [0, [0.5, 0.8]]}, lambda images: images[:, 0], 0.5, 0.8),
        ({"occlude": {"size": [2, 5]}}, lambda images: np.sqrt((images == 0).sum(axis=1)), 2, 5),
        ({"occlude": {"size": [2, 5], "value": [0.2, 0.4]}}, lambda images: images.min(axis=1), 0.2, 0.4),
    ],
)
def test_each_example_draws_from_a_range(step, measure, low, high):
    found = measure(degraded(np.ones((200, 1, 40, 40)), step).reshape(200, -1))
    assert [found.min(), found.mean(), found.max()] == pytest.approx([low, (low + high) / 2, high], rel=0.07)


def test_blur_is_a_gaussian_that_is_mirrored_at_the_borders():
    ndimage = pytest.importorskip("scipy.ndimage")
    images = np.random.default_rng(0).random((2, 2, 3, 5, 9), np.float32)
    expected = ndimage.gaussian_filter(images, 2, truncate=3, axes=(3, 4))
    np.testing.assert_allclose(degraded(images, {"blur": 2}), expected, atol=1e-6)
    assert (degraded(images, {"blur": 0}) == images).all()
    dots = np.zeros((100, 1, 15, 15))
    dots[..., 7, 7] = 1
    deviations = np.sqrt(degraded(dots, {"blur": [1, 2]}).sum(axis=(1, 2)) @ (np.arange(15) - 7) ** 2)
    assert [deviations.min(), deviations.max()] == pytest.approx([1, 2], rel=0.03)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_jpeg_is_what_saving_the_picture_does(mode, tmp_path):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 20, 3), np.uint8)).convert(mode)
    picture.save(tmp_path / "a.jpg", quality=40)
    before, after = (np.atleast_3d(p).transpose(2, 0, 1)[None] / 255 for p in (picture, Image.open(tmp_path / "a.jpg")))
    np.testing.assert_allclose(degraded(before, {"jpeg": 40}), after, atol=1e-6)
    assert len(np.unique(degraded(before.repeat(40, 0), {"jpeg": [40, 42]}), axis=0)) == 3


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"frames": 10**14}, "needs .* GiB.*lower it"),
        ({"shrink": 4}, "4 does not divide 6 by 8"),
        (SQUARE, "a square of 8 does not fit 6 by 8"),
    ],
)
def test_sizes_that_do_not_fit(step, message):
    with pytest.raises(ArgumentError, match=message):
        degraded(np.zeros((1, 1, 6, 8)), step)
