"""Trains the colour denoiser and the 2x upscaler from a folder, and compares them with classical methods.

python -m examples.photographs.restore
"""

from __future__ import annotations

import shutil
import tempfile
from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from PIL import Image
from skimage.restoration import denoise_tv_chambolle

from benchmarks.pages import table
from examples import command, photos
from examples.photos import Planes
from napc.images import read_picture
from napc.learn.data.degrade import degrade

NOISE = 0.1
SHOWN = np.s_[:, 70:166, 120:216]  # of the first test photograph
_VARIATION_WEIGHTS = (0.05, 0.07, 0.1, 0.14)

Method = Callable[[Planes], Planes]


def total_variation(planes: Planes, weight: float) -> Planes:
    """On brightness and two colour differences, which are smoothed twice as much."""
    axes = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])
    turned = np.tensordot(axes, planes, 1).astype(np.float32)
    smooth = [denoise_tv_chambolle(plane, weight * factor) for plane, factor in zip(turned, (1, 2, 2), strict=True)]
    return np.tensordot(axes.T, smooth, 1)


def enlarged(planes: Planes, kind: Image.Resampling) -> Planes:
    size = 2 * planes.shape[2], 2 * planes.shape[1]
    return np.array([Image.fromarray(plane).resize(size, kind) for plane in planes])


def denoiser(options: Namespace) -> None:
    random = np.random.default_rng(0)
    clean = read_picture(photos.TRAINING[0], 3)[:, :256, 128:384]
    sample = photos.noisy(clean, NOISE, random)
    weight = max(_VARIATION_WEIGHTS, key=lambda weight: photos.psnr(total_variation(sample, weight), clean))
    baselines = {
        f"Input, with noise of deviation {NOISE}": lambda planes: planes,
        "Total variation, tuned on a training photograph": partial(total_variation, weight=weight),
    }
    _compare(options, "photo_denoiser", lambda planes: photos.noisy(planes, NOISE, random), baselines)


def upscaler(options: Namespace) -> None:
    kinds = {"Bicubic": Image.Resampling.BICUBIC, "Lanczos": Image.Resampling.LANCZOS}
    baselines = {title: partial(enlarged, kind=kind) for title, kind in kinds.items()}
    random = np.random.default_rng(0)
    _compare(options, "photo_upscaler", lambda planes: degrade(planes[None], [{"shrink": 2}], random)[0], baselines)


def _compare(options: Namespace, spec: str, spoil: Method, baselines: Mapping[str, Method]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for path in photos.TRAINING:
            shutil.copy(path, folder)
        result = command.train(options, spec, spec, targets=folder, validation=0, updates=options.updates)
    command.ship(options, spec)

    def network(planes: Planes) -> Planes:
        (output,) = result.net.run({"photo": planes[None]}).values()
        return output[0]

    originals = [read_picture(path, 3) for path in photos.TEST]
    originals = [planes[:, : planes.shape[1] // 2 * 2, : planes.shape[2] // 2 * 2] for planes in originals]
    inputs = list(map(spoil, originals))
    found = {title: list(map(method, inputs)) for title, method in {**baselines, "Pyramid": network}.items()}
    rows = [[title, *(f"{score:.2f}" for score in map(photos.psnr, own, originals))] for title, own in found.items()]
    text = f"{table(['PSNR in dB', *(f'`{path.stem}`' for path in photos.TEST)], rows)}\n\n{command.length(result)}"
    shown = {title: own[0][SHOWN] for title, own in (found | {"Original": originals}).items()}
    command.report(options, spec, text, photos.side_by_side(shown), "A detail of a test photograph, by each method")


def restore(options: Namespace) -> None:
    for example in (denoiser, upscaler):
        if options.only in (None, example.__name__):
            example(options)


if __name__ == "__main__":
    parser = command.parser(__doc__)
    parser.add_argument("--only", choices=["denoiser", "upscaler"])
    parser.add_argument("--updates", type=int, help="default: the spec's")
    command.run(restore, parser)
