"""What the tests of the commands and of bundles share: small specs, and a way to call a command."""

import contextlib
import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml
from PIL import Image

from napc.cli import main
from napc.images import open_picture

# Adds `rate` times its input at every step, so the output is 0.5 * image.
ADDER = """\
napc: 1
size: {height: 4, width: 6}
steps: 2
constants: {rate: 0.25}
layers:
  - name: pixels
    features:
      - {name: image, input: true}
      - name: total
        projections:
          new: {from: image, weights: rate}
          old: {from: total, weights: 1}
outputs: {total: pixels.total}
"""

# The same with a learned window of `side` by `side` weights.
LEARNER = ADDER.replace("weights: rate", "window: side").replace("rate: 0.25", "side: 3")
LEARNED = "pixels.total.new.weights"


class Result(NamedTuple):
    status: int
    out: str
    err: str


def call(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(word) for word in words])
    return Result(status, out.getvalue(), err.getvalue())


def succeed(*words):
    result = call(*words)
    assert (result.status, result.err) == (0, "")
    return result.out


def refusal(*words):
    result = call(*words)
    assert result.status == 2
    return result.err


def write_spec(path, spec):
    Path(path).write_text(spec if isinstance(spec, str) else yaml.safe_dump(spec))
    return path


def write_noise(path, shape=(5, 7), seed=0):
    """A synthetic grey picture; returns its values from 0 to 1."""
    pixels = np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return pixels / 255


def read_pages(path, channels):
    with open_picture(path) as picture:
        return [picture.read(number, channels) for number in range(len(picture.pages))]


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
