"""napc run, on synthetic pictures. Where the backend makes no difference it is `reference`, which builds nothing."""

import io
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import tifffile
import yaml
from numpy.testing import assert_allclose
from PIL import Image

import napc
from commands import ADDER, LEARNED, LEARNER, call, contents, read_pages, refusal, succeed, write_noise, write_spec
from napc.cli import main
from napc.images import read_picture

ADD = ("run", "adder.yaml", "--backend", "reference")
MIX = ("run", "mixer.yaml", "--backend", "reference")

# `sum` is left + 2 * right, with `right` at half the size; `left` comes out again as `echo`.
MIXER = """\
napc: 1
size: {height: 4, width: 6}
steps: 1
layers:
  - name: fine
    features:
      - {name: left, input: true}
      - {name: echo, range: [-1, 1], projections: {left: {from: left, weights: 1}}}
      - name: sum
        projections:
          left: {from: left, weights: 1}
          right: {from: coarse.right, weights: 2}
  - {name: coarse, features: [{name: right, input: true}]}
outputs: {sum: fine.sum, echo: fine.echo}
"""


@pytest.fixture(autouse=True)
def specs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_spec("adder.yaml", ADDER)
    write_spec("mixer.yaml", MIXER)


def assert_values(path, expected):
    assert_allclose(np.load(path), np.asarray(expected)[None], rtol=0, atol=1e-6)


def assert_drawn(path, expected):
    with Image.open(path) as picture:
        assert_allclose(np.asarray(picture), 255 * expected, rtol=0, atol=0.5001)


def doubled(array):
    return array.repeat(2, axis=0).repeat(2, axis=1)


def with_layer(layer, output):
    """The adder with one more layer."""
    spec = yaml.safe_load(ADDER)
    return spec | {"layers": [*spec["layers"], layer], "outputs": {"out": output}}


def test_a_spec_and_its_bundle_give_the_same_picture_at_any_size():
    succeed("compile", "adder.yaml")
    for shape in ((1, 1), (37, 50)):
        image = write_noise("in put é.png", shape)
        assert succeed("run", "adder.yaml", "in put é.png", "-o", "a.png") == "a.png\n"
        succeed("run", "build/adder", "in put é.png", "-o", "new/b.npy", "--threads", "1")
        assert_drawn("a.png", image / 2)
        assert_values("new/b.npy", image / 2)


def test_a_shipped_spec_is_named_bare_beside_a_folder_of_its_name():
    write_noise("contrast_norm/a.png", (16, 16))
    succeed("run", "contrast_norm", "contrast_norm", "-o", "out", "--backend", "reference", "--format", "npy")
    assert np.load("out/a.npy").shape == (1, 16, 16)


def test_steps_set_and_float_input():
    np.save("in.npy", values := np.array([[-3.0, 1e3]]))
    succeed(*ADD, "in.npy", "-o", "out.npy", "--steps", "3", "--set", "rate=2")
    assert_values("out.npy", 6 * values)


def test_pictures_arrive_as_a_viewer_shows_them():
    Path("in").mkdir()
    Image.fromarray(np.array([[1, 65535]], np.uint16)).save("in/deep.png")
    Image.new("RGB", (1, 1), (255, 0, 0)).save("in/red.tif")
    Image.new("LA", (1, 1), (0, 0)).save("in/clear.png")
    exif = Image.Exif()
    exif[0x112] = 6
    Image.fromarray(np.array([[0, 255]], np.uint8)).save("in/turned.PNG", exif=exif)
    succeed(*ADD, "in", "-o", "out", "--format", "npy", "--set", "rate=0.5")
    for name, expected in {"deep": [[1 / 65535, 1]], "red": [[0.299]], "clear": [[1]], "turned": [[0], [1]]}.items():
        assert_values(f"out/{name}.npy", expected)


def test_every_step():
    image = write_noise("a.png")
    succeed(*ADD, "a.png", "-o", "steps/a.npy", "--every-step", "--steps", "10")
    assert sorted(contents("steps")) == [f"a-{step:02}.npy" for step in range(1, 11)]
    assert_values("steps/a-03.npy", 0.75 * image)


