"""The low-activity prior (equation 6.13). A unit is one channel of a feature: all its cells share their weights."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from napc.learn.config import matching
from napc.spec import Network, load_network
from napc.spec.network import Feature, Layer, Source

_LAYER = "mean activities"  # no spec can use a name with a space


def with_means(network: Network, prior: Mapping[str, Any]) -> Network:
    """The network with one more output for each of the prior's features, under that feature's name: the mean of
    each channel. The kernels then do the averaging, and hidden activities never leave them."""
    means = {name: _mean(network, network.features[name]) for name in _features(network, prior)}
    added = {mean.name: mean for mean in means.values()}
    return replace(
        network,
        layers=(*network.layers, Layer(_LAYER, None, tuple(added))),
        features={**network.features, **added},
        order=(*network.order, *added),
        outputs={**network.outputs, **{name: Source(mean.name, 0, mean.count) for name, mean in means.items()}},
    )


def strengths(network: Network, prior: Mapping[str, Any], trained: Collection[str]) -> dict[str, Any]:
    """Lambda for each channel of those outputs. A channel that one of the `trained` outputs shows is left alone."""
    found = {
        name: np.full(network.features[name].count, prior["strength"], np.float32) for name in _features(network, prior)
    }
    for source in (network.outputs[name] for name in trained):
        if source.feature in found:
            found[source.feature][source.start : source.stop] = 0
    return found


def _features(network: Network, prior: Mapping[str, Any]) -> list[str]:
    if "features" in prior:
        return matching(prior["features"], network.order)
    learning = {name.rsplit(".", name.count(".") - 1)[0] for name in network.parameters}
    return [name for name in network.order if name in learning]


def _mean(network: Network, feature: Feature) -> Feature:
    """The front end reads a spec of such a feature, so that its defaults are stated in one place."""
    projection = {"from": "below.source", "weights": "mean", "channelwise": True}
    source = {"name": "source", "input": True, "count": feature.count}
    mean = {"name": "mean", "count": feature.count, "projections": {"mean": projection}}
    layers = [
        {"name": "low", "scale": feature.scale or "global", "features": [source]},
        {"name": "top", "scale": "global", "features": [mean]},
    ]
    size = dict(zip(("height", "width"), network.size, strict=True))
    spec = {"napc": 1, "size": size, "steps": 1, "layers": layers, "outputs": {"mean": "top.mean"}}
    read = load_network(spec).features["top.mean"]
    wired = replace(read.projections[0], sources=(Source(feature.name, 0, feature.count),))
    return replace(read, name=f"{_LAYER}.{feature.name}", layer=_LAYER, projections=(wired,))
