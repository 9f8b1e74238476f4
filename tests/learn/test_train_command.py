import numpy as np
import pytest
from PIL import Image
from training import TEXT, pictures, train

from commands import call, refusal, succeed, write_noise
from napc_runtime.parameters import read_weights


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "spec.yaml").write_text(TEXT)
    np.save("clean.npy", pictures())


def test_two_folders_give_weights_that_run(tmp_path, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    for number, shape in enumerate([(9, 14), (20, 11), (6, 8)]):
        for name in ("noisy", "clean"):
            write_noise(f"{name}/{number}.png", shape, number)
    result = call("train", "spec.yaml", "--input", "noisy", "--target", "clean", "--updates", 20, "--backend", "cpu")
    assert result.status == 0 and result.out.startswith("Finished after 20 updates")
    assert "update 1  loss 0." in result.err and "5%" in result.err
    names = ["tiny.checkpoint.safetensors", "tiny.log.csv", "tiny.loss.png", "tiny.safetensors"]
    assert sorted(path.name for path in tmp_path.glob("*tiny*")) == names
    with Image.open("tiny.loss.png") as plot:
        assert np.asarray(plot.convert("L")).std() > 10
    words = ["--input", "noisy", "--target", "clean", "--updates", 21, "--backend", "cpu"]
    assert call("train", "spec.yaml", *words, "--resume").out.startswith("Finished after 21 updates")
    succeed("run", "spec.yaml", "noisy/0.png", "-o", "out", "--weights", "tiny.safetensors", "--backend", "cpu")


def test_a_run_that_never_improves_says_so():
    words = ["--target", "clean.npy", "--degrade", "noise=0.3", "--updates", 3, "--rate", 1000, "--backend", "cpu"]
    assert "warning: no update did better than the starting weights" in call("train", "spec.yaml", *words).err


def test_flags_the_section_and_python_agree(tmp_path):
    (tmp_path / "spec.yaml").write_text(TEXT + "train: {targets: clean.npy, rate: 0.05, batch: 3}")
    flags = ["--degrade", "noise=3e-1", "--batch", 8, "--with", "freeze=[top, coarse]", "--updates", 12]
    result = call("train", "spec.yaml", *flags, "--threads", 1, "--backend", "cpu", "-o", "a/b.safetensors")
    assert result.err.splitlines()[-1].startswith("update 12  loss 0.")
    expected = train(rate=0.05, freeze=["top", "coarse"]).net.parameters
    assert all((array == expected[name]).all() for name, array in read_weights(tmp_path / "a/b.safetensors")[0].items())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "there are no targets"),
        (["--target", "claen=clean.npy"], 'there is no output "claen"; did you mean "clean"?'),
        (["--target", "a", "--target", "b"], "with several, each needs its name"),
        (["--target", "kind=a", "--target", "kind=b"], "kind is given twice"),
        (["--degrade", "noise"], "'noise' is not KEY=VALUE"),
        (["--degrade", "nose=1"], 'unknown key "nose"; did you mean "noise"?'),
        (["--with", "out=x"], 'unknown key "out"'),
        (["--with", "freeze=[a"], "--with freeze:"),
        (["--rate", "nan"], "train.rate: this number is not finite"),
        (["--epochs", "1e30"], "train.epochs: this is beyond the limit of 1,000,000,000,000,000"),
        (["--steps", 10**9], "train.steps: this is beyond the limit of 1,000,000;"),
        (["--degrade", "occlude={size: 1e30}"], "train.degrade: this is beyond the limit"),
        (["--batch", 0], '"batch" must be a whole number from 1, not 0'),
    ],
)
def test_bad_flags(words, message):
    assert message in refusal("train", "spec.yaml", *words)
