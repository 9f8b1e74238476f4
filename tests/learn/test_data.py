import gzip
from copy import deepcopy
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image
from training import NOISE, SPEC, data_of, draws, pictures, save, whole

from napc import ArgumentError, SpecError
from napc.learn.data.batch import join
from napc.learn.ranks import Ranks
from plans import one_layer


def numbered(count):
    """Pictures filled with their own number."""
    return np.arange(count, dtype=np.float32)[:, None, None, None] * np.ones((6, 8), np.float32)


def numbers(batch):
    return batch.targets["clean"][:, 0, 0, 0].astype(int).tolist()


def test_every_format_gives_the_same_examples(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 6, 8), np.uint8)
    idx = bytes([0, 0, 8, 3]) + np.array(pixels.shape, ">u4").tobytes() + pixels.tobytes()
    (tmp_path / "plain-idx3-ubyte").write_bytes(idx)
    (tmp_path / "packed.gz").write_bytes(gzip.compress(idx))
    np.save(tmp_path / "deep.npy", (pixels * np.uint16(257)).astype(">u2"))
    np.savez(tmp_path / "both.npz", image=pixels[:, None] / 255, clean=pixels, other=pixels)
    for number, picture in enumerate(pixels):
        save(tmp_path / "folder" / f"{number}.png", picture)
    (tmp_path / "folder/notes.txt").write_text("not a picture")
    names = ["plain-idx3-ubyte", "packed.gz", "deep.npy", "both.npz", "both.npz:other", "folder"]
    for source in [*(tmp_path / name for name in names), pixels, list(pixels)]:
        batch = whole(inputs=source, targets=source)
        for found in (batch.inputs["image"], batch.targets["clean"]):
            assert found.dtype == np.float32
            np.testing.assert_allclose(found, pixels[:, None] / 255, rtol=1e-6)


def test_labels_become_one_channel_each():
    cells = np.arange(24).reshape(2, 3, 4) % 3
    batch = whole(inputs=pictures(2), targets={"kind": np.array([2, 0], np.uint8), "half": cells})
    assert batch.targets["kind"][..., 0, 0].tolist() == [[0, 0, 1], [1, 0, 0]]
    assert (batch.targets["half"].argmax(axis=1) == cells).all()


def test_a_pictured_target_spans_its_features_range(tmp_path):
    spec = deepcopy(SPEC)
    spec["layers"][0]["features"][1]["range"] = [-1, 1]
    save(tmp_path / "a.png", np.eye(6, 8) * 255)
    (batch,) = draws(data_of(spec, inputs=tmp_path / "a.png", targets=tmp_path / "a.png"), 1)
    assert (batch.targets["clean"] == 2 * batch.inputs["image"] - 1).all()
    for source in (tmp_path / "a.png", np.uint8(np.eye(6, 8)[None] * 255)):
        batch = next(draws(data_of(spec, targets=source, degrade=[{"clip": [-9, 9]}]), 1))
        assert (batch.inputs["image"] == np.eye(6, 8)).all() and (batch.targets["clean"] == 2 * np.eye(6, 8) - 1).all()


def test_a_target_of_floats_keeps_its_values_in_any_range(tmp_path):
    spec, values = deepcopy(SPEC), np.eye(6, 8, dtype=np.float32) - 0.25
    spec["layers"][0]["features"][1]["range"] = [-1, 1]
    np.save(tmp_path / "a.npy", values)
    Image.fromarray(values).save(tmp_path / "b.tif")
    for source in (tmp_path, np.stack([values, values])):
        (batch,) = draws(data_of(spec, inputs=source, targets=source, validation=0), 1)
        assert (batch.targets["clean"] == values).all()
    save(tmp_path / "c.png", np.eye(6, 8))
    with pytest.raises(ArgumentError, match=r"mixes pictures, whose black and white become \[-1.*with floats"):
        data_of(spec, inputs=tmp_path, targets=tmp_path)


