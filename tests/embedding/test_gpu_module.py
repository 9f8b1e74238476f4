"""The PyTorch module trains on a GPU as it does on the CPU."""

import numpy as np
import pytest

import napc
from plans import GPU, needs_gpu

pytestmark = needs_gpu
torch = pytest.importorskip("torch", reason="PyTorch is not installed")


def losses(backend):
    device = "cuda" if backend == "cuda" else "cpu"
    module = napc.torch.Module(napc.compile("reconstruction", backend)).to(device)
    optimiser = torch.optim.SGD(module.parameters(), 0.05)
    image = torch.rand(3, 1, 28, 28, generator=torch.Generator().manual_seed(0)).to(device)
    for _ in range(4):
        optimiser.zero_grad()
        loss = (module({"image": image}, steps=3)["clean"] - image / 4).square().mean()
        loss.backward()
        optimiser.step()
        yield loss.item()


def test_the_losses_fall_as_on_the_cpu():
    found = list(losses(GPU))
    np.testing.assert_allclose(found, list(losses("cpu")), rtol=1e-4)
    assert found[-1] < found[0]
