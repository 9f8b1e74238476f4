import ctypes
import ctypes.util
import os
from pathlib import Path

import pytest

# The tests keep their kernels apart from the user's, but between runs, since building them takes most of the time.
os.environ.setdefault("NAPC_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "test-cache"))
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads would spin on the other workers' cores

LIBM = ctypes.CDLL(ctypes.util.find_library("m"))


@pytest.fixture(autouse=True)
def floating_point_environment():
    """The benchmarks' peers flush subnormals to zero for good, which would reach whichever test comes next."""
    environment = ctypes.create_string_buffer(256)  # room for any fenv_t
    LIBM.fegetenv(environment)
    yield
    LIBM.fesetenv(environment)
