"""napc doctor"""

from __future__ import annotations

import platform
import shlex
import textwrap
from importlib.metadata import version
from importlib.util import find_spec

import numpy as np
import typer

import napc
from napc_runtime import BackendError
from napc_runtime.toolchain import cache_directory, compiler

_BACKENDS = {
    "cpu": "SIMD C",
    "cuda": "on the GPU",
    "cuda-sim": "the CUDA source on the CPU, for checking",
    "reference": "NumPy, forward only",
}
# Each extra, with the package that tells whether it is installed.
_EXTRAS = {"video": "av", "onnx": "onnxruntime", "torch": "torch", "jax": "jax", "mpi": "mpi4py"}

# Each cell adds its left neighbour's input to its own activity, twice.
_TRIAL = {
    "napc": 1,
    "size": {"height": 1, "width": 3},
    "steps": 2,
    "layers": [
        {
            "name": "row",
            "features": [
                {"name": "given", "input": True},
                {
                    "name": "total",
                    "projections": {
                        "left": {"from": "given", "weights": 1, "offset": [0, -1]},
                        "own": {"from": "total", "weights": 1},
                    },
                },
            ],
        }
    ],
    "outputs": {"total": "row.total"},
}
_GIVEN, _TOTAL = [1.0, 2.0, 3.0], [0.0, 2.0, 4.0]


def doctor() -> None:
    """Builds and runs a small network on each backend, and says how to get those that do not work.

    The exit status is 1 if the default backend does not work.
    """
    print(f"napc {version('napc')}, Python {platform.python_version()}, {platform.platform()}\n")
    working = set()
    for backend, purpose in _BACKENDS.items():
        if fault := _fault(backend):
            _report(backend, f"does not work: {fault}")
        else:
            working.add(backend)
            _report(backend, f"works ({purpose})")
    default = napc.compile(_TRIAL)
    threads = f", threads: {default.threads}" if default.backend == "cpu" else ""
    _report("auto", f"chooses {default.backend}{threads}")
    print()
    for subject, find in (("compiler", lambda: shlex.join(compiler("c"))), ("cache", cache_directory)):
        try:
            _report(subject, str(find()))
        except BackendError as error:
            _report(subject, str(error))
    for extra, package in _EXTRAS.items():
        _report(extra, "installed" if find_spec(package) else f"optional: pip install 'napc[{extra}]'")
    if default.backend not in working:
        raise typer.Exit(1)


def _fault(backend: str) -> str | None:
    try:
        total = napc.compile(_TRIAL, backend).run({"given": np.array([_GIVEN])})["total"].ravel().tolist()
    except BackendError as error:
        return str(error)
    except Exception as error:  # a broken driver or CuPy raises its own kinds, and those are what we look for
        return f"{type(error).__name__}: {error}"
    return None if total == _TOTAL else f"it computes {total} in place of {_TOTAL}"


def _report(subject: str, finding: str) -> None:
    print(f"{subject:<11}{textwrap.indent(finding, ' ' * 11).lstrip()}", flush=True)
