"""Files of several pages, and odd, damaged or huge ones."""

import gzip
import os
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image
from training import data_of, pictures, save, whole

from napc import ArgumentError
from napc.learn.data import memory
from napc.learn.data.sources import Slot, read_column

IDX = bytes([0, 0, 8, 3]) + np.array([2, 6, 8], ">u4").tobytes() + bytes(range(96))


def test_each_page_is_an_example(tmp_path):
    images = pictures(3)
    for name, white, count in (("in", 255, 3), ("labels", 1, 3), ("short", 255, 2)):
        first, *rest = (Image.fromarray(np.uint8(white * image[0])) for image in images[:count])
        (tmp_path / name).mkdir()
        first.save(tmp_path / name / "a.tif", save_all=True, append_images=rest)
    batch = whole(inputs=tmp_path / "in", targets=tmp_path / "labels")
    assert (batch.inputs["image"] == images).all() and (batch.targets["clean"] == images).all()
    with pytest.raises(ArgumentError, match=r"a\.tif, page 3 has no partner"):
        data_of(inputs=tmp_path / "in", targets=tmp_path / "short")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.idx", "a.gz", "folder/a.npy", "folder/a.png"])
def test_any_damage_gives_examples_or_a_message(tmp_path, name):
    path, pixels = tmp_path / name, np.arange(96, dtype=np.uint8).reshape(2, 6, 8)
    save(tmp_path / "folder/a.png", pixels[0] % 2)
    np.save(tmp_path / "folder/a.npy", pixels[0] % 2)
    np.save(tmp_path / "a.npy", pixels)
    np.savez_compressed(tmp_path / "a.npz", pixels)
    (tmp_path / "a.idx").write_bytes(IDX)
    (tmp_path / "a.gz").write_bytes(gzip.compress(IDX, mtime=0))
    content, random = path.read_bytes(), np.random.default_rng(0)
    for place in range(0, len(content), 2):
        for damaged in (content[:place], content[:place] + random.bytes(1) + content[place + 1 :]):
            path.write_bytes(damaged)
            with suppress(ArgumentError):
                source = path.parent if "/" in name else path
                assert len(read_column(source, Slot("target", "o", 1, 1)).examples) == 2


def test_pictures_in_a_folder_below_are_not_passed_over_in_silence(tmp_path):
    for name in ("a.png", "more/b.png"):
        save(tmp_path / name, np.zeros((6, 8)))
    with pytest.warns(UserWarning, match="passed over more; only pictures directly in it count"):
        data_of(inputs=tmp_path, targets=pictures(1))


def test_odd_data(tmp_path):
    os.mkfifo(tmp_path / "a.png")
    for source, message in (
        (tmp_path, r"a\.png: it is a pipe or a device"),
        (f"{tmp_path}/{'long' * 100}/*.png", "cannot be read|there is no picture"),
        (np.full((2, 6, 8), 1e300), 'example 0 of input "image" holds a NaN or an infinity'),
    ):
        with pytest.raises(ArgumentError, match=message):
            data_of(inputs=source, targets=pictures(2))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"inputs": "big.gz"}, "big.gz: cannot be read: it needs 3.6 GiB.*save it as .npy"),
        ({"inputs": "big.npz"}, "big.npz: cannot be read: it needs .*save it as .npy"),
        ({"inputs": "folder"}, 'input "image" in folder needs .*use fewer pictures'),
        ({"patch": 1}, "the order of 1,008 patches needs .*raise `patch`"),
        ({"validation": 20, "batch": 1}, "a validation set of 20 examples needs .*lower `validation`"),
    ],
)
def test_what_does_not_fit_in_memory_is_refused_before_it_is_read(tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(memory, "_SURELY_FITS", 0)
    monkeypatch.setattr(memory, "usable_memory", lambda: 4000)
    (tmp_path / "big.gz").write_bytes(gzip.compress(IDX[:4] + np.array([8 * 10**7, 6, 8], ">u4").tobytes()))
    np.savez_compressed("big.npz", pictures())
    save(tmp_path / "folder/a.png", np.zeros((40, 40)))
    with pytest.raises(ArgumentError, match=message):
        data_of(**{"inputs": pictures(), "targets": pictures()} | settings)
