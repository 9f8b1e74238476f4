import numpy as np
import pytest
from training import NETWORK

from napc.learn.config import read_recipe
from napc.learn.optimization.optimizers import OPTIMIZERS, rate_at


def moves(gradients, **settings):
    recipe = read_recipe(NETWORK, settings)
    optimizer = OPTIMIZERS[recipe.optimizer]
    memory = {name: np.full(1, value, np.float32) for name, value in optimizer.start(recipe).items()}
    found = [optimizer.move(memory, np.float32([g]), recipe, recipe.rate, n, None) for n, g in enumerate(gradients, 1)]
    assert {move.dtype.name for move in found} == {"float32"}
    return np.concatenate(found)


@pytest.mark.parametrize("magnitude", [1, 1e-25, 1e25])
def test_rprop(magnitude):
    found = moves(magnitude * np.array([1, 1, -1, -1, 0]), optimizer="rprop", rate=0.5)
    assert found == pytest.approx([-0.5, -0.6, 0, 0.3, 0])


def test_rprop_keeps_its_steps_in_range():
    found = moves([1, 1, 1, -1, -1], optimizer="rprop", rate=0.5, step_range=[0.4, 0.65])
    assert found == pytest.approx([-0.5, -0.6, -0.65, 0, 0.4])


def test_momentum():
    assert moves([1, 0, 2], optimizer="momentum", rate=0.1, momentum=0.5) == pytest.approx([-0.1, -0.05, -0.225])


@pytest.mark.parametrize("magnitude", [1, 1e-8])
def test_adam_follows_the_textbook_form(magnitude):
    gradients, expected, m, v = magnitude * np.random.default_rng(0).normal(1, 1, 30), [], 0, 0
    for t, g in enumerate(gradients, 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        expected.append(-0.01 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8))
    assert moves(gradients) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("shape", [(4, 3, 1, 2), (2, 2, 3, 5, 1, 1)])
@pytest.mark.parametrize("magnitude", [1, 1e-6, 0])
def test_muon_moves_weights_along_their_singular_vectors_and_the_rest_as_adam(shape, magnitude):
    def split(vector):
        return {"a.bias": vector[:2], "a.p.weights": vector[2:].reshape(shape)}

    recipe, size = read_recipe(NETWORK, {"optimizer": "muon"}), 2 + np.prod(shape)
    memory = {name: np.zeros(size, np.float32) for name in ("gradients", "squares")}
    gradients = np.float32(magnitude * np.random.default_rng(0).normal(size=(2, size)))
    _, move = (OPTIMIZERS["muon"].move(memory, g, recipe, 0.01, n, split) for n, g in enumerate(gradients, 1))
    direction = (0.81 * gradients[0] + 1.9 * gradients[1])[2:].reshape(np.prod(shape[:-3]), -1)
    left, values, right = np.linalg.svd(direction, full_matrices=False)
    expected = -0.01 * 0.2 * np.sqrt(max(direction.shape)) * (left * np.sign(values)) @ right
    assert move[2:] == pytest.approx(expected.ravel(), abs=1e-7)
    assert move[0] == pytest.approx(moves(gradients[:, 0])[1])


@pytest.mark.parametrize(("schedule", "late"), [("cosine", 0.25), ("linear", 1 / 3), ("constant", 1)])
def test_the_rate_rises_and_then_follows_the_schedule(schedule, late):
    recipe = read_recipe(NETWORK, {"rate": 1, "warmup": 4, "schedule": schedule})
    assert [rate_at(recipe, 1, 0), rate_at(recipe, 4, 0), rate_at(recipe, 99, 2 / 3)] == pytest.approx([0.25, 1, late])
