"""Label maps as people save them."""

import numpy as np
import pytest
from PIL import Image
from training import pictures, train, whole

from napc import ArgumentError
from plans import one_layer

CELLS = np.arange(2 * 6 * 8).reshape(2, 6, 8)
VOC = [0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0, *[224, 224, 192] * 252]


def read(source, channels, **settings):
    spec = one_layer({"name": "o", "count": channels, "projections": {"p": {"from": "image"}}})
    batch = whole(spec, inputs=pictures(2), targets=source, **settings)
    return batch.targets["out"], batch.masks.get("out")


def folder(path, maps, *palettes):
    for number, labels in enumerate(maps):
        picture = Image.fromarray(np.uint8(labels))
        if palettes:
            picture.putpalette(palettes[number % len(palettes)])
        picture.save(path / f"{number}.png")
    return path


@pytest.mark.parametrize("form", ["grey", "palette", "array"])
@pytest.mark.parametrize(
    ("channels", "loss"),
    [(1, "squared"), (2, "squared"), (3, "squared"), (3, "softmax_cross_entropy"), (4, "softmax_cross_entropy")],
)
@pytest.mark.parametrize("ignoring", [False, True])
def test_labels_are_one_hot_and_255_is_masked(tmp_path, form, channels, loss, ignoring):
    labels = np.uint8(CELLS % max(channels, 2))
    if ignoring:
        labels[1, 2, 3] = 255
    source = labels if form == "array" else folder(tmp_path, labels, *([VOC] if form == "palette" else []))
    target, mask = read(source, channels, loss=loss)
    classes = range(channels) if channels > 1 else [1]
    assert (target == np.stack([labels == number for number in classes], axis=1)).all()
    assert (mask[:, 0] == (labels != 255)).all() if ignoring else mask is None


def test_ignored_cells_join_a_mask():
    labels, weights = np.where(CELLS % 7, CELLS % 3, 255), np.float32(CELLS)
    assert (read(labels, 3, masks=weights)[1][:, 0] == weights * (labels != 255)).all()


def test_ignored_cells_teach_nothing():
    images, counted = pictures(), pictures(seed=1) > 0
    labelled = train(inputs=images, targets=np.uint8(np.where(counted, images, 255)))
    masked = train(inputs=images, targets=np.where(counted, images, 1), masks=np.float32(counted))
    assert (labelled.net.parameters.vector == masked.net.parameters.vector).all()


def test_pictures_with_palettes_keep_their_shades_and_colours(tmp_path):
    two, three = CELLS % 2, CELLS % 3
    assert (read(folder(tmp_path, 255 * two), 1)[0][:, 0] == two).all()
    assert (read(folder(tmp_path, two, [255] * 3 + [0] * 3), 1)[0][:, 0] == 1 - two).all()
    blue_green_red = [0, 0, 255, 0, 255, 0, 255, 0, 0]
    assert (read(folder(tmp_path, three, blue_green_red), 3)[0].argmax(axis=1) == 2 - three).all()
    photographs, _ = read(folder(tmp_path, two, [0, 0, 0, 51, 102, 0], [0, 0, 0, 0, 51, 204]), 3)
    np.testing.assert_allclose(photographs[:, :, 0, 1], [[0.2, 0.4, 0], [0, 0.2, 0.8]], atol=1e-6)


@pytest.mark.parametrize(
    ("maps", "palettes", "channels", "loss", "message"),
    [
        (CELLS % 3, [], 1, "squared", "only a few, all but black shades"),
        (np.stack([CELLS % 3] * 3, axis=-1), [], 3, "squared", "only a few, all but black shades"),
        (CELLS % 5, [], 3, "softmax_cross_entropy", "has the labels 0 to 4, and there are 3 channels"),
        (CELLS % 2 * 255, [], 2, "softmax_cross_entropy", "holds only 0 and 255, and 255 marks cells to ignore"),
        (CELLS % 2 * [[[1]], [[255]]], [], 1, "squared", "examples of 0 and 1, and others of 0 and 255"),
        (CELLS % 2, [[250, 240, 200, 0, 0, 90]], 1, "squared", "its numbers and its shades say the opposite"),
    ],
)
def test_what_could_be_meant_both_ways_is_refused(tmp_path, maps, palettes, channels, loss, message):
    with pytest.raises(ArgumentError, match=message):
        read(folder(tmp_path, maps, *palettes), channels, loss=loss)


def test_an_array_of_too_many_labels_is_refused():
    with pytest.raises(ArgumentError, match="only a few, all but black shades"):
        read(np.uint8(CELLS % 3), 1)
