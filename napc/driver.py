"""The compiler, whole:

spec -> Network                      napc.spec
     -> Program, forward and back    napc.ir.pipeline
     -> plans, each with its guard   napc.bundle.choices, then cpu or cuda
     -> bundle                       napc.bundle.manifest
     -> Net                          napc_runtime
"""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from os import PathLike
from typing import Any

from napc.bundle.layout_file import LayoutSource, load_layout
from napc.bundle.manifest import make_bundle
from napc.spec import Network, find_weights, initial_parameters, load_network
from napc_runtime import ArgumentError, Net
from napc_runtime.parameters import WeightsSource

Document = str | PathLike[str] | Mapping[str, Any]


def compile(
    spec: Document | Network,
    backend: str = "auto",
    weights: WeightsSource | None = None,
    constants: Mapping[str, float] | None = None,
    layout: LayoutSource | None = None,
    seed: int = 0,
    threads: int | None = None,
) -> Net:
    """Compiles a spec: a YAML file, a shipped spec's name, or the same content as a mapping.

    `weights` is a file, the name of shipped weights or a mapping; without it, learned parameters start at
    random, from `seed`. Kernels are generated and built when a call first needs them. `layout` is a file or a
    mapping that overrides the spec's own. A fault in the spec or the layout raises `SpecError`.
    """
    if not isinstance(seed, Integral) or seed < 0:
        raise ArgumentError(f"seed must be a whole number from 0 up; got {seed!r}")
    network = spec if isinstance(spec, Network) else load_network(spec, constants)
    bundle = make_bundle(network, load_layout(network, layout), initial_parameters(network, seed))
    if isinstance(weights, str):
        weights = find_weights(weights)
    if backend == "reference":
        from napc.reference_net import ReferenceNet

        return ReferenceNet(network, bundle, weights)
    return Net(bundle, backend, weights, threads)
