"""Videos and large folders as training data, which wait on the disk."""

import shutil
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from training import NOISE, data_of

from napc import ArgumentError
from napc.learn.data import picture_files
from napc.learn.data.sources import Slot, read_column
from napc.learn.data.spool import Spooled
from videos import write_video


def noise(count, shape=(12, 16), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape, 1), np.uint8).repeat(3, axis=3)


def first_batch(**settings):
    batch = data_of(degrade=NOISE, batch=16, **settings).draw((0, 0), 0).batch
    return np.concatenate([batch.inputs["image"], batch.targets["clean"]])


@pytest.mark.parametrize("frames", [None, 3])
def test_videos_give_the_examples_that_their_frames_do(tmp_path, frames):
    clips = [noise(5), noise(9, (10, 20), seed=1)]
    for number, clip in enumerate(clips):
        write_video(tmp_path / f"{number}.mp4", clip)
    arrays = [clip[:, None, ..., 0] for clip in clips]
    given = arrays if frames else [frame for clip in arrays for frame in clip]
    settings = {"frames": frames, "patch": 4, "augment": ["turn"]}
    assert (first_batch(targets=tmp_path, **settings) == first_batch(targets=given, **settings)).all()


def test_a_long_video_is_not_in_memory(tmp_path):
    clip = noise(80, (64, 64))
    write_video(tmp_path / "a.mkv", clip)
    tracemalloc.start()
    column = read_column(tmp_path / "a.mkv", Slot("target", "clean", 3, 1, of_clips=True))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < clip.nbytes / 2
    assert (np.asarray(column.examples[0][70:72]) == clip[70:72].transpose(0, 3, 1, 2) / np.float32(255)).all()


def test_a_large_folder_gives_the_same_examples_from_the_disk(tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (12, 16, 4), np.uint8)
    for mode in ("RGB", "RGBA", "P", "L"):
        Image.fromarray(pixels).convert(mode).save(tmp_path / f"{mode}.png")
    Image.fromarray(pixels[..., 0] / np.float32(255)).save(tmp_path / "floats.tif")
    expected = first_batch(targets=tmp_path, patch=4)
    monkeypatch.setattr(picture_files, "_MOST_IN_MEMORY", 0)
    assert sum(isinstance(each, Spooled) for each in read_column(tmp_path, Slot("target", "o", 1, 1)).examples) == 4
    assert (first_batch(targets=tmp_path, patch=4) == expected).all()


def test_a_video_among_pictures_counts_only_as_a_clip(tmp_path):
    write_video(tmp_path / "a.mp4", noise(3))
    Image.fromarray(noise(1)[0]).save(tmp_path / "a.png")
    with pytest.warns(UserWarning, match=r"passed over a\.mp4"):
        assert list(read_column(tmp_path, Slot("target", "clean", 1, 1)).files) == ["a"]


def test_a_video_that_does_not_fit_the_disk_is_refused(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    with pytest.raises(ArgumentError, match=r"a\.mp4 needs .* once decoded.*set TMPDIR to a larger disk"):
        data_of(targets=write_video(tmp_path / "a.mp4", noise(3)), degrade=NOISE)
