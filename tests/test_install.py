"""The wheel holds all of napc, and does the demo's job outside the checkout."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from commands import contents

ROOT = Path(__file__).parents[1]
NAPC, RUNTIME = (tomllib.loads((folder / "pyproject.toml").read_text()) for folder in (ROOT, ROOT / "runtime"))
PACKAGES = NAPC["tool"]["setuptools"]["package-dir"]


def install(source, target):
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", target, source], check=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds `source`, a copy so that building leaves the checkout alone, and `installed`, from its wheel."""
    folder = tmp_path_factory.mktemp("install")
    for path in PACKAGES.values():
        shutil.copytree(ROOT / path, folder / "source" / path, ignore=shutil.ignore_patterns("__pycache__"))
    for path in (ROOT / "pyproject.toml", *ROOT.glob("README*"), *ROOT.glob("LICENSE*")):
        shutil.copy(path, folder / "source")
    install(folder / "source", folder / "installed")
    return folder


def test_the_wheel_holds_every_file(folder):
    installed = set(contents(folder / "installed"))
    for package, path in PACKAGES.items():
        expected = {f"{package.replace('.', '/')}/{name}" for name in contents(folder / "source" / path)}
        assert expected - installed == set()


def test_the_runtime_installs_alone_as_it_is_in_napc(folder, tmp_path):
    shutil.copy(ROOT / "runtime/pyproject.toml", folder / "source/runtime")
    install(folder / "source/runtime", tmp_path)
    assert contents(tmp_path / "napc_runtime") == contents(folder / "source/runtime/napc_runtime")
    whole, alone = NAPC["project"], RUNTIME["project"]
    assert (alone["version"], alone["requires-python"]) == (whole["version"], whole["requires-python"])
    assert set(alone["dependencies"]) <= set(whole["dependencies"])
    assert all(whole["optional-dependencies"][extra] == own for extra, own in alone["optional-dependencies"].items())


def test_the_wheel_runs_the_demo(folder):
    # -S keeps out the hook of the editable install, which would supply whatever the wheel lacks.
    libraries = [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    path = os.pathsep.join([str(folder / "installed"), *libraries])
    for words in (
        ["installed/bin/napc", "compile", "contrast_norm"],
        [ROOT / "examples/demo.py", "build/contrast_norm", "demo.png"],
    ):
        subprocess.run([sys.executable, "-S", *words], cwd=folder, env={**os.environ, "PYTHONPATH": path}, check=True)
    with Image.open(folder / "demo.png") as picture:
        before, after = np.hsplit(np.asarray(picture, float), 2)
    assert abs(after.mean() - 128) < 10 < 128 - before.mean()  # the dark photograph comes out around grey
    assert np.abs(np.diff(after)).mean() > 2 * np.abs(np.diff(before)).mean()
