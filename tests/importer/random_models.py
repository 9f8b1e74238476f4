"""Seeded random PyTorch models, from all the parts that napc imports."""

import io
import random
import warnings

import onnx
import torch
import torch.nn.functional as F
from torch import nn

MODES = ["zeros", "reflect", "replicate", "circular"]
SIZE = (24, 32)  # which all strides divide


class Block(nn.Module):
    """A function of its input and its modules."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def exported(module, inputs, dynamo=False, **options):
    """The model as one of PyTorch's two exporters writes it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            return torch.onnx.export(module.eval(), inputs, verbose=False, **options).model_proto
        torch.onnx.export(module.eval(), inputs, file := io.BytesIO(), dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def random_model(seed):
    """A module, which takes four channels."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    blocks = [_block(rng, 4, 0) for _ in range(rng.randint(2, 4))]
    model = nn.Sequential(*blocks, _head(rng, 4))
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5) if name.endswith(("var", "weight")) else tensor.uniform_(-0.5, 0.5)
    return model.eval()


def _conv(rng, channels, count, stride=1):
    taps, dilation = rng.choice([(1, 1), (3, 3), (3, 3), (1, 3), (5, 3)]), rng.choice([1, 1, 2])
    groups = rng.choice([g for g in (1, 1, 2, channels) if count % g == channels % g == 0])
    padding = [dilation * (n - 1) // 2 for n in taps]
    return nn.Conv2d(channels, count, taps, stride, padding, dilation, groups, rng.random() < 0.8, rng.choice(MODES))


def _activation(rng, c):
    return rng.choice(
        [
            *(kind() for kind in (nn.ReLU, nn.ReLU6, nn.Sigmoid, nn.Tanh, nn.SiLU, nn.GELU, nn.Mish, nn.Softsign)),
            *(kind() for kind in (nn.Hardswish, nn.Hardsigmoid, nn.Hardtanh, nn.SELU, nn.Identity, nn.Dropout)),
            *(nn.ELU(0.7), nn.CELU(0.7), nn.LeakyReLU(0.2), nn.Softplus(2), nn.GELU("tanh"), nn.PReLU(c)),
            *(nn.Softmax(1), nn.LogSoftmax(1)),
            Block(lambda x: x.clamp(min=-0.2).sin() + x.abs().clamp(max=0.7).cos()),
            Block(lambda x: torch.where(x > 0.1, x * x, x.erf() / 2)),
            Block(lambda x: (1 + x.square()).log() - (x.square() + 1).rsqrt() + (-x.abs()).exp()),
        ]
    )


def _norm(rng, c):
    return rng.choice(
        [
            nn.Identity(),
            nn.BatchNorm2d(c),
            nn.GroupNorm(rng.choice([1, 2]), c),
            nn.InstanceNorm2d(c, affine=rng.random() < 0.5),
            Block(lambda x, norm: norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), nn.LayerNorm(c, 0.01)),
            Block(lambda x: (x - x.mean(1, keepdim=True)) / (x.square().sum(1, keepdim=True) + 1).sqrt()),
        ]
    )


def _down(rng, c):
    return rng.choice(
        [
            _conv(rng, c, c, 2),
            nn.Conv2d(c, c, 2, 2),
            nn.Conv2d(c, c, 4, 2, 1),
            nn.MaxPool2d(2),
            nn.MaxPool2d(3, 2, 1),
            nn.MaxPool2d(3, 2, ceil_mode=True),
            nn.AvgPool2d(2),
            nn.AvgPool2d(3, 2, 1, count_include_pad=rng.random() < 0.5),
            nn.Sequential(nn.PixelUnshuffle(2), _conv(rng, 4 * c, c)),
            nn.Upsample(scale_factor=0.5, mode=rng.choice(["nearest", "bilinear"])),
            Block(lambda x: x[:, :, 1::2, ::2]),
        ]
    )


def _up(rng, c):
    return rng.choice(
        [
            nn.Upsample(scale_factor=2, mode=rng.choice(["nearest", "bilinear", "bicubic"])),
            nn.ConvTranspose2d(c, c, 2, 2),
            nn.ConvTranspose2d(c, c, 4, 2, 1, groups=2),
            nn.ConvTranspose2d(c, c, 3, 2, 1, output_padding=1, bias=False),
            nn.Sequential(_conv(rng, c, 4 * c), _activation(rng, 4 * c), nn.PixelShuffle(2)),
        ]
    )


def _gated(x, conv):
    value, gate = conv(x).chunk(2, 1)
    return (1 - gate.sigmoid()) * x + gate.sigmoid() * value.tanh()


def _perceived(x, conv):
    filters = torch.tensor([[[0.0, 0, 0], [0, 1, 0], [0, 0, 0]], [[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]])
    n, _, h, w = x.shape
    seen = F.conv2d(F.pad(x.reshape(-1, 1, h, w), (1, 1, 1, 1), "circular"), filters[:, None] / 2)
    return conv(seen.reshape(n, -1, h, w))


def _block(rng, c, depth):
    """It keeps the channels and the size."""

    def inner():
        return _block(rng, c, depth + 1)

    simple = [
        lambda: nn.Sequential(_conv(rng, c, c), _norm(rng, c), _activation(rng, c)),
        lambda: nn.Sequential(_norm(rng, c), _activation(rng, c), _conv(rng, c, c)),
        lambda: nn.Sequential(nn.ConstantPad2d((2, 0, 1, 1), 0.3), nn.Conv2d(c, c, 3)),
        lambda: nn.ConvTranspose2d(c, c, 3, 1, 2, dilation=2),
        lambda: Block(_gated, _conv(rng, c, 2 * c)),
        lambda: Block(_perceived, nn.Conv2d(2 * c, c, 1)),
        lambda: Block(lambda x, conv: x + conv(x) * (F.max_pool2d(x[:, :1], 3, 1, 1) > 0.3), _conv(rng, c, c)),
        lambda: Block(lambda x, fc: x * fc(x.mean((2, 3))).sigmoid()[:, :, None, None], nn.Linear(c, c)),
        lambda: Block(lambda x: x - F.adaptive_avg_pool2d(x, 1) + x.amax((2, 3), keepdim=True) / 4),
        lambda: Block(lambda x, fc: fc(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), nn.Linear(c, c)),
        lambda: Block(lambda x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) + x.roll(1, 3)),
        lambda: Block(lambda x: torch.cat(x.split([1, c - 1], 1)[::-1], 1) * x.amax(1, keepdim=True).tanh()),
    ]
    nested = [
        lambda: Block(lambda x, a, act: act(x + a(x)), inner(), _activation(rng, c)),
        lambda: Block(lambda x, a, b: torch.maximum(a(x), b(x) * 0.5), inner(), inner()),
        lambda: Block(
            lambda x, a, norm, act, conv: conv(act(norm(torch.cat([x, a(x)], 1)))),
            *(inner(), _norm(rng, 2 * c), _activation(rng, 2 * c), _conv(rng, 2 * c, c)),
        ),
        lambda: nn.Sequential(_down(rng, c), inner(), _up(rng, c)),
        lambda: Block(lambda x, a: x + a(x), nn.Sequential(_down(rng, c), inner(), _up(rng, c))),
    ]
    return rng.choice(simple if depth == 2 or rng.random() < 0.5 else nested)()


def _head(rng, c):
    cells = (SIZE[0] - 2) // 4 * ((SIZE[1] - 2) // 4)
    return rng.choice(
        [
            nn.Identity(),
            _conv(rng, c, 3),
            _up(rng, c),
            _down(rng, c),
            nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(c, 5), nn.ReLU(), nn.Linear(5, 3)),
            nn.Sequential(nn.Conv2d(c, 2, 3), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(2 * cells, 3), nn.Softmax(1)),
        ]
    )
