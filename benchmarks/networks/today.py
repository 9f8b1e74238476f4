"""Networks that people run today, with their published shapes and seeded weights, and the eight workloads."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.networks.task import Model, Task
from napc.spec.network import Pair

SMOOTH, SLOPE = torch.tensor([1.0, 2, 1]), torch.tensor([-1.0, 0, 1])
IDENTITY = functional.pad(torch.ones(1, 1), (1, 1, 1, 1))
ACROSS, DOWN = torch.outer(SMOOTH, SLOPE) / 8, torch.outer(SLOPE, SMOOTH) / 8
LAPLACIAN = torch.outer(SMOOTH, SMOOTH) / 8 - 2 * IDENTITY


class ArtCNN(Model):
    """Doubles the size of a grey picture, in the shape of Artoriuz's ArtCNN C4."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(a, b, 3, padding=1) for a, b in pairwise([1, *[width] * 6, 4]))
        with torch.no_grad():
            self.convs[-1].bias += 0.5  # or the clamp would hide half of the result from the check

    def forward(self, image: Tensor) -> Tensor:
        x = first = self.convs[0](image)
        for conv in self.convs[1:5]:
            x = functional.relu(conv(x))
        return functional.pixel_shuffle(self.convs[6](self.convs[5](x) + first), 2).clamp(0, 1)

    def example(self, batch: int, steps: int, size: Pair) -> dict[str, Tensor]:
        return {"image": torch.rand(batch, 1, *size)}


class Automaton(Model):
    """`fire` is uniform noise from 0 to 1, drawn ahead, so that all contenders update the same cells."""

    outputs, state = ("next",), (("state", "next"),)

    def __init__(self, channels: int, hidden: int, filters: list[Tensor], bias: bool) -> None:
        super().__init__()
        self.register_buffer("filters", torch.stack(filters).repeat_interleave(channels, 0)[:, None], persistent=False)
        self.hidden = nn.Conv2d(channels * len(filters), hidden, 1)
        self.change = nn.Conv2d(hidden, channels, 1, bias=bias)
        with torch.no_grad():
            self.change.weight *= 0.1  # small steps, which do not amplify rounding errors

    def perceive(self, padded: Tensor) -> Tensor:
        """All channels through the first filter, then all through the second, and so on."""
        filters = self.filters.split(padded.shape[1])
        return torch.cat([functional.conv2d(padded, f, groups=len(f)) for f in filters], 1)

    def example(self, batch: int, steps: int, size: Pair) -> dict[str, Tensor]:
        state = torch.zeros(batch, self.change.out_channels, *size)
        return {"state": state, "fire": torch.rand(batch, steps, 1, *size)}


class TextureNCA(Automaton):
    """Paints a texture from a state of zeros (Niklasson et al., Self-Organising Textures, Distill 2021)."""

    def __init__(self) -> None:
        super().__init__(12, 96, [IDENTITY, ACROSS, DOWN, LAPLACIAN], bias=True)

    def forward(self, state: Tensor, fire: Tensor) -> Tensor:
        seen = self.perceive(functional.pad(state, (1, 1, 1, 1), "circular")).clamp(-2, 2)
        return (state + (fire > 0.5) * self.change(self.hidden(seen).clamp(0, 2)).clamp(-2, 2)).clamp(-2, 2)


