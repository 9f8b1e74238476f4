"""napc run, on synthetic videos and animations."""

import gc
import sys
import tracemalloc
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image, ImageSequence

import napc
from commands import ADDER, LEARNER, call, refusal, succeed, write_noise, write_spec
from napc.images import read_picture
from videos import RATE, colours, read_sound, read_video, write_video

SAME = ("run", "same.yaml", "--backend", "reference")
ADD = ("run", "adder.yaml", "--backend", "reference")

IDENTITY = """\
napc: 1
size: {height: 4, width: 6}
steps: 1
layers:
  - name: pixels
    features: [{name: image, input: true, count: 3}, {name: same, count: 3, projections: {copy: image}}]
outputs: {same: pixels.same}
"""
# A red cell, whose opacity rises by a fifth at each step.
GROWER = """\
napc: 1
size: {height: 3, width: 5}
steps: 4
layers:
  - name: grid
    features:
      - {name: seed, input: true, count: 4}
      - {name: state, count: 4, projections: {old: state, new: seed}}
outputs: {state: grid.state}
train: {centre: {seed: [0.2, 0, 0, 0.2]}, premultiply: true}
"""


@pytest.fixture(autouse=True)
def specs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_spec("same.yaml", IDENTITY), write_spec("adder.yaml", ADDER)


def greys(*shades):
    return np.broadcast_to(np.uint8(shades)[:, None, None, None], (len(shades), 16, 24, 3)).copy()


def shades_of(path):
    return read_video(path)[0][:, 0, 0, 0].tolist()


def animation(path):
    with Image.open(path) as image:
        frames = [(np.asarray(f.convert("RGB"), int), f.info["duration"]) for f in ImageSequence.Iterator(image)]
    return np.stack([pixels for pixels, _ in frames]), [duration for _, duration in frames]


@pytest.mark.parametrize(("suffix", "sound"), [("mp4", "aac"), ("mov", "aac"), ("mkv", "aac"), ("webm", "opus")])
def test_a_video_keeps_its_colours_frame_rate_and_sound(suffix, sound):
    write_video("in.mp4", colours(30), sound="aac")
    assert succeed(*SAME, "in.mp4", "-o", f"out.{suffix}") == f"out.{suffix}\n"
    frames, times = read_video(f"out.{suffix}")
    assert np.abs(frames - colours(30)).mean() < 3
    assert_allclose(np.subtract(times, times[0]), np.arange(30) / float(RATE), atol=1e-3)
    (codec, samples, start), (_, before, _) = read_sound(f"out.{suffix}"), read_sound("in.mp4")
    assert codec == sound
    lead = round(48000 * (times[0] - start))  # Matroska plays the encoder's first samples, and delays the pictures
    assert abs(len(samples) - lead - len(before)) < 1100
    assert_allclose(np.std(samples[4000:40000]), np.std(before[4000:40000]), rtol=0.05)
    if suffix == "mp4":
        assert (samples[: len(before)] == before).all()
        with av.open("out.mp4") as container:
            assert container.streams.video[0].average_rate == RATE


@pytest.mark.parametrize(("name", "codec", "sound"), [("a.avi", "mpeg4", "pcm_s16le"), ("a.ts", "mpeg2video", "mp2")])
@pytest.mark.parametrize("out", ["out.avi", "out.mp4"])
def test_older_formats(name, codec, sound, out):
    before, _ = read_video(write_video(name, colours(30), codec, sound))
    succeed(*SAME, name, "-o", out)
    frames, times = read_video(out)
    assert np.abs(frames - before).mean() < 4
    assert_allclose(np.diff(times), 1 / float(RATE), atol=1e-3)
    assert times[0] < 0.05 and abs(len(read_sound(out)[1]) - 48048) < 2400


@pytest.mark.parametrize("out", ["out.mp4", "out.webm"])
def test_crf_0_loses_nothing_at_any_size_and_uneven_times(out):
    noise = np.random.default_rng(0).integers(0, 256, (4, 15, 21, 3), np.uint8)
    write_video("in.mp4", noise, stamps=[0, 1, 5, 6])
    succeed(*SAME, "in.mp4", "-o", out, "--crf", 0)
    frames, times = read_video(out)
    assert (frames == noise).all()
    assert_allclose(times, np.array([0, 1, 5, 6]) / float(RATE), atol=1e-3)
    succeed(*SAME, "in.mp4", "-o", out)  # napc knows its own
    assert read_video(out)[0].shape == noise.shape


