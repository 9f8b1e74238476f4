"""Trains a pyramid between two layers of JAX's, on synthetic pictures, and saves the pyramid's weights.

python examples/embedding/jax_function.py [WEIGHTS_FILE]
"""

import sys

import jax
import jax.numpy as jnp

import napc
import napc.jax

net = napc.compile("reconstruction")
pyramid = napc.jax.Function(net)


def denoise(parameters, pictures):
    grey = jnp.einsum("c,nchw->nhw", parameters["to_grey"], pictures)[:, None]
    return pyramid(parameters["pyramid"], {"image": grey})["clean"] * parameters["to_colour"][:, None, None]


def error(parameters, key):
    """On random black and white squares of 7 by 7 pixels."""
    for_cells, for_noise = jax.random.split(key)
    clean = jax.image.resize(jax.random.uniform(for_cells, (32, 1, 4, 4)).round(), (32, 3, 28, 28), "nearest")
    noisy = clean + 0.5 * jax.random.normal(for_noise, clean.shape)
    return jnp.mean((denoise(parameters, noisy) - clean) ** 2)


@jax.jit
def update(parameters, velocity, key):
    """Gradient descent with momentum."""
    loss, gradients = jax.value_and_grad(error)(parameters, key)
    velocity = jax.tree.map(lambda v, g: 0.9 * v - 0.2 * g, velocity, gradients)
    return jax.tree.map(jnp.add, parameters, velocity), velocity, loss


parameters = {"to_grey": jnp.ones(3) / 3, "pyramid": dict(net.parameters), "to_colour": jnp.ones(3)}
velocity = jax.tree.map(jnp.zeros_like, parameters)
for number in range(101):
    parameters, velocity, loss = update(parameters, velocity, jax.random.key(number))
    if number % 25 == 0:
        print(f"update {number:3}: mean squared error {loss:.4f}")

path = sys.argv[1] if len(sys.argv) > 1 else "build/denoiser.safetensors"
net.parameters.load(parameters["pyramid"])
net.save(path)
print(f"wrote {path}")