def test_pictures_of_class_numbers_are_labels(tmp_path):
    cells, images = np.arange(24).reshape(2, 3, 4) % 3, pictures(2)
    save(tmp_path / "classes/a.png", cells[0])
    np.save(tmp_path / "classes/b.npy", cells[1])
    for number, image in enumerate(images):
        save(tmp_path / f"binary/{number}.png", image[0])
    assert (whole(inputs=images, targets={"half": tmp_path / "classes"}).targets["half"].argmax(1) == cells).all()
    assert (whole(inputs=images, targets=tmp_path / "binary").targets["clean"] == images).all()


def test_only_the_squared_loss_follows_the_range():
    spec, images = deepcopy(SPEC), pictures(1)
    spec["layers"][0]["features"][1]["range"] = [-1, 1]
    for loss, expected in (("squared", 2 * images - 1), ("cross_entropy", images)):
        (batch,) = draws(data_of(spec, inputs=images, targets=images > 0, loss=loss), 1)
        assert (batch.targets["clean"] == expected).all()


def test_validation_targets_are_for_the_trained_output():
    images, labels = pictures(), np.arange(24) % 3
    assert list(
        data_of(inputs=images, targets={"kind": labels}, validation=(images, labels)).validation[0].targets
    ) == ["kind"]
    with pytest.raises(SpecError, match='"clean" has a target for validation but none for training'):
        data_of(inputs=images, targets={"kind": labels}, validation=(images, {"clean": images}))


def test_a_classifier_of_one_size_is_not_trained_on_crops_unasked():
    settings = {"inputs": np.zeros((4, 32, 32)), "targets": {"code": np.arange(4)}}
    spec = one_layer(height=16, width=16, outputs={"code": "top.code"})
    code = {"name": "code", "count": 4, "projections": {"p": {"from": "below.image"}}}
    spec["layers"].append({"name": "top", "scale": "global", "features": [code]})
    with pytest.raises(ArgumentError, match="is 32 by 32 pixels, but the network takes 16 by 16"):
        data_of(spec, **settings)
    assert next(draws(data_of(spec, **settings, patch=16), 1)).inputs["image"].shape[2:] == (16, 16)


def test_numbered_pictures_pair_with_an_arrays_rows(tmp_path):
    for number in range(12):
        save(tmp_path / f"scan {number}.png", np.full((6, 8), number))
    (tmp_path / "notes.doc").write_text("not a picture")
    batch = whole(inputs=tmp_path, targets=numbered(12))
    np.testing.assert_allclose(255 * batch.inputs["image"], batch.targets["clean"], atol=1e-4)


def test_namesakes_pair_by_their_suffixes(tmp_path):
    for name, level in (("a.png", 0), ("a.tif", 255)):
        save(tmp_path / name, np.full((6, 8), level))
    assert numbers(whole(inputs=tmp_path, targets=tmp_path)) == [0, 1]


def test_one_tiny_picture_does_not_shrink_all_patches_unasked(tmp_path):
    for name, shape in (("a.png", (20, 30)), ("b.png", (9, 9)), ("spacer.gif", (1, 1))):
        save(tmp_path / name, np.zeros(shape))
    with pytest.raises(ArgumentError, match=r"spacer\.gif is only 1 by 1 pixels, and all examples would be cut"):
        data_of(inputs=tmp_path, targets=tmp_path)
    assert next(draws(data_of(inputs=tmp_path, targets=tmp_path, patch=1), 1)).inputs["image"].shape[2:] == (1, 1)


