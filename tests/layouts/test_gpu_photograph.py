"""A user's first steps on a GPU: compile a bundle, and run it on a photograph."""

from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from commands import succeed
from plans import GPU, needs_gpu

pytestmark = needs_gpu


def test_a_bundle_gives_the_cpus_picture(tmp_path):
    pytest.importorskip("skimage", reason="the photograph comes with scikit-image")
    photograph, bundle = tmp_path / "photograph.png", tmp_path / "bundle"
    Image.open(files("skimage.data") / "rocket.jpg").save(photograph)
    succeed("compile", Path(__file__).parents[2] / "specs" / "contrast_norm.yaml", "-o", bundle)
    pictures = []
    for backend in (GPU, "cpu"):
        result = tmp_path / f"contrast_norm-{backend}.png"
        succeed("run", bundle, photograph, "-o", result, "--backend", backend)
        pictures.append(np.asarray(Image.open(result), int))
    assert np.abs(pictures[0] - pictures[1]).max() <= 1 and pictures[0].std() > 10
