"""Networks that nothing in the compiler is fitted to. Time them when tuning is over, and tune to none of them."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.networks.task import Model, Task
from napc.spec.network import Pair


def _convolution(inputs: int, outputs: int, window: int = 3) -> nn.Conv2d:
    """With weights that keep the signal's size through a ReLU, so that every layer shows in the result."""
    convolution = nn.Conv2d(inputs, outputs, window, padding="same")
    nn.init.kaiming_uniform_(convolution.weight, nonlinearity="relu")
    return convolution


class Still(Model):
    """Takes one colour picture."""

    def example(self, batch: int, steps: int, size: Pair) -> dict[str, Tensor]:
        return {"image": torch.rand(batch, 3, *size)}


class Chain(Still):
    """A plain denoiser."""

    def __init__(self, width: int, depth: int, window: int) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(_convolution(width if n else 3, width, window) for n in range(depth))
        self.last = _convolution(width, 3, window)

    def forward(self, image: Tensor) -> Tensor:
        x = image
        for convolution in self.hidden:
            x = functional.relu(convolution(x))
        return image - self.last(x)


class Residual(Still):
    """Residual blocks, and then twice the size."""

    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        self.first, self.last = _convolution(3, width), _convolution(width, 12)
        self.blocks = nn.ModuleList(
            nn.Sequential(_convolution(width, width), nn.LeakyReLU(0.2), _convolution(width, width))
            for _ in range(blocks)
        )

    def forward(self, image: Tensor) -> Tensor:
        x = self.first(image)
        for block in self.blocks:
            x = x + block(x)
        return functional.pixel_shuffle(self.last(x), 2)


class UNet(Still):
    """Three levels, with max pooling on the way down and transposed convolutions on the way up."""

    def __init__(self, width: int) -> None:
        super().__init__()

        def pair(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(_convolution(inputs, outputs), nn.ReLU(), _convolution(outputs, outputs), nn.ReLU())

        self.down1, self.down2, self.bottom = pair(3, width), pair(width, 2 * width), pair(2 * width, 4 * width)
        self.rise2, self.up2 = nn.ConvTranspose2d(4 * width, 2 * width, 2, 2), pair(4 * width, 2 * width)
        self.rise1, self.up1 = nn.ConvTranspose2d(2 * width, width, 2, 2), pair(2 * width, width)
        self.classes = nn.Conv2d(width, 2, 1)

    def forward(self, image: Tensor) -> Tensor:
        fine = self.down1(image)
        middle = self.down2(functional.max_pool2d(fine, 2))
        coarse = self.bottom(functional.max_pool2d(middle, 2))
        middle = self.up2(torch.cat([middle, self.rise2(coarse)], 1))
        return self.classes(self.up1(torch.cat([fine, self.rise1(middle)], 1)))


class ConvLSTM(Model):
    """Predicts the next frame of a grey video (Shi et al., 2015, without the peepholes)."""

    outputs = ("prediction", "next_hidden", "next_cell")
    state = (("hidden", "next_hidden"), ("cell", "next_cell"))

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gates, self.read = _convolution(1 + width, 4 * width), nn.Conv2d(width, 1, 1)

    def forward(self, frame: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        write, keep, show, proposal = self.gates(torch.cat([frame, hidden], 1)).chunk(4, 1)
        cell = keep.sigmoid() * cell + write.sigmoid() * proposal.tanh()
        hidden = show.sigmoid() * cell.tanh()
        return self.read(hidden), hidden, cell

    def example(self, batch: int, steps: int, size: Pair) -> dict[str, Tensor]:
        hidden, cell = torch.zeros(2, batch, self.read.in_channels, *size)
        return {"frame": torch.rand(batch, steps, 1, *size), "hidden": hidden, "cell": cell}


# A name ends in the channels of the widest layer, gates aside.
OTHERS = [
    Task("chain8", Chain, (8, 6, 3), (480, 854)),
    Task("chain_5x5_20", Chain, (20, 3, 5), (270, 480)),
    Task("chain_5x5_20", Chain, (20, 3, 5), (50, 50), batch=12, gradient=True),
    Task("residual40", Residual, (40, 2), (180, 320)),
    Task("residual64", Residual, (64, 2), (135, 240)),
    Task("residual64", Residual, (64, 2), (48, 48), batch=6, gradient=True),
    Task("chain128", Chain, (128, 4, 3), (100, 150)),
    Task("conv_lstm24", ConvLSTM, (24,), (120, 160), steps=10, every_step=True),
    Task("conv_lstm24", ConvLSTM, (24,), (64, 64), steps=10, batch=4, gradient=True, every_step=True),
    Task("unet48", UNet, (12,), (384, 512)),
    Task("unet48", UNet, (12,), (128, 128), batch=4, gradient=True),
]