def test_a_bad_file_is_reported_and_the_rest_of_the_folder_is_done():
    images = {f"{n}.npy": write_noise(f"in/{n}.png", (3 + n, 20 - n), n) for n in range(12)}
    for name in ("5b.png", "notes.txt", ".hidden.png"):
        Path("in", name).write_text("text")
    result = call("run", "adder.yaml", "in", "absent.png", "-o", "out", "--format", "npy", "--threads", "2")
    assert result.status == 2 and result.out == "12 of 14 pictures done; the results are in out\n"
    assert result.err.splitlines() == [
        "in/5b.png: not a picture in a known format, such as PNG, JPEG, TIFF or PDF",
        "absent.png: cannot be read: No such file or directory",
    ]
    assert set(contents("out")) == set(images)
    for name, image in images.items():
        assert_values(f"out/{name}", image / 2)


def test_ctrl_c_reaches_a_folders_calls_and_leaves_no_half_document(monkeypatch):
    def interrupted(*arguments, **options):
        assert threading.current_thread() is threading.main_thread()  # the only one that gets signals
        raise KeyboardInterrupt

    Path("in").mkdir()
    for name in "abc":
        write_pages(f"in/{name}.tif", (1, 2))
    monkeypatch.setattr(napc.Net, "run", interrupted)
    assert call("run", "adder.yaml", "in", "-o", "out", "--format", "tif", "--threads", "2").status == 130
    assert contents("out") == {}


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    write_noise("in/a.png"), write_noise("in/b.png")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    assert main([*ADD, "in", "-o", "out"]) == 0
    assert "100%" in terminal.getvalue()


def test_a_name_that_the_terminal_cannot_show(monkeypatch):
    write_noise("é.png")
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main([*ADD, "é.png", "-o", "out"]) == 0
    assert terminal.buffer.getvalue() == b"out/\\xe9.png\n" and Path("out/é.png").exists()


@pytest.mark.parametrize(
    "suffix", ["png", "jpg", "tif", "pdf", "npy", "gif", "webp", "avif", "jp2", "bmp", "pgm", "tga"]
)
def test_a_result_replaces_an_earlier_result_but_no_original(suffix):
    write_noise("in.png")
    if suffix == "npy":
        np.save("a.npy", np.ones((1, 5, 7), np.float32))
    else:
        write_noise(f"a.{suffix}", seed=1)
    before = contents(".")
    assert f"a.{suffix} is not a file that napc wrote" in refusal(*ADD, "in.png", "-o", f"a.{suffix}")
    assert "; pass --overwrite to replace it" in refusal("show", "adder.yaml", "-o", f"a.{suffix}")
    assert contents(".") == before
    succeed(*ADD, "in.png", "-o", f"a.{suffix}", "--overwrite")
    Path(f"out.{suffix}").touch()  # as a script's temporary file is
    for name in ("a", "out", "out"):
        succeed(*ADD, "in.png", "-o", f"{name}.{suffix}")
    assert read_picture(f"a.{suffix}", 1).shape == (1, 5, 7)


def test_a_pipe_is_read_but_not_replaced():
    image = write_noise("a.png")
    os.mkfifo("pipe.png")
    assert "pipe.png: it is a pipe" in refusal(*ADD, "a.png", "-o", "pipe.png", "--overwrite")
    threading.Thread(target=Path("pipe.png").write_bytes, args=[Path("a.png").read_bytes()], daemon=True).start()
    succeed(*ADD, "pipe.png", "-o", "out.npy")
    assert_values("out.npy", image / 2)


def test_nothing_that_could_be_a_picture_is_passed_over_in_silence():
    write_noise("in/a.png"), write_noise("in/.b.png"), write_noise("in/more/c.png")
    for name in ("scan", "scan.001"):
        Path("in", name).write_bytes(Path("in/a.png").read_bytes())
    for name in ("._a.png", "notes.txt", "x.odd"):
        Path("in", name).write_text("text")
    os.mkfifo("in/pipe.png")
    for _ in range(2):  # the second time, the results lie in the folder too
        assert call(*ADD, "in", "-o", "in/out") == (
            0,
            "3 of 3 pictures done; the results are in in/out\n",
            "warning: in: passed over .b.png (hidden), more (a folder), pipe.png (a pipe or a device), "
            "x.odd (no known format)\n",
        )


