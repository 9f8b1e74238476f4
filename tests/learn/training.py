"""The two small networks that the tests of training share, so that they build few kernels, and synthetic data."""

import signal

import numpy as np
import pytest
import yaml
from PIL import Image

import napc
from napc.learn.config import read_recipe
from napc.learn.data.batch import join
from napc.learn.data.feed import open_data
from napc.learn.loop import Loop
from napc.learn.ranks import Ranks
from napc.spec import Network, load_network

TEXT = """\
napc: 1
name: tiny
size: {height: 6, width: 8}
steps: 3
layout: {cpu: {plan: columns}}
layers:
  - name: pixels
    features:
      - {name: image, input: true}
      - name: state
        count: 2
        transfer: sigmoid
        bias: learn
        initial: learn
        projections:
          input: {from: image, window: 3}
          lateral: {from: state, sign: positive}
          backward: {from: above.state, sign: negative}
  - name: coarse
    features:
      - name: state
        count: 3
        transfer: tanh
        projections:
          forward: {from: below.state}
  - name: top
    scale: global
    features:
      - name: scores
        count: 3
        bias: learn
        projections:
          pool: {from: below.state, weights: mean, channelwise: true, gain: learn}
outputs: {clean: "pixels.state[0]", kind: top.scores, half: coarse.state}
"""
SPEC = yaml.safe_load(TEXT)
NETWORK = load_network(SPEC)
NOISE = [{"noise": 0.3}]
QUIETLY = {"backend": "cpu", "threads": 1, "progress": False}


def pictures(count=24, shape=(6, 8), seed=0):
    return (np.random.default_rng(seed).random((count, 1, *shape)) > 0.5).astype(np.float32)


AUTOMATON = load_network(
    yaml.safe_load("""
napc: 1
size: {height: 6, width: 8}
steps: 4
layout: {cpu: {plan: columns}}
layers:
  - name: grid
    features:
      - {name: seed, input: true, count: 2}
      - {name: dice, random: uniform}
      - name: state
        count: 2
        initial: {from: seed}
        combine: old + dice * change
        projections: {old: state, dice: dice, change: {from: state, window: 3, bias: learn, transfer: tanh}}
outputs: {picture: "grid.state[0]"}
train: {centre: {seed: [0, 1]}, step_weights: last, unit_gradients: true}
""")
)
GROWING = {
    "spec": AUTOMATON,
    "inputs": None,
    "targets": np.full((1, 6, 8), 0.5, np.float32),
    "steps": [2, 4],
    "batch": 4,
    "pool": {"size": 8, "damage": 1},
}
_CLIPS = [pictures(length, seed=length) for length in (14, 9, 20)]
CLIPS = {"inputs": _CLIPS, "targets": _CLIPS, "frames": 9, "steps": 3, "batch": 3}


def train(spec=NETWORK, **settings):
    """By default, a few updates of learning to remove noise."""
    defaults = {} if "batches" in settings else {"targets": pictures(), "batch": 8}
    if not settings.keys() & {"inputs", "batches"}:
        defaults["degrade"] = NOISE
    if not settings.keys() & {"minutes", "epochs"}:
        defaults["updates"] = 12
    return napc.train(spec, **QUIETLY | defaults | settings)


def interrupted(monkeypatch, after, **settings):
    move = Loop._move

    def moved(loop, *arguments):
        move(loop, *arguments)
        if loop.state.update == after:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patched:
        patched.setattr(Loop, "_move", moved)
        return train(**settings)


def refusal(kind=napc.ArgumentError, **settings):
    with pytest.raises(kind) as raised:
        train(**settings)
    return str(raised.value)


def data_of(spec=NETWORK, ranks=None, **settings):
    """What a run would be fed, without building a kernel."""
    network = spec if isinstance(spec, Network) else load_network(spec)
    return open_data(napc.compile(network, "cpu"), read_recipe(network, settings), ranks or Ranks(), None, None, None)


def whole(spec=NETWORK, **settings):
    """All the examples, in their order."""
    data = {role: source for role, source in settings.items() if role in ("inputs", "targets", "masks")}
    return join(data_of(spec, **settings, validation=data).validation)


def save(path, pixels):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(path)


def draws(data, count):
    span = (0, 0)
    for update in range(count):
        batch, span, _ = data.draw(span, update / count)
        yield batch


def figures(history):
    """All but the times."""
    return np.array([record._replace(seconds=0) for record in history])
