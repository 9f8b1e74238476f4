"""The compiler, whole:

spec -> Network                      napc.spec
     -> Program, forward and back    napc.ir.pipeline
     -> plans, each with its guard   napc.bundle.choices
     -> Schedule                     napc.schedule.cpu or cuda
     -> Module of kernel IR          napc.kernel.cpu or cuda, and napc.kernel.pipeline
     -> C or CUDA text               napc.emit.source
     -> bundle                       napc.bundle.manifest
     -> Net                          napc_runtime
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from os import PathLike
from typing import Any, get_args

from napc.bundle.code_cache import with_cached_code
from napc.bundle.layout_file import LayoutSource, load_layout
from napc.bundle.manifest import make_bundle
from napc.schedule.cpu.machine import ALL_LANES
from napc.spec import Network, find_weights, initial_parameters, load_network, shipped_weights
from napc.spec.network import Precision
from napc_runtime import ArgumentError, BundleError, Net
from napc_runtime.arguments import unknown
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
    precision: Precision | None = None,
    *,
    cache_code: bool = False,
) -> Net:
    """Compiles a spec: a YAML file, a shipped spec's name, or the same content as a mapping.

    `weights` is a file, the name of shipped weights or a mapping. Without it, a shipped spec takes the weights that
    come with it, if any do. Otherwise, and with `weights="untrained"`, learned parameters start at random, from `seed`.
    Kernels are generated and built when a call first needs them. `layout` is a file or a mapping that overrides the
    spec's own, as `precision` does. A fault in the spec or the layout raises `SpecError`, and a likely one gives a
    `UserWarning`. With `cache_code`, the generated code is cached on disk as the built kernels are.
    """
    if not isinstance(seed, Integral) or seed < 0:
        raise ArgumentError(f"seed must be a whole number from 0 up; got {seed!r}")
    network = network_of(spec, constants, precision)
    chosen = load_layout(network, layout)
    bundle = make_bundle(network, chosen, initial_parameters(network, seed), seed, ALL_LANES)
    if cache_code:
        bundle = with_cached_code(bundle, (network, chosen))
    shipped = shipped_weights(spec) if weights is None and isinstance(spec, str | PathLike) else None
    if isinstance(weights, str):
        weights = None if weights == "untrained" else find_weights(weights)
    net: Net
    if backend == "reference":
        from napc.reference_net import ReferenceNet

        net = ReferenceNet(network, bundle, weights)
    else:
        net = Net(bundle, backend, weights, threads)
    if shipped is not None:
        try:
            net.parameters.load(shipped)
        except BundleError as error:  # `constants` have changed the shapes
            raise BundleError(f'{error}; pass weights of your own, or weights="untrained"') from None
    return net


def network_of(spec: Document | Network, constants: Mapping[str, float] | None, precision: Precision | None) -> Network:
    """For `compile` and `train`, whose caller gets the spec's warnings. Whoever loaded a `Network` has shown them."""
    if precision is not None and precision not in get_args(Precision):
        raise ArgumentError(unknown("precision", precision, get_args(Precision)))
    network = spec if isinstance(spec, Network) else load_network(spec, constants)
    if network is not spec:
        for warning in network.warnings:
            warnings.warn(warning.replace(": warning: ", ": ", 1), stacklevel=3)
    return network if precision is None else replace(network, precision=precision)
