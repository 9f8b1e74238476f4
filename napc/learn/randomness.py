"""A run's random numbers. They depend only on its seed, their purpose and a count, so there is no state to save."""

from enum import IntEnum

import numpy as np

from napc.spec.network import SEED_PER_EXAMPLE


class Purpose(IntEnum):
    """Stored checkpoints resume with these values."""

    SPLIT = 0
    ORDER = 1
    BLOCK = 2
    HELD_OUT = 3
    FEATURES = 4
    HELD_OUT_FEATURES = 5
    STEPS = 6
    POOL = 7
    POOL_EXAMPLE = 8


def generator(*keys: int) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64([int(key) for key in keys]))


def feature_seed(*keys: int, first_example: int = 0) -> int:
    """For the random features of a call. A part of a batch then draws what its examples draw in the whole."""
    return (int(generator(*keys).integers(2**32)) + SEED_PER_EXAMPLE * first_example) % 2**32