class GrowingNCA(Automaton):
    """Grows a picture (Mordvintsev et al., Growing Neural Cellular Automata, Distill 2020).

    How much work there is depends on how many cells live, and random weights would kill all or fill the grid. So
    five hidden channels are set to make alpha spread at a steady pace, from a small cross in place of one cell. A
    trained lizard has 6% of the cells alive or beside a living one on average over 64 steps, 9% over 96, and 17%
    once grown; the pace and the cross are chosen to match. With trained weights, it starts from one cell.
    """

    ALPHA, ALIVE = 3, 0.1
    PACE, ARM = 0.18, 4

    def __init__(self) -> None:
        super().__init__(16, 128, [IDENTITY, ACROSS, DOWN], bias=False)
        own, across, down = self.ALPHA, 16 + self.ALPHA, 32 + self.ALPHA
        # Alpha rises with the size of its slopes, and falls back where it is over 1.
        rule = [(across, 1, 0, self.PACE), (across, -1, 0, self.PACE), (down, 1, 0, self.PACE)]
        rule += [(down, -1, 0, self.PACE), (own, 1, -1, -0.5)]
        with torch.no_grad():
            self.change.weight[self.ALPHA] *= 1e-3
            self.hidden.weight[: len(rule)] *= 1e-3
            for channel, (source, sign, bias, gain) in enumerate(rule):
                self.hidden.weight[channel, source], self.hidden.bias[channel] = sign, bias
                self.change.weight[self.ALPHA, channel] = gain

    def forward(self, state: Tensor, fire: Tensor) -> Tensor:
        seen = self.perceive(functional.pad(state, (1, 1, 1, 1)))
        new = state + (fire > 0.5) * self.change(functional.relu(self.hidden(seen)))
        return new * (self.near_life(state) & self.near_life(new))

    def near_life(self, state: Tensor) -> Tensor:
        return functional.max_pool2d(state[:, self.ALPHA : self.ALPHA + 1], 3, 1, 1) > self.ALIVE

    def example(self, batch: int, steps: int, size: Pair) -> dict[str, Tensor]:
        inputs, arm = super().example(batch, steps, size), 0 if self.trained else self.ARM
        along = torch.arange(-arm, arm + 1)
        for across in (along, -along):
            inputs["state"][:, self.ALPHA :, size[0] // 2 + along, size[1] // 2 + across] = 1
        return inputs


@torch.no_grad()
def living_shares(task: Task) -> list[float]:
    """After each step of a growing automaton, the share of the cells that are alive or beside a living one."""
    model, inputs = task.build()
    state, shares = torch.tensor(inputs["state"][:1]), []
    for fire in torch.tensor(inputs["fire"][:1]).unbind(1):
        state = model(state, fire)
        shares.append(model.near_life(state).float().mean().item())
    return shares


class ConvGRU(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gates = nn.Conv2d(2 * width, 2 * width, 3, padding=1)
        self.proposal = nn.Conv2d(2 * width, width, 3, padding=1)

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        reset, update = self.gates(torch.cat([x, state], 1)).sigmoid().chunk(2, 1)
        return (1 - update) * state + update * self.proposal(torch.cat([x, reset * state], 1)).tanh()


class VideoGRU(Model):
    """A video denoiser, made up from common parts. Its states are at a half and a quarter of the frame's size."""

    outputs, state = ("clean", "next_fine", "next_coarse"), (("fine", "next_fine"), ("coarse", "next_coarse"))

    def __init__(self) -> None:
        super().__init__()
        self.down1, self.norm, self.gru1 = nn.Conv2d(3, 16, 3, 2, 1), nn.GroupNorm(4, 16), ConvGRU(16)
        self.down2, self.gru2 = nn.Conv2d(16, 32, 3, 2, 1), ConvGRU(32)
        self.wide, self.out = nn.Conv2d(48, 16, 3, padding=2, dilation=2), nn.Conv2d(16, 12, 3, padding=1)
        nn.init.uniform_(self.norm.weight, 0.5, 1.5)
        nn.init.uniform_(self.norm.bias, -0.1, 0.1)

    def forward(self, frame: Tensor, fine: Tensor, coarse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fine = self.gru1(functional.silu(self.norm(self.down1(frame))), fine)
        coarse = self.gru2(functional.leaky_relu(self.down2(fine), 0.1), coarse)
        both = torch.cat([fine, functional.interpolate(coarse, scale_factor=2, mode="bilinear")], 1)
        return frame + functional.pixel_shuffle(self.out(functional.gelu(self.wide(both))), 2), fine, coarse

    def example(self, batch: int, steps: int, size: Pair) -> dict[str, Tensor]:
        height, width = size
        return {
            "frame": torch.rand(batch, steps, 3, height, width),
            "fine": torch.zeros(batch, 16, height // 2, width // 2),
            "coarse": torch.zeros(batch, 32, height // 4, width // 4),
        }


EIGHT = [
    Task("artcnn16", ArtCNN, (16,), (360, 640)),
    Task("artcnn32", ArtCNN, (32,), (360, 640)),
    Task("texture_nca", TextureNCA, (), (256, 256), steps=32),
    Task("texture_nca", TextureNCA, (), (128, 128), steps=32, batch=4, gradient=True),
    Task("growing_nca", GrowingNCA, (), (72, 72), steps=96),
    Task("growing_nca", GrowingNCA, (), (72, 72), steps=64, batch=8, gradient=True),
    Task("video_gru", VideoGRU, (), (360, 640), steps=8, every_step=True),
    Task("video_gru", VideoGRU, (), (96, 96), steps=8, batch=8, gradient=True, every_step=True),
]