def test_a_video_is_read_as_a_player_shows_it():
    write_video("turned.mp4", colours(2), rotation=90, sample_aspect_ratio=Fraction(4, 3))
    succeed(*SAME, "turned.mp4", "-o", "out.mp4", "--crf", 0)
    assert (read_video("out.mp4")[0] == np.rot90(colours(2), axes=(1, 2))).all()
    with av.open("out.mp4") as container:
        assert container.streams.video[0].sample_aspect_ratio == Fraction(3, 4)
    deep = np.full((1, 16, 24, 3), 30100, np.uint16)
    succeed(*SAME, write_video("deep.mkv", deep, "ffv1", pix_fmt="gbrp16le"), "-o", "out.npy")
    assert_allclose(np.load("out.npy"), 30100 / 65535, atol=1e-6)


@pytest.mark.parametrize("tags", [{}, {"colorspace": 1}])
def test_high_definition_has_its_own_matrix(tags):
    """BT.709's red is Y 63, Cb 102, Cr 240."""
    with av.open("in.mp4", "w") as container:
        stream = container.add_stream("libx264", 25, {"crf": "0"}, width=1280, height=16, pix_fmt="yuv444p", **tags)
        red = np.uint8([63, 102, 240])[:, None, None] * np.ones((16, 1280), np.uint8)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(red, "yuv444p")) + stream.encode())
    succeed(*SAME, "in.mp4", "-o", "out.png"), succeed(*SAME, "in.mp4", "-o", "out.mp4")
    assert_allclose(read_picture("out.png", 3)[:, 8, 8], [1, 0, 0], atol=0.01)
    assert_allclose(read_video("out.mp4")[0][0, 8, 8], [255, 0, 0], atol=4)


@pytest.mark.parametrize(
    ("words", "shades"),
    [
        ((), [20, 40, 60]),
        (("--stream",), [10, 30, 60]),
        (("--stream", "--backend", "cpu"), [10, 30, 60]),
        (("--steps", 1), [10, 30, 60]),
        (("--steps", 1, "--no-stream"), [10, 20, 30]),
    ],
)
def test_a_frame_is_a_picture_or_a_step(words, shades):
    succeed(*ADD, write_video("in.mp4", greys(40, 80, 120)), "-o", "out.mkv", "--crf", 0, *words)
    assert shades_of("out.mkv") == shades


def test_weights_that_were_trained_on_a_video_take_frames_as_steps():
    write_spec("learner.yaml", LEARNER), write_video("in.mp4", greys(40, 80, 120, 160))
    data = ("--target", "in.mp4", "--degrade", "noise=0.1", "--with", "frames=2")
    succeed("train", "learner.yaml", *data, "--updates", 30, "--quiet", "--threads", 1)
    succeed("compile", "learner.yaml", "--weights", "learner.safetensors", "-o", "bundle")
    net = napc.compile("learner.yaml", "reference", "learner.safetensors")
    expected = net.run({"image": greys(40, 80, 120, 160)[None, :, None, ..., 0] / 255}, every_step=True)["total"][0]
    for source in (["bundle"], ["learner.yaml", "--weights", "learner.safetensors"]):
        written = succeed("run", *source, "in.mp4", "-o", "out.npy").split()
        assert_allclose([np.load(path) for path in written], expected, atol=1e-5)


@pytest.mark.parametrize("suffix", ["gif", "webp"])
def test_an_animation_keeps_its_timing(suffix):
    first, *rest = map(Image.fromarray, colours(3))
    first.save("in.png", save_all=True, append_images=rest, duration=[40, 250, 70])
    for source, out in (("in.png", f"a.{suffix}"), (f"a.{suffix}", "b.mp4"), ("b.mp4", f"c.{suffix}")) * 2:
        succeed(*SAME, source, "-o", out, "--crf", 0)
    frames, durations = animation(f"c.{suffix}")
    assert durations == [40, 250, 70]
    assert np.abs(frames - colours(3)).mean() < 3


def test_a_gif_of_a_video_lasts_as_long():
    succeed(*SAME, write_video("in.mp4", colours(30)), "-o", "out.gif")
    _, durations = animation("out.gif")
    assert (len(durations), sum(durations)) == (30, 1000)


