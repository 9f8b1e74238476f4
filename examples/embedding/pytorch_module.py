"""Trains a pyramid between two PyTorch layers, on synthetic pictures, and saves the pyramid's weights.

python examples/embedding/pytorch_module.py [WEIGHTS_FILE]
"""

import sys

import torch
from torch import nn

import napc
import napc.torch


class Denoiser(nn.Module):
    def __init__(self, net: napc.Net) -> None:
        super().__init__()
        self.to_grey = nn.Conv2d(3, 1, 1)
        self.pyramid = napc.torch.Module(net)
        self.to_colour = nn.Conv2d(1, 3, 1)

    def forward(self, pictures: torch.Tensor) -> torch.Tensor:
        return self.to_colour(self.pyramid({"image": self.to_grey(pictures)})["clean"])


def blocks(count: int, device: str) -> torch.Tensor:
    """Random black and white squares of 7 by 7 pixels."""
    cells = torch.rand(count, 1, 4, 4, device=device).round()
    return nn.functional.interpolate(cells, scale_factor=7).expand(-1, 3, -1, -1)


def main(weights: str = "build/denoiser.safetensors") -> None:
    torch.manual_seed(0)
    net = napc.compile("reconstruction")
    device = "cuda" if net.backend == "cuda" else "cpu"
    model = Denoiser(net).to(device)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.03)
    for update in range(101):
        clean = blocks(32, device)
        loss = nn.functional.mse_loss(model(clean + 0.5 * torch.randn_like(clean)), clean)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if update % 25 == 0:
            print(f"update {update:3}: mean squared error {loss.item():.4f}")
    model.pyramid.to_net().save(weights)
    print(f"wrote {weights}")


if __name__ == "__main__":
    main(*sys.argv[1:])
