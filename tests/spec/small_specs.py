"""One-line ways to write a spec around the part that a test is about."""

import pytest

from napc.spec import SpecError, load_network


def spec_of(*layers, **top):
    """These layers above one that holds the input `image`. The output is the last feature."""
    layers = [{"name": "camera", "features": [{"name": "image", "input": True}]}, *layers]
    last = layers[-1]["name"] + "0" * ("repeat" in layers[-1])
    outputs = {"out": f"{last}.{layers[-1]['features'][-1]['name']}"}
    return {
        "napc": 1,
        "size": {"height": 4, "width": 6},
        "steps": 1,
        "layers": layers,
        "outputs": outputs,
    } | top


def layer(name="top", projection=None, feature=None, **keys):
    """A layer whose one feature, `f`, has one projection, `p`, from the image."""
    projections = {"p": {"from": "camera.image"} | (projection or {})}
    return {"name": name, "features": [{"name": "f", "projections": projections} | (feature or {})]} | keys


def one_projection(projection=None, feature=None, scale=1, channels=1, **top):
    spec = spec_of(layer("top", projection, feature, scale=scale), **top)
    spec["layers"][0]["features"][0]["count"] = channels
    return spec


def projection_of(spec):
    return load_network(spec).features["top.f"].projections[0]


def errors_of(source, constants=None):
    with pytest.raises(SpecError) as raised:
        load_network(source, constants)
    assert str(raised.value) == "\n".join(raised.value.messages)
    return list(raised.value.messages)