def test_steps_play_as_frames():
    Image.fromarray(greys(200)[0]).save("a.png")
    assert succeed(*ADD, "a.png", "-o", "out.mp4", "--every-step", "--steps", 3, "--crf", 0) == "out.mp4\n"
    assert shades_of("out.mp4") == [50, 100, 150]


def test_an_automaton_is_drawn_with_its_opacity_or_on_white():
    words = ("run", write_spec("grower.yaml", GROWER), "--backend", "reference")
    succeed(*words, "-o", "out.png"), succeed(*words, "-o", "out.gif", "--steps", 3)
    assert_allclose(read_picture("out.png", 4)[:, 1, 2], [1, 0, 0, 0.8], atol=0.003)
    frames, _ = animation("out.gif")
    assert frames[:, 1, 2].tolist() == [[255, 204, 204], [255, 153, 153], [255, 102, 102]]
    assert (frames[:, 0] == 255).all()


def test_a_folder_gives_its_pictures_or_its_videos():
    Path("in").mkdir()
    write_video("in/a.mov", colours(2)), write_video("in/b.mkv", colours(3))
    succeed(*SAME, "in", "-o", "videos")
    assert [len(read_video(f"videos/{name}.mp4")[0]) for name in "ab"] == [2, 3]
    write_noise("in/c.png")
    assert "passed over a.mov (a video), b.mkv (a video)" in call(*SAME, "in", "-o", "pictures").err
    assert "passed over c.png (no video)" in call(*SAME, "in", "-o", "more", "--format", "mkv").err
    assert sorted(map(str, Path().glob("[pm]*/*"))) == ["more/a.mkv", "more/b.mkv", "pictures/c.png"]


@pytest.mark.parametrize("out", ["out.mp4", "out.gif", "out.webp"])
def test_memory_does_not_grow_with_the_length(out):
    peaks = []
    for count in (1, 3, 15):
        write_video("in.mp4", colours(count, (96, 96)))
        gc.collect(), tracemalloc.start()
        succeed(*SAME, "in.mp4", "-o", out)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 12 * 96 * 96 * 3 / 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["in.mp4", "-o", "theirs.mp4"], "theirs.mp4 is not a file that napc wrote"),
        (["in.mp4", "-o", "in.mp4", "--overwrite"], "in.mp4 is an input"),
        (["in.mp4", "-o", "out.wmv"], 'cannot write ".wmv" videos; end the name in .mp4'),
        (["in.mp4", "-o", "out.mp4", "--bits", "16"], "16 bits need a PNG or a TIFF"),
        (["in.mp4", "-o", "out.mp4", "--stream", "--steps", "3"], "in a stream each frame is one step"),
        (["none.mp4", "-o", "out.mp4"], "none.mp4: cannot be read: No such file"),
        (["cut.mp4", "-o", "out.mp4"], "cut.mp4: cannot be read"),
        (["cut.mp4", "-o", "out.png"], "cut.mp4: cannot be read"),
        (["list.mp4", "-o", "out.mp4"], "list.mp4: cannot be read"),
    ],
)
def test_refusals_leave_no_file(words, message):
    write_video("in.mp4", colours(3)), write_video("theirs.mp4", colours(1))
    Path("cut.mp4").write_bytes(Path("in.mp4").read_bytes()[:-900])
    Path("list.mp4").write_text("ffconcat version 1.0\nfile in.mp4\n")
    before = set(Path().iterdir())
    assert message in refusal(*SAME, *words)
    assert set(Path().iterdir()) == before


def test_without_pyav_a_video_asks_for_the_extra_and_a_gif_works(monkeypatch):
    write_video("in.mp4", colours(3)), write_noise("a.png")
    monkeypatch.setitem(sys.modules, "av", None)
    for name in ("video", "video_writer"):
        monkeypatch.delitem(sys.modules, f"napc.images.{name}", raising=False)
        monkeypatch.delattr(napc.images, name, raising=False)
    for words in (["in.mp4", "-o", "out.gif"], ["a.png", "-o", "out.mp4"]):
        assert "pip install 'napc[video]'" in refusal(*ADD, *words)
    succeed(*ADD, "a.png", "-o", "out.gif", "--every-step")
    assert len(animation("out.gif")[1]) == 2