def write_pages(path, shades, **options):
    first, *rest = (Image.new("L", (8, 8), shade) for shade in shades)
    first.save(path, save_all=True, append_images=rest, **options)


def shades_of(path):
    return [round(255 * page.planes.mean()) for page in read_pages(Path(path), 1)]


@pytest.mark.parametrize("source", ["a.tif", "a.pdf", "a.gif"])
def test_all_pages_go_into_one_file_or_into_numbered_ones(source):
    write_pages(source, (40, 120, 200))
    for out in ("out.tif", "out.pdf"):
        assert succeed(*ADD, source, "-o", out) == f"{out}\n"
        assert shades_of(out) == [20, 60, 100]
    numbered = succeed(*ADD, source, "-o", "out.png").split()
    assert {path: shades_of(path) for path in numbered} == {"out-1.png": [20], "out-2.png": [60], "out-3.png": [100]}
    succeed(*ADD, source, "-o", "steps.tif", "--every-step")
    assert shades_of("steps-1.tif") == [10, 30, 50]


def test_numbered_pages_do_not_land_on_another_pictures_result():
    Path("in").mkdir()
    write_pages("in/a.tif", (40, 120)), write_pages("in/a-1.png", [200])
    succeed(*ADD, "in", "-o", "out")
    found = {name: shades_of(f"out/{name}") for name in contents("out")}
    assert found == {"a-1.png": [100], "a.2-1.png": [20], "a.2-2.png": [60]}


def test_a_bad_page_costs_its_own_file_or_the_whole_document():
    with tifffile.TiffWriter("a.tif") as file:
        for value in (0, -1, 0):
            file.write(np.full((4, 4), value, np.int16))
    for out, written in (("out/a.png", ["a-1.png", "a-3.png"]), ("whole/a.tif", [])):
        assert refusal(*ADD, "a.tif", "-o", out).startswith("a.tif, page 2: cannot be read: its integers do not fit")
        assert sorted(contents(Path(out).parent)) == written


def test_pages_pair_up_and_the_resolution_follows_the_layer():
    write_noise("l.png", (16, 16)), write_pages("r.tif", (10, 20), dpi=(100, 50)), write_pages("three.tif", (1, 2, 3))
    for kind in ("tif", "pdf"):
        succeed(*MIX, "left=l.png", "right=r.tif", "-o", f"out.{kind}", "--output", "sum")
        assert [page.dpi for page in read_pages(Path(f"out.{kind}"), 1)] == [(200, 100)] * 2
    succeed(*MIX, "left=l.png", "right=r.tif", "-o", "out.jpg", "--output", "sum")
    with Image.open("out-2.jpg") as result:
        assert result.info["dpi"] == (200, 100)
    assert "r.tif: it has 2 pages, and another input 3" in refusal(*MIX, "left=three.tif", "right=r.tif", "-o", "x.tif")


def test_a_binarised_page_is_black_and_white_and_group_4():
    page = np.random.default_rng(0).normal(200, 8, (32, 48))
    page[14:17, 4:44] -= np.linspace(0, 150, 40)  # a stroke that fades, so that some pixels are in doubt
    Image.fromarray(page.astype(np.uint8)).save("page.png")
    succeed("run", "document_binarization", "page.png", "-o", "out.tif", "--backend", "reference")
    with Image.open("out.tif") as result:
        assert (result.mode, result.info["compression"]) == ("1", "group4")
        assert not result.getpixel((40, 15)) and result.getpixel((40, 4))


def test_16_bit_rgba():
    spec = yaml.safe_load(ADDER)
    image, total = spec["layers"][0]["features"]
    image["count"] = total["count"] = 4
    for projection in total["projections"].values():
        projection["channelwise"] = True
    write_spec("four.yaml", spec)
    image = write_noise("a.png", (5, 7, 4))
    succeed("run", "four.yaml", "a.png", "-o", "b.png", "--backend", "reference", "--rgba", "--bits", "16")
    assert_allclose(read_picture("b.png", 4), image.transpose(2, 0, 1) / 2, atol=1e-5)
    assert "b.jpg: this format has no opacity" in refusal("run", "four.yaml", "a.png", "-o", "b.jpg", "--rgba")


