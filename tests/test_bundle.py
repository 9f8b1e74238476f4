"""Bundles and weights files: written by the compiler, read by the runtime."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import napc
import napc_runtime
from cases import relative_error
from commands import LEARNED, LEARNER, succeed, write_spec
from napc_runtime import BundleError

IMAGE = {"image": np.random.default_rng(0).random((3, 1, 5, 7), np.float32)}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """A folder with a spec, and its bundle with weights."""
    folder = tmp_path_factory.mktemp("compiled")
    spec = write_spec(folder / "learner.yaml", LEARNER)
    napc.compile(spec, seed=5).save(folder / "weights")
    succeed("compile", spec, "--weights", folder / "weights", "-o", folder / "bundle")
    return folder


@pytest.fixture
def bundle(compiled, tmp_path):
    return shutil.copytree(compiled / "bundle", tmp_path / "moved à part")


@pytest.mark.parametrize("backend", ["cpu", "cuda-sim"])
def test_a_moved_bundle_computes_what_its_spec_does(compiled, bundle, backend):
    direct, loaded = napc.compile(compiled / "learner.yaml", backend, seed=5), napc_runtime.load(bundle, backend)
    shutil.rmtree(bundle)
    expected = napc.compile(compiled / "learner.yaml", "reference", seed=5).run(IMAGE)["total"]
    assert relative_error(loaded.run(IMAGE)["total"], expected) < 1e-6
    (loss, gradients), (direct_loss, direct_gradients) = (
        net.loss_and_grad(IMAGE, {"total": IMAGE["image"]}) for net in (loaded, direct)
    )
    assert loss == direct_loss > 0
    assert gradients[LEARNED].tolist() == direct_gradients[LEARNED].tolist()


def test_a_bundle_holds_its_spec(compiled, bundle):
    held = json.loads((bundle / "manifest.json").read_text())["spec"]
    assert held == {"text": (compiled / "learner.yaml").read_text(), "constants": {}}


def test_every_plan_comes_back_as_it_was_generated(compiled, bundle):
    made, read = napc.compile(compiled / "learner.yaml").bundle, napc_runtime.load(bundle).bundle
    for plan in (plan for plan in made.manifest["plans"] if not plan["name"].endswith("_x4")):
        ours, theirs = (b.code(plan["target"], plan["name"]) for b in (made, read))
        assert (theirs.plan, theirs.source) == ({**plan, **ours.plan}, ours.source)
        np.testing.assert_equal(theirs.tables, dict(ours.tables))


def test_the_runtime_runs_a_bundle_without_the_compiler(bundle):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["napc", "yaml", "jinja2", "jsonschema", "fastjsonschema", "PIL", "typer"]))
import numpy, napc_runtime
print(napc_runtime.load({str(bundle)!r}).run({{"image": numpy.ones((5, 7))}})["total"].sum())
"""
    printed = subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE).stdout
    assert np.float32(printed) == napc_runtime.load(bundle).run({"image": np.ones((5, 7))})["total"].sum()


def test_other_line_ends_and_indents_are_no_damage(bundle):
    for path in bundle.glob("c*/*"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    manifest = bundle / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()), indent=4, sort_keys=True))
    assert napc_runtime.load(bundle).name == "learner"


def replace(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new, 1))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def remove(path):
    path.unlink()


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("manifest.json", remove, "not a whole bundle: .*manifest.json: No such file.*compile the spec again"),
        ("manifest.json", truncate, "manifest.json is damaged .*compile the spec again"),
        ("manifest.json", lambda path: path.write_text("[]"), "manifest.json is damaged"),
        ("manifest.json", replace(b'"steps": 2', b'"steps": 3'), "manifest.json is damaged: its checksum"),
        ("manifest.json", replace(b'"format": 2', b'"format": 3'), "has bundle format 3, .* up to 2; upgrade napc"),
        ("cpu/*.c", truncate, r"\.c is damaged: its checksum does not match"),
        ("cuda/*.cu", remove, r"not a whole bundle: .*\.cu: No such file"),
        ("tables.npz", truncate, "tables.npz is damaged"),
        ("weights.safetensors", remove, "weights.safetensors is missing"),
        ("weights.safetensors", truncate, "cannot read the weights in .*weights.safetensors"),
        ("weights.safetensors", lambda path: save_file({}, path, {"napc_weights": "2"}), "weights format 2, .*upgrade"),
        ("weights.safetensors", lambda path: save_file({"other": np.ones(1)}, path), f"they lack {LEARNED} and have"),
        ("weights.safetensors", lambda path: save_file({LEARNED: np.ones(9)}, path), r"\[1, 1, 3, 3\], but got \[9\]"),
    ],
)
def test_damage_is_refused_with_its_cause(bundle, pattern, damage, message):
    damage(min(bundle.glob(pattern)))
    with pytest.raises(BundleError, match=message):
        napc_runtime.load(bundle)


AWKWARD = """\
napc: 1
size: {height: 2, width: 3}
steps: 1
layers:
  - name: a
    features:
      - {name: float, input: true}
      - {name: b_c, projections: {threadIdx: {from: float, weights: {learn: 2}}}}
  - name: a_b
    scale: 1
    features:
      - {name: c, projections: {NAN: {from: a.float, weights: {learn: 3}}}}
outputs: {y1: a.b_c, call: a_b.c}
"""


@pytest.mark.parametrize("backend", ["cpu", "cuda-sim"])
def test_awkward_names_and_file_names_stay_text(tmp_path, monkeypatch, backend):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "*").mkdir()
    succeed("compile", write_spec("*/\n#error é..yaml", AWKWARD))
    (folder,) = (tmp_path / "build").iterdir()
    assert folder.name == "%0A%23error é."
    assert not any(b"#error" in path.read_bytes() for path in folder.glob("c*/*"))
    outputs = napc_runtime.load(folder, backend).run({"float": np.ones((2, 3))})
    assert {name: set(array.ravel()) for name, array in outputs.items()} == {"y1": {2}, "call": {3}}