def test_pictures_of_many_sizes_give_patches_that_line_up_across_scales(tmp_path):
    random = np.random.default_rng(0)
    for name, shape in (("a", (5, 9)), ("a-b", (20, 7)), ("c", (3, 4))):
        coarse = random.integers(0, 256, shape)
        save(tmp_path / "fine" / f"{name}.tif", coarse.repeat(2, 0).repeat(2, 1))
        save(tmp_path / "coarse" / f"{name}_gt.png", coarse)
    data = data_of(inputs=tmp_path / "fine", targets={"half": tmp_path / "coarse/*_gt.png"}, validation=0, batch=64)
    (batch,) = draws(data, 1)
    assert batch.inputs["image"].shape == (64, 1, 6, 8) and data.epoch == 4 + 12 + 1
    assert (batch.inputs["image"][..., 1::2, 1::2] == batch.targets["half"]).all()
    assert len(np.unique(batch.inputs["image"], axis=0)) > 32


@pytest.mark.parametrize(
    ("augment", "moves"),
    [
        (["flip_left_right"], [np.fliplr]),
        (["flip_up_down"], [np.flipud]),
        (["turn"], [partial(np.rot90, k=k) for k in (1, 2, 3)]),
    ],
)
def test_flips_and_turns_move_inputs_and_targets_alike(augment, moves):
    coarse = np.arange(27.0).reshape(1, 3, 3, 3)
    fine = coarse[:, :1].repeat(2, 2).repeat(2, 3)
    data = {"inputs": fine, "targets": {"half": coarse}, "masks": coarse}
    fed = data_of(**data, validation=data, augment=augment)
    (batch,) = draws(fed, 1)
    assert (batch.inputs["image"][:, 0, ::2, ::2] == batch.targets["half"][:, 0]).all()
    assert (batch.masks["half"] == batch.targets["half"]).all()
    expected = {tuple(move(coarse[0, 0]).ravel()) for move in (np.copy, *moves)}
    assert {tuple(example[0].ravel()) for example in batch.targets["half"]} == expected
    assert (fed.validation[0].inputs["image"] == fine).all()


def test_an_upscaler_trains_from_a_folder_of_odd_sizes(tmp_path):
    for name, shape in (("a.jpg", (71, 93)), ("b.png", (66, 65))):
        save(tmp_path / name, np.random.default_rng(0).integers(0, 256, (*shape, 3)))
    data = data_of("super_resolution", targets=tmp_path, augment=["turn"], degrade=[{"shrink": 4}], patch=32)
    (batch,) = draws(data, 1)
    (small,), (large,) = batch.inputs.values(), batch.targets.values()
    np.testing.assert_allclose(small, large.reshape(-1, 1, 8, 4, 8, 4).mean(axis=(3, 5)), atol=1e-6)


def test_the_split_is_disjoint_and_an_epoch_shows_each_example_once():
    data = data_of(inputs=numbered(50), targets=numbered(50), batch=9)
    held = numbers(join(data.validation))
    seen = [number for batch in draws(data, 10) for number in numbers(batch)]
    assert len(held) == 5 and sorted(held + seen[:45]) == sorted(held + seen[45:]) == list(range(50))
    assert seen[:45] != seen[45:]