# Each step adds a random number to a state that starts from `start`, which only `initial` reads.
GROWER = """\
napc: 1
size: {height: 3, width: 5}
steps: 1
layers:
  - name: grid
    features:
      - {name: start, input: true, count: 4}
      - {name: dice, random: uniform}
      - {name: state, count: 4, initial: {from: start}, projections: {old: state}}
      - {name: noise, projections: {dice: dice}}
outputs: {state: grid.state, noise: grid.noise}
train: {centre: {start: [0.1, 0.2, 0.3, 0.5]}, premultiply: true}
"""


def test_an_automaton_grows_from_its_centre_without_a_picture():
    words = ("run", write_spec("grower.yaml", GROWER), "--backend", "reference", "--output", "state")
    succeed(*words, "-o", "out.png", "--rgba", "--bits", "16")
    expected = np.zeros((4, 3, 5))
    expected[:, 1, 2] = 0.2, 0.4, 0.6, 0.5
    assert_allclose(read_picture("out.png", 4), expected, atol=1e-4)
    assert succeed("show", "grower.yaml", "-o", "a.gif").split() == ["a-activity.gif", "a-projections.gif"]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_random_feature_follows_the_seed_or_takes_a_picture(backend):
    write_noise("a.png", (5, 7, 4))
    dice = write_noise("dice.png")
    words = ("run", write_spec("grower.yaml", GROWER), "a.png", "--backend", backend, "--output", "noise")
    for name, more in {"a": ["--seed", 1], "b": ["--seed", 1], "c": [], "given": ["dice=dice.png"]}.items():
        succeed(*words, *more, "-o", f"{name}.npy")
    assert np.load("a.npy").tolist() == np.load("b.npy").tolist() != np.load("c.npy").tolist()
    assert_values("given.npy", dice)


def test_an_optional_input_needs_no_picture():
    spec = yaml.safe_load(ADDER)
    spec["layers"][0]["features"][1]["initial"] = {"from": "start"}
    spec["layers"][0]["features"].append({"name": "start", "input": True})
    image, start = write_noise("a.png"), write_noise("b.png", seed=1)
    write_spec("adder.yaml", spec)
    for words, expected in (([], image / 2), (["start=b.png"], start + image / 2)):
        succeed(*ADD, "a.png", *words, "-o", "out.npy")
        assert_values("out.npy", expected)
        succeed("show", "adder.yaml", "a.png", *words, "--view", "activity", "-o", "shown.png")


def test_a_png_or_a_jpeg_loads_no_other_decoder():
    write_noise("a.jpg")
    script = "import sys; from napc.cli import main; assert not main(sys.argv[1:]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script, *ADD, "a.jpg", "-o", "b.png"], text=True).split()
    assert "PIL" in loaded and not {"tifffile", "imagecodecs._jpeg8", "pypdfium2", "PIL.ImageCms"} & set(loaded)


