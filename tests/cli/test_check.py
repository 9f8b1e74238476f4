"""napc check, and what all commands share."""

import subprocess
import sys
from importlib.metadata import version

import pytest

from commands import ADDER, LEARNER, call, refusal, succeed, write_spec
from napc.cli import COMMANDS


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_sound_spec_is_summarised():
    out = succeed("check", write_spec("learner.yaml", LEARNER))
    assert out == "learner: 1 layer, 2 features, 9 parameters, 2 steps, 6x4 or any other size\n"


def test_a_shipped_spec_is_named_bare():
    assert "235 parameters" in succeed("check", "super_resolution")
    assert 'did you mean the shipped spec "contrast_norm"?' in refusal("check", "contrast_nrom")


@pytest.mark.parametrize(
    ("file", "given", "message"),
    [
        ("photo.JPG", "photo.JPG", "this is no spec; name the network first"),
        ("net.onnx", "net.onnx", "this is an ONNX model; turn it into a spec with `napc import`"),
        ("net.pt", "net.pt", "this is a PyTorch file; write its model with torch.onnx.export"),
        ("net.safetensors", "net.safetensors", "these are weights; name their spec"),
        ("manifest.json", ".", "this is a bundle, which only `napc run` takes"),
        ("net.yaml", "net", "no such spec; did you mean net.yaml?"),
    ],
)
def test_what_is_given_in_place_of_a_spec_is_named(tmp_path, file, given, message):
    (tmp_path / file).write_bytes(b"\xff\0")
    assert refusal("check", given).startswith(f"{given}: {message}")


def test_every_fault_is_reported_with_its_place():
    spec = ADDER.replace("from: image", "from: imag").replace("steps: 2", "steps: 0")
    first, second = refusal("check", write_spec("bad.yaml", spec)).splitlines()
    assert first.startswith("bad.yaml:3:8: ")
    assert second.startswith("bad.yaml:11:23: ") and second.endswith('did you mean "image"?')


def test_a_warning_leaves_the_status_alone():
    result = call("check", write_spec("deaf.yaml", ADDER.replace("from: image", "from: total")))
    assert result.status == 0
    assert 'deaf.yaml:13:18: warning: no input reaches output "total"' in result.err


def test_faults_of_the_layout_and_the_training_recipe_are_both_reported():
    spec = LEARNER + "layout: {cpu: {layers: {pixel: {fuse: false}}}}\ntrain: {targets: {totl: clean.npy}}\n"
    layout, train = refusal("check", write_spec("bad.yaml", spec)).splitlines()
    assert layout.startswith("bad.yaml:14:") and 'there is no layer "pixel"' in layout
    assert train.startswith("bad.yaml:15:") and 'there is no output "totl"' in train


def test_set_overrides_a_constant():
    assert "25 parameters" in succeed("check", write_spec("learner.yaml", LEARNER), "--set", "side=5")
    assert 'did you mean "side"?' in refusal("check", "learner.yaml", "--set", "sid=5")


@pytest.mark.parametrize("setting", ["rate", "rate=", "rate=fast", "rate=nan"])
def test_set_takes_a_number(setting):
    assert f"'{setting}' is not NAME=NUMBER" in refusal("check", write_spec("a.yaml", ADDER), "--set", setting)


def test_version():
    assert succeed("--version") == f"napc {version('napc')}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_is_listed_and_has_help(name):
    assert f"\n  {name} " in succeed("--help")
    assert succeed(name, "--help").startswith(f"Usage: napc {name} ")


def test_an_unknown_command():
    assert "No such command 'chek'" in refusal("chek")


@pytest.mark.parametrize("interrupted", ["napc.cli.options.load_network", "napc.cli.import_module"])
def test_ctrl_c_gives_130_and_no_traceback(monkeypatch, interrupted):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(interrupted, interrupt)
    result = call("check", "contrast_norm")
    assert (result.status, result.err.strip()) == (130, "")


def test_the_process_exits_with_the_status():
    done = subprocess.run([sys.executable, "-m", "napc.cli", "check", "absent.yaml"], capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.startswith("absent.yaml: no such file")