def test_a_working_set_changes_slowly_grows_and_ends_as_the_whole_training_set():
    data = data_of(targets=numbered(200), degrade=NOISE, optimizer="rprop", batch=20, validation=0)
    batches = list(draws(data, 30))
    sizes = [batch.size for batch in batches]
    assert sizes[0] == 20 and sizes == sorted(sizes) and sorted(numbers(batches[-1])) == list(range(200))
    for before, after in pairwise(batches):
        kept = before.inputs["image"][-(-before.size // 10) :]
        assert (after.inputs["image"][: len(kept)] == kept).all()  # with the noise that they had


@pytest.mark.parametrize("batch", [2, 7, 1500])
def test_the_ranks_shares_make_up_the_batch(batch):
    def third(rank):
        ranks = Ranks()
        ranks.rank, ranks.count = rank, 3
        return draws(data_of(ranks=ranks, **settings), 4)

    settings = {"targets": pictures(), "degrade": NOISE, "batch": batch}
    for expected, *shares in zip(draws(data_of(**settings), 4), *map(third, range(3)), strict=True):
        assert (join(shares).inputs["image"] == expected.inputs["image"]).all()


def spoilt(value):
    images = pictures()
    images[17, 0, 2, 3] = value
    return images


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"targets": None}, "there are no targets; pass --target"),
        ({"inputs": None}, 'input "image" has no data; pass --input image=PATH'),
        ({"inputs": None, "degrade": [{"shrink": 2}]}, "gives 1 at scale 2; set `shrink` to the ratio of the scales"),
        ({"inputs": pictures(5)}, 'target "clean" has 24 examples, but input "image" has 5'),
        ({"inputs": pictures(shape=(6, 9))}, 'is 6 by 8, but to fit example 0 of input "image" it must be 6 by 9'),
        ({"inputs": np.zeros((24, 6, 8, 1))}, 'input "image" has 6 channels, and needs 1'),
        ({"inputs": np.zeros((24, 48))}, r"has shape \[24, 48\]; expected \[N, H, W\]"),
        ({"inputs": np.full((24, 6, 8), 7)}, "has type int64, whose white is unknown"),
        ({"inputs": np.zeros((0, 6, 8))}, "holds no numbers"),
        ({"inputs": spoilt(np.nan)}, 'example 17 of input "image" holds a NaN or an infinity'),
        ({"masks": spoilt(-1)}, 'example 17 of mask "clean" holds a NaN, an infinity or a negative weight'),
        ({"masks": {"kind": np.ones(24)}}, 'output "kind" has a mask but no target'),
        ({"targets": {"kind": np.arange(24)}}, "has the labels 0 to 23, and there are 3 channels"),
        (
            {"targets": 2 * pictures(), "loss": "cross_entropy"},
            "has the values 0 to 2, and its loss needs 0 to 1",
        ),
        ({"validation": 24}, "validation takes 24 of the 24 examples"),
        ({"batch": 10**12, "degrade": NOISE}, r"a batch of 1,000,000,000,000 examples needs .* GiB.*lower `batch`"),
        ({"augment": ["turn"]}, "`turn` needs square examples, not 6 by 8; set `patch`"),
        ({"augment": ["turn"], "patch": 5, "targets": {"half": np.zeros((24, 3, 3, 4))}}, "needs whole cells"),
        ({"patch": 7}, "is 6 by 8 pixels, less than 7 by 7; lower `patch`"),
    ],
)
def test_arrays_that_do_not_fit(settings, message):
    with pytest.raises(ArgumentError, match=message):
        data_of(**{"inputs": pictures(), "targets": pictures()} | settings)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing", "missing: cannot be read: No such file"),
        ("empty", "empty: there is no picture here"),
        ("more", r"more/b\.png has no partner among the target"),
        ("twice", r"twice/a\.jpg has no partner among the target"),
        ("broken", r"a\.png: not a picture"),
        ("text", "text: cannot be read: it is not a picture, a .npy or .npz file, or IDX"),
        ("short", r"short: cannot be read: its header declares the shape \[9\]"),
        ("objects.npy", "objects.npy: cannot be read"),
        ("two.npz", r"""it has no array "image"; write .*two\.npz:KEY with one of \['x', 'y'\]"""),
    ],
)
def test_files_that_do_not_fit(tmp_path, name, message):
    for picture in ("truth/a.png", "more/a.png", "more/b.png", "twice/a.png", "twice/a.jpg", "broken/a.png"):
        save(tmp_path / picture, np.zeros((6, 8)))
    for text in ("text", "broken/a.png"):
        (tmp_path / text).write_text("some words")
    (tmp_path / "empty").mkdir()
    (tmp_path / "short").write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 9, 1]))
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.savez(tmp_path / "two.npz", x=pictures(), y=pictures())
    with pytest.raises(ArgumentError, match=message):
        data_of(inputs=tmp_path / name, targets=tmp_path / "truth")