def test_nans_and_a_phones_pictures_do_not_pass_in_silence():
    write_noise("in/a.png")
    np.save("in/b.npy", np.full((2, 2), np.nan))
    Path("in/c.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    status, out, err = call(*ADD, "in", "-o", "out")
    assert status == 2 and out.startswith("2 of 3 pictures done")
    assert "out/b.png: the result holds NaNs" in err and "c.HEIC: not a picture in a known format" in err


def test_namesakes_do_not_overwrite_each_other():
    names = {"x/a.png": "a.png", "x/a.tif": "a.tif", "y/A.png": "A.png.2", "y/a.png.bmp": "a.png.3", "y/b.png": "b"}
    images = {stem: write_noise(name, seed=n) for n, (name, stem) in enumerate(names.items())}
    succeed(*ADD, *names, "x/a.png", "-o", "out")
    assert len(contents("out")) == len(images)
    for stem, image in images.items():
        assert_drawn(f"out/{stem}.png", image / 2)


@pytest.mark.parametrize(
    ("picture", "out"),
    [("in/a.png", "in/a.png"), ("in", "in"), ("in/a.png", "new/../in/a.png"), ("link.png", "in/a.png")],
)
def test_an_input_is_never_overwritten(picture, out):
    write_noise("in/0.tif"), write_noise("in/a.png")
    Path("link.png").symlink_to("in/a.png")
    before = contents("in")
    assert "a.png is an input, and a result would overwrite it" in refusal(*ADD, picture, "-o", out)
    assert contents("in") == before


@pytest.mark.parametrize(
    ("words", "written"),
    [
        (["in/a.png", "-o", "out"], "out/a.png"),
        (["in/a.png", "-o", "out.d/"], "out.d/a.png"),
        (["in", "-o", "out.v2", "--format", "jpg"], "out.v2/a.jpg"),
        (["image=in/a.png", "-o", "b.tif"], "b.tif"),
        (["gain=2.png", "-o", "out"], "out/gain=2.png"),
    ],
)
def test_where_a_result_goes(words, written):
    write_noise("in/a.png"), write_noise("gain=2.png")
    assert succeed(*ADD, *words) == f"{written}\n"
    assert Path(written).is_file()


def test_several_inputs_and_outputs_each_drawn_in_its_range():
    left, right = write_noise("l.png", (5, 8)), write_noise("r.png", (3, 4), seed=1)
    assert succeed(*MIX, "right=r.png", "left=l.png", "-o", "out.png").split() == ["out-sum.png", "out-echo.png"]
    assert_drawn("out-echo.png", (left + 1) / 2)
    succeed(*MIX, "right=r.png", "left=l.png", "-o", "out.npy", "--output", "sum")
    assert_values("out.npy", left + 2 * doubled(right)[:5])


def test_folders_pair_by_name_and_a_single_picture_serves_all():
    left = {name: write_noise(f"l/{name}.png", (4, 4), n) for n, name in enumerate(["a", "a b"])}
    right = {name: write_noise(f"r/{name}.tif", (2, 2), n) for n, name in enumerate(left, 5)}
    for words, partner in (("right=r", "a"), ("right=r/a b.tif", "a b")):
        succeed(*MIX, "left=l", words, "-o", "out", "--output", "sum", "--format", "npy")
        assert_values("out/a.npy", left["a"] + 2 * doubled(right[partner]))
    Path("r/a.tif").rename("r/c.tif")
    assert 'l/a.png: input "right" needs one picture called a' in refusal(*MIX, "left=l", "right=r", "-o", "out")


def test_an_input_in_a_coarser_layer_gives_a_larger_picture():
    spec = yaml.safe_load(MIXER) | {"outputs": {"sum": "fine.sum"}}
    spec["layers"][0]["features"] = [{"name": "sum", "projections": {"up": {"from": "coarse.right", "weights": 1}}}]
    image = write_noise("a.png")
    succeed("run", write_spec("up.yaml", spec), "a.png", "-o", "out.npy", "--backend", "reference")
    assert_values("out.npy", doubled(image))


def test_a_tied_size_and_a_global_input():
    total = {"p": {"from": "pixels.image", "weights": [[1] * 6] * 4}, "q": {"from": "level", "weights": 1}}
    features = [{"name": "level", "input": True}, {"name": "sum", "projections": total}]
    write_spec("tied.yaml", with_layer({"name": "top", "scale": "global", "features": features}, "top.sum"))
    words = ("run", "tied.yaml", "--backend", "reference", "-o", "out.npy")
    image, _ = write_noise("fits.png", (4, 6)), write_noise("a.png")
    np.save("level.npy", [[[-12.0]]])
    succeed(*words, "image=fits.png", "level=level.npy")
    assert_values("out.npy", [[image.sum() - 12]])
    assert refusal(*words, "image=a.png", "level=level.npy") == (
        'a.png: it is 7x5 pixels, but the global layer of tied ties input "image" to 6x4; resize or crop the picture\n'
    )
    assert "is global; pass a .npy array of shape [1, 1, 1]" in refusal(*words, "image=fits.png", "level=a.png")


def test_learned_parameters_need_weights():
    image = write_noise("a.png")
    write_spec("learner.yaml", LEARNER)
    napc.compile("learner.yaml", weights={LEARNED: np.pad([[[[1]]]], [(0, 0), (0, 0), (1, 1), (1, 1)])}).save("w")
    succeed("compile", "learner.yaml", "-o", "bare")
    succeed("compile", "learner.yaml", "-o", "trained", "--weights", "w")
    for source in ("learner.yaml", "bare"):
        assert refusal("run", source, "a.png", "-o", "out.npy") == (
            "learner has 9 learned parameters and no weights; train them with `napc train`, or pass --weights FILE\n"
        )
    for n, words in enumerate((["learner.yaml", "--weights", "w"], ["bare", "--weights", "w"], ["trained"])):
        succeed("run", *words, "a.png", "-o", f"{n}.npy")
        assert_values(f"{n}.npy", 2 * image)
    assert "bare is compiled already" in refusal("run", "bare", "a.png", "-o", "out.npy", "--set", "side=5")


def test_weights_that_would_fit_are_named():
    napc.compile(write_spec("learner.yaml", LEARNER), "reference").save("learner.safetensors")
    assert refusal("run", "learner.yaml", "a.png", "-o", "b.png").endswith("--weights learner.safetensors\n")
    assert "--weights denoise or occlusion" in refusal("run", "reconstruction", "a.png", "-o", "b.png")


def test_the_specs_warnings_are_shown():
    write_noise("a.png")
    write_spec("adder.yaml", ADDER.replace("from: image", "from: total"))
    result = call(*ADD, "a.png", "-o", "out.png")
    assert result.status == 0 and 'warning: no input reaches output "total"' in result.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*ADD, "-o", "out"], 'input "image" has no picture; pass a picture or a folder'),
        ([*ADD, "imag=a.png", "-o", "out"], 'imag=a.png: no input "imag"; did you mean "image"?'),
        ([*ADD, "image=", "-o", "out"], "image=: the picture is missing"),
        ([*ADD, "a.png", "-o", "out", "--output", "totl"], 'no output "totl"; did you mean "total"?'),
        ([*ADD, "a.png", "-o", "out.xyz"], 'cannot write ".xyz" files'),
        ([*ADD, "a.png", "b.png", "-o", "out.png"], "out.png names one file, but these inputs need a folder"),
        ([*ADD, "a.png", "b.png", "-o", "adder.yaml"], "adder.yaml is a file, but the results need a folder"),
        ([*ADD, "a.png", "-o", "out.jpg", "--bits", "16"], "out.jpg: 16 bits need a PNG or a TIFF"),
        ([*ADD, "a.png", "-o", "out.png", "--rgba"], "--rgba draws an output of four channels, and there is none"),
        ([*ADD, "empty", "-o", "out"], "empty: no picture lies directly in this folder"),
        ([*ADD, "a" * 300, "-o", "out"], "File name too long"),
        ([*ADD, "a.png", "-o", "out", "--backend", "gpu"], 'no backend "gpu"'),
        ([*MIX, "a.png", "b.png", "-o", "out"], "has 2 inputs, so name each: left=PICTURE right=PICTURE"),
        ([*MIX, "left=a.png", "-o", "out"], 'input "right" has no picture'),
        ([*MIX, "left=a.png", "right=b.png", "-o", "out"], 'a.png, b.png: input "right" has shape [1, 1, 5, 7]'),
    ],
)
def test_refusals(words, message):
    write_noise("a.png"), write_noise("b.png"), Path("empty").mkdir()
    before = contents(".")
    assert message in refusal(*words)
    assert contents(".") == before


def test_a_missing_compiler_stops_a_folder_with_one_message(monkeypatch, tmp_path):
    monkeypatch.setenv("NAPC_CACHE_DIR", str(tmp_path / "cache"))
    write_noise("in/a.png"), write_noise("in/b.png")
    monkeypatch.setenv("CC", "absent")
    (message,) = refusal("run", "adder.yaml", "in", "-o", "out", "--backend", "cpu").splitlines()
    assert 'needs a C compiler, and "absent" was not found; install one' in message
