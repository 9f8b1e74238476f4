"""Trains video_gru as a denoiser on synthetic motion, and compares it with the same network on single frames.

python -m examples.video.denoise
"""

from __future__ import annotations

from argparse import Namespace

import numpy as np

import napc
from benchmarks.pages import table
from examples import command, photos
from examples.photos import Planes
from examples.video import motion
from napc.spec import load_network

SPEC = "video_gru"
NOISE = 0.1
TRAINING = {"count": 120, "frames": 32, "side": 96}
TEST = {"count": 8, "frames": 96, "side": 96}


def streamed(net: napc.Net, clips: Planes) -> Planes:
    stream = net.stream()
    return np.stack([stream.step({"frame": frames})["clean"] for frames in clips.swapaxes(0, 1)], axis=1)


def frame_by_frame(net: napc.Net, clips: Planes) -> Planes:
    return np.stack([net.run({"frame": frames}, 1)["clean"] for frames in clips.swapaxes(0, 1)], axis=1)


def denoise(options: Namespace) -> None:
    data = {"targets": motion.clips(photos.TRAINING, **TRAINING, seed=0), "validation": 0, "updates": options.updates}
    recipe = load_network(SPEC).train
    result = command.train(options, SPEC, SPEC, **data)
    command.ship(options, SPEC)
    # As many updates, of as many frames.
    single = command.train(
        options, "single_frames", SPEC, **data, frames=1, steps=1, batch=recipe["batch"] * recipe["steps"]
    )

    clean = motion.clips(photos.TEST, **TEST, seed=1) / np.float32(255)
    noisy = photos.noisy(clean, NOISE, np.random.default_rng(0))
    found = {
        f"Input, with noise of deviation {NOISE}": noisy,
        "Single frames, the same network trained on as many": frame_by_frame(single.net, noisy),
        "Stream": streamed(result.net, noisy),
    }
    trained, length = recipe["frames"], TEST["frames"]
    spans = {
        "All frames": np.s_[:, :],
        "The first": np.s_[:, :1],
        f"2 to {trained}": np.s_[:, 1:trained],
        f"The last {trained}": np.s_[:, -trained:],
    }
    rows = [[title, *(f"{photos.psnr(own[s], clean[s]):.2f}" for s in spans.values())] for title, own in found.items()]
    heads = [f"PSNR in dB, {len(clean)} synthetic clips of {length} frames", *spans]
    shown = {title: own[0, -1] for title, own in (found | {"Original": clean}).items()}
    text = f"{table(heads, rows)}\n\n{command.length(result)}"
    command.report(options, SPEC, text, photos.side_by_side(shown), "The last frame of a test clip, by each method")


if __name__ == "__main__":
    parser = command.parser(__doc__)
    parser.add_argument("--updates", type=int, help="for each network; default: the spec's")
    command.run(denoise, parser)
