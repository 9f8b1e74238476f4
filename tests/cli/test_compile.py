"""napc compile"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import napc
import napc_runtime
from commands import ADDER, LEARNER, contents, refusal, succeed, write_spec
from napc.cli import options
from napc.spec import shipped

BUNDLE = Path("build/learner")
WEIGHTS = BUNDLE / "weights.safetensors"


@pytest.fixture(autouse=True)
def a_spec_and_two_weights_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_spec("learner.yaml", LEARNER)
    for seed, name in enumerate(("first", "second"), 1):
        napc.compile("learner.yaml", "reference", seed=seed).save(name)


def manifest(folder=BUNDLE):
    return json.loads(Path(folder, "manifest.json").read_text())


def test_it_says_what_it_made_and_needs_no_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CC", "absent")
    lines = [line.split() for line in succeed("compile", "learner.yaml").splitlines()]
    assert ["pixels", "6x4", "9", "image,", "total"] in lines
    (cuda,) = (line for line in lines if line[:1] == ["cuda/*.cu"])
    sources = [path.read_text() for path in BUNDLE.glob("cuda/*.cu")]
    assert cuda[3:7] == [str(sum(s.count("__global__") for s in sources)), "kernels", "in", str(len(sources))]
    assert "no weights yet" in " ".join(lines[-1])
    assert set(contents(BUNDLE)) == {"manifest.json", *manifest()["files"]}
    assert os.listdir("build") == ["learner"]  # noqa: PTH208


def test_another_process_in_another_folder_writes_the_same_bytes():
    for hash_seed in "12":
        command = [sys.executable, "-m", "napc.cli", "compile", "learner.yaml", "--weights", "first", "-o", hash_seed]
        zone = f"UTC+{hash_seed}"
        subprocess.run(command, env={**os.environ, "PYTHONHASHSEED": hash_seed, "TZ": zone}, check=True)
    assert contents("1") == contents("2")


def test_set_seed_and_layout_reach_the_bundle():
    write_spec("layout.yaml", {"napc": 1, "cpu": {"plan": "examples"}})
    succeed("compile", "learner.yaml", "--set", "side=5", "--seed", "7", "--layout", "layout.yaml")
    expected = napc.compile("learner.yaml", constants={"side": 5}, seed=7).parameters.vector
    assert napc_runtime.load(BUNDLE).parameters.vector.tolist() == expected.tolist()
    assert all("examples" in path.name for path in BUNDLE.glob("cpu/*.c"))


def test_a_network_without_parameters_has_gradients_only_on_request():
    write_spec("adder.yaml", ADDER)
    image = {"image": np.ones((4, 4), np.float32)}
    succeed("compile", "adder.yaml", "-o", "lean")
    outputs, pullback = napc_runtime.load("lean").vjp(image)
    with pytest.raises(napc.ArgumentError, match="has no parameters, and so no gradients; compile it with --gradient"):
        pullback(outputs)
    succeed("compile", "adder.yaml", "-o", "whole", "--gradient")
    assert napc_runtime.load("whole").pullback(image, outputs)[1]["image"].any()


def test_the_bundle_of_contrast_norm_is_under_a_megabyte():
    succeed("compile", "contrast_norm", "-o", "bundle")
    assert sum(path.stat().st_size for path in Path("bundle").rglob("*.*")) < 1e6


def test_precision_overrides_the_specs_own():
    assert options.read_network("learner.yaml", None, "bfloat16").precision == "bfloat16"
    assert "'half' is not one of" in refusal("compile", "learner.yaml", "--precision", "half")


def test_compiling_again_drops_stale_sources_and_keeps_the_users_files():
    succeed("compile", "learner.yaml", "--weights", "first")
    own = {"notes.txt": b"mine", "cpu/run_me.c": b"mine too", "weights.safetensors": Path("first").read_bytes()}
    for name, content in own.items():
        (BUNDLE / name).write_bytes(content)
    write_spec("layout.yaml", {"napc": 1, "cpu": {"plan": "examples"}})
    assert "the weights that were there" in succeed("compile", "learner.yaml", "--layout", "layout.yaml")
    after = contents(BUNDLE)
    assert set(after) == {"manifest.json", *manifest()["files"], *own}
    assert own.items() <= after.items() and manifest()["trained"]


def test_an_open_file_stays_the_same_file_and_private_weights_stay_private():
    Path("first").chmod(0o600)
    napc.compile("learner.yaml", "reference").save("first")
    succeed("compile", "learner.yaml", "--weights", "first")
    with (BUNDLE / "job.log").open("w") as log:
        succeed("compile", "learner.yaml")
        log.write("later")
    assert (BUNDLE / "job.log").read_text() == "later" and WEIGHTS.stat().st_mode & 0o777 == 0o600


def test_a_link_to_weights_that_are_gone():
    succeed("compile", "learner.yaml")
    WEIGHTS.symlink_to("../gone")
    assert "move that file away, or pass --weights" in refusal("compile", "learner.yaml")
    succeed("compile", "learner.yaml", "--weights", "second")
    assert WEIGHTS.read_bytes() == Path("second").read_bytes() and not Path("build/gone").exists()


def test_new_weights_set_the_old_ones_aside():
    for name in ("first", "first", "second", WEIGHTS, "first"):
        out = succeed("compile", "learner.yaml", "--weights", name)
    assert f"are now {BUNDLE / 'weights.old2.safetensors'}" in out
    first, second = Path("first").read_bytes(), Path("second").read_bytes()
    assert [path.read_bytes() for path in sorted(BUNDLE.glob("weights*"))] == [first, second, first]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--set", "side=5"], "has shape [1, 1, 5, 5], but got [1, 1, 3, 3]; move that file away, or pass --weights"),
        (["--set", "side=5", "--weights", "second"], "the weights in second are for another network"),
        (["--weights", "learner.yaml"], "cannot read the weights in learner.yaml"),
        (["--weights", "absent"], "absent: no such file"),
        (["--set", "side=0"], "learner.yaml:11:"),
    ],
)
def test_a_refusal_leaves_the_bundle_as_it_was(words, message):
    succeed("compile", "learner.yaml", "--weights", "first")
    before = contents("build")
    assert message in refusal("compile", "learner.yaml", *words)
    assert contents("build") == before


@pytest.mark.parametrize("failing", ["replace", "rename"])
def test_a_failed_write_leaves_the_bundle_as_it_was(monkeypatch, failing):
    succeed("compile", "learner.yaml", "--weights", "first")
    before, original = contents("build"), getattr(Path, failing)

    def fail_near_the_end(path, argument):
        if path.name == "new" or argument.name == "manifest.json":
            raise OSError(28, "No space left on device")
        return original(path, argument)

    monkeypatch.setattr(Path, failing, fail_near_the_end)
    assert "No space left on device" in refusal("compile", "learner.yaml", "--weights", "second")
    assert contents("build") == before


@pytest.mark.parametrize("name", ["photo.png", "manifest.json", "tables.npz", "weights.safetensors"])
def test_a_folder_that_is_not_a_bundle_is_left_alone(name):
    Path("mine").mkdir()
    Path("mine", name).write_text('{"name": "a web app", "files": []}')
    assert "mine holds other files and is not a bundle" in refusal("compile", "learner.yaml", "-o", "mine")
    assert contents("mine") == {name: b'{"name": "a web app", "files": []}'}


def test_a_file_and_the_current_folder_are_refused(monkeypatch):
    assert "cannot write the bundle first: Not a directory" in refusal("compile", "learner.yaml", "-o", "first")
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    assert "is in use as the current folder" in refusal("compile", "../learner.yaml", "-o", ".")


def test_a_link_to_an_empty_folder_stays_a_link():
    Path("déjà vu").mkdir()
    Path("link").symlink_to("déjà vu")
    succeed("compile", "learner.yaml", "-o", "link")
    assert Path("link").is_symlink() and manifest("déjà vu")["name"] == "learner"


def test_compiling_again_mends_a_damaged_bundle():
    succeed("compile", "learner.yaml", "--weights", "first")
    before = contents(BUNDLE)
    (BUNDLE / "manifest.json").write_text("{")
    succeed("compile", "learner.yaml")
    assert contents(BUNDLE) == before | {"manifest.old1.json": b"{"}


def test_an_edited_kernel_is_set_aside_unless_it_may_be_overwritten():
    succeed("compile", "learner.yaml")
    before, kernel = contents(BUNDLE), min(BUNDLE.glob("cuda/*.cu"))
    kernel.write_text("// by hand")
    assert f"The edited {kernel} is now {kernel.with_suffix('.old1.cu')}" in succeed("compile", "learner.yaml")
    kept = before | {f"cuda/{kernel.stem}.old1.cu": b"// by hand"}
    assert contents(BUNDLE) == kept
    kernel.write_text("// again")
    succeed("compile", "learner.yaml", "--overwrite")
    assert contents(BUNDLE) == kept


def test_names_that_are_not_identifiers_keep_their_own_folders():
    names = ["цифры", "буквы", "a-b", "a_b"]
    for name in names:
        succeed("compile", write_spec(f"{name}.yaml", ADDER))
    assert {manifest(folder)["name"] for folder in Path("build").iterdir()} == set(names)


def test_shipped_weights(monkeypatch):
    Path("shipped/weights").mkdir(parents=True)
    monkeypatch.setattr(shipped, "_folder", Path("shipped").resolve)
    write_spec("shipped/learner.yaml", LEARNER)
    write_spec("shipped/adder.yaml", ADDER)
    Path("shipped/weights/learner.safetensors").write_bytes(Path("first").read_bytes())
    for folder, words, trained in (
        ("default", ["learner"], True),
        ("by_name", ["learner.yaml", "--weights", "learner"], True),
        ("own_spec", ["learner.yaml"], False),
        ("reshaped", ["learner", "--set", "side=5"], False),
        ("none", ["adder"], False),
    ):
        succeed("compile", *words, "-o", folder)
        assert manifest(folder)["trained"] == trained, folder
    by_name, by_path = (napc.compile("learner", weights=name).parameters.vector for name in ("learner", "first"))
    assert by_name.tolist() == by_path.tolist()
    succeed("compile", "learner", "--weights", "second")
    succeed("compile", "learner")
    assert WEIGHTS.read_bytes() == Path("second").read_bytes()
    assert 'did you mean the shipped weights file "learner"?' in refusal("compile", "learner", "--weights", "lerner")
