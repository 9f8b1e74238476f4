"""Files changed at random are accepted and right, or refused with a cause. NAPC_MUTATIONS=50 tries 50 times as many."""

import json
import os
import random
import re
from pathlib import Path

import numpy as np
import pytest

import napc
import napc_runtime
from commands import LEARNED, LEARNER, call, succeed, write_noise, write_spec
from napc.spec import load_network

pytestmark = pytest.mark.filterwarnings("ignore")
ROOT, TIMES = Path(__file__).parents[1], int(os.environ.get("NAPC_MUTATIONS", "1"))
SPECS = sorted([*ROOT.glob("specs/*.yaml"), *ROOT.glob("tests/conformance/*.yaml")])
TOKEN = re.compile(r"[\w.]+|\s+|.")
ODD = [*"[]{}(),:*&!|>'\"#%@-+/~?\t\n\0é", "0", "-1", "1", "2", "3", "0.5", "1e999", "1e-50", "10**30", "99999999999"]
ODD += ["null", "true", "[]", "{}", '""', "learn", "mean", "global", "x", "level", "<<", "!!binary", "[[1], [1, 2]]"]


def mutated(text, rng):
    """With one or two words replaced by odd ones or by others of the text, or a line dropped or doubled."""
    for _ in range(rng.choice([1, 1, 2])):
        parts = text.splitlines(keepends=True) if (by_line := rng.random() < 0.2) else TOKEN.findall(text)
        words = [i for i, part in enumerate(parts) if part[0].isalnum() and rng.random() < 0.9] or [0]
        at = rng.randrange(len(parts)) if by_line or rng.random() < 0.2 else rng.choice(words)
        parts[at] = rng.choice(["", 2 * parts[at]] if by_line else [rng.choice(ODD), parts[rng.choice(words)]])
        text = "".join(parts) or " "
    return text


def assert_agrees_with_the_reference(path):
    network = load_network(path)
    nets = [napc.compile(network, backend) for backend in ("cpu", "reference")]
    rng, inputs = np.random.default_rng(0), {}
    for name, entry in nets[0].inputs.items():
        sides = [-(-side // entry["scale"]) if entry["scale"] else 1 for side in network.size]
        inputs[name] = rng.random((1, entry["channels"], *sides), np.float32)
    found, expected = (net.run(inputs, 2, seed=0) for net in nets)
    for name, values in expected.items():
        # Cell by cell, so that a NaN hides no other value. Beyond 1e6, float32 and float64 part ways.
        np.testing.assert_array_equal(np.isnan(found[name])[np.isnan(values)], True)
        moderate = np.abs(values) < 1e6
        largest = np.abs(values[moderate]).max(initial=1)
        np.testing.assert_allclose(found[name][moderate], values[moderate], atol=1e-3 * largest)


@pytest.mark.parametrize("original", SPECS, ids=lambda path: path.stem)
def test_a_spec(original, tmp_path):
    text, path, accepted = re.sub(r"(?m)(^| )#.*", "", original.read_text()), tmp_path / "changed.yaml", 0
    for seed in range(25 * TIMES):
        path.write_text(mutated(text, random.Random(seed)), encoding="utf-8")
        result = call("check", path)
        if result.status:
            assert result.status == 2 and re.search(r"changed\.yaml:\d+:\d+: .", result.err), seed
        elif original.parent.name == "conformance" and np.prod(load_network(path).size) < 10_000:
            accepted += 1
            if accepted <= TIMES:
                assert_agrees_with_the_reference(path)


@pytest.mark.parametrize(
    "formula",
    ["sigmoid(2 * x) - max(x, rate) ** 2", "p_sigmoid(x, beta=2) / (1 + abs(log(x)))", "-min(x, 1e-1) + sat(x)"],
)
def test_an_expression(formula, tmp_path):
    accepted = 0
    for seed in range(60 * TIMES):
        transfer = json.dumps(mutated(formula, random.Random(seed)))
        spec = LEARNER.replace("side: 3", "side: 3, rate: 0.25").replace(
            "name: total", f"name: total\n        transfer: {transfer}"
        )
        result = call("check", path := write_spec(tmp_path / "changed.yaml", spec))
        if result.status:
            assert result.status == 2 and "changed.yaml:10:" in result.err, seed
        elif (accepted := accepted + 1) <= 3 * TIMES:
            assert_agrees_with_the_reference(path)
    assert accepted


def damaged(content, rng):
    at = rng.randrange(len(content) if rng.random() < 0.5 else min(len(content), 200))
    return content[:at] + rng.choice(
        [b"", content[at + 1 :], rng.randbytes(1) + content[at + 1 :], b"9" + content[at + 1 :]]
    )


@pytest.fixture
def bundle(tmp_path):
    napc.compile(spec := write_spec(tmp_path / "learner.yaml", LEARNER)).save(tmp_path / "weights.safetensors")
    succeed("compile", spec, "--weights", tmp_path / "weights.safetensors", "-o", tmp_path / "bundle")
    return tmp_path / "bundle"


@pytest.mark.parametrize("name", ["manifest.json", "tables.npz"])
def test_a_bundle(bundle, name):
    image, whole = {"image": write_noise(bundle.parent / "in.png")}, (bundle / name).read_bytes()
    expected = napc_runtime.load(bundle).run(image)["total"]
    for seed in range(100 * TIMES):
        rng = random.Random(seed)
        is_text = name == "manifest.json" and seed % 2
        (bundle / name).write_bytes(mutated(whole.decode(), rng).encode() if is_text else damaged(whole, rng))
        try:
            assert (napc_runtime.load(bundle).run(image)["total"] == expected).all()
        except napc.NapcError as error:
            assert "bundle" in str(error), seed


def test_weights(bundle):
    """The values have no checksum, so a changed one is taken, and no other may change with it."""
    path = bundle / "weights.safetensors"
    expected, whole = napc_runtime.load(bundle).parameters[LEARNED], path.read_bytes()
    for seed in range(300 * TIMES):
        path.write_bytes(damaged(whole, random.Random(seed)))
        try:
            assert (napc_runtime.load(bundle).parameters[LEARNED] != expected).sum() <= 1
        except napc.NapcError as error:
            assert "weights.safetensors" in str(error), seed
