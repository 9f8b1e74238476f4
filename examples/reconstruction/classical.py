"""The methods that need no training, through scikit-image and Pillow. Pictures are [N, 1, H, W]."""

from __future__ import annotations

from itertools import product

import numpy as np
from PIL import Image
from skimage.restoration import denoise_tv_chambolle, inpaint_biharmonic

from examples.reconstruction.experiment import Images, error


def biharmonic(images: Images, hidden: Images) -> Images:
    return np.stack([inpaint_biharmonic(image[0], mask[0]) for image, mask in zip(images, hidden, strict=True)])[
        :, None
    ]


def total_variation(images: Images, tuning: tuple[Images, Images]) -> Images:
    """Smooths, removes the background and stretches the contrast, with the settings that suit `tuning` best."""

    def smoothed(noisy: Images, weight: float) -> Images:
        smooth = np.stack([denoise_tv_chambolle(image[0], weight) for image in noisy])[:, None]
        return np.asarray(smooth - np.median(smooth, axis=(2, 3), keepdims=True))

    def stretched(smooth: Images, floor: float, gain: float) -> Images:
        return np.asarray(((smooth - floor) * gain).clip(0, 1))

    trials = {weight: smoothed(tuning[0], weight) for weight in (0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.2, 0.3)}
    settings = product(trials, np.arange(0, 0.17, 0.02).tolist(), np.arange(1.5, 4.1, 0.25).tolist())
    weight, floor, gain = min(settings, key=lambda s: error(stretched(trials[s[0]], s[1], s[2]), tuning[1]))
    return stretched(smoothed(images, weight), floor, gain)


def enlarged(images: Images, side: int, method: Image.Resampling = Image.Resampling.BICUBIC) -> Images:
    resized = [np.asarray(Image.fromarray(image[0]).resize((side, side), method)) for image in images]
    return np.stack(resized)[:, None].clip(0, 1)
