"""Small seeded specs that between them use the whole language, and synthetic data to feed them.

Every activity is bounded. So that finite differences are accurate, every transfer is smooth, but for maxima,
which random values keep off their ties. That leaves out `winner_takes_most`, which jumps.
"""

import random

import numpy as np

from napc.spec import initial_parameters, load_network

BORDERS = ["zero", 0.3, "wrap", "reflect", "symmetric", "edge", "fade"]
SCALES = [[1], [1, 1], [1, 2], [1, 2], [1, 3], [1, 2, 4], [1, 2, 6], [1, 3, 6], [2, 4]]
BOUNDED = [
    "tanh",
    "sigmoid",
    "sigmoid(x, beta=2)",
    "pn_sigmoid",
    "softplus(tanh(x), beta=3)",
    "x / (1 + x**2)",
]
SMOOTH = [
    *BOUNDED,
    "square",
    "softplus",
    "x * sigmoid(x)",
    "exp(-x * x)",
    "sqrt(1 + x * x)",
    "log(2 + square(x))",
]
COMBINES = ["{0} * {1}", "sigmoid({0}) * {1} - 0.5 * {0}", "{0} / (2 + tanh({1}))"]
COMPETITIONS = [
    "softmax",
    "softmax(2 * x) - 0.3",
    "tanh(x - 0.5 * channel_max(x))",
    "sigmoid(x) * channel_max(tanh(-x))",
    "tanh(x - channel_sum(sigmoid(x)) / channel_sum(1))",
]
ACTIVATIONS = [
    "tanh(silu(x))",
    "tanh(gelu(2 * x))",
    "elu(tanh(x), alpha=0.7)",
    "tanh(leaky_relu(x + 0.013, 0.2))",
    "clip(x, -0.43, 0.67)",
    "erf",
    "sin(2 * x)",
    "cos",
    "tanh((x - 0.11) ** 1.5 if x > 0.11 else sin(x - 0.11))",
]


def random_spec(seed, ordered=False, extended=False):
    """With `ordered`, a feature of one channel, if there is one, gets a `scan` or `activity` update.

    An `extended` spec goes beyond the book: copies, dilation, groups, masks, normalisation and the like.
    """
    rng = random.Random(seed)
    size = {"height": rng.choice([1, 2, 3, 5, 6, 7, 9]), "width": rng.choice([1, 2, 4, 5, 7, 8, 11, 19])}
    scales = rng.choice(SCALES) + ["global"] * (rng.random() < 0.45)
    layers = [{"name": f"layer{i}", "scale": scale, "features": []} for i, scale in enumerate(scales)]
    for layer in layers:
        if rng.random() < 0.3:
            layer["border"] = rng.choice(BORDERS)

    def declare(layer, name, **keys):
        layer["features"].append({"name": name, "count": rng.choice([1, 1, 2, 2, 3, 5]), **keys})
        if rng.random() < 0.5:
            layer["features"][-1]["border"] = rng.choice(BORDERS)
        return layer, layer["features"][-1]

    # With an input in the finest layer, the inputs alone give every layer's shape.
    inputs = [declare(layers[0], "image", input=True)]
    if rng.random() < 0.35:
        inputs.append(declare(rng.choice(layers), "hint", input=True))
    homes = layers + rng.choices(layers, k=rng.randint(max(0, 2 - len(layers)), 5 - len(layers)))
    computed = [declare(layer, f"f{i}") for i, layer in enumerate(homes)]

    spec = {"napc": 1, "name": f"random{seed}", "size": size, "steps": rng.randint(1, 4), "layers": layers}
    spec["border"] = rng.choice(BORDERS)
    order = sorted(computed, key=lambda pair: pair[0]["name"])
    if rng.random() < 0.4:
        rng.shuffle(order)
        spec["order"] = [_name(pair) for pair in order]
    for turn, target in enumerate(order):
        _define(rng, target, inputs + order[:turn], inputs + computed, size)
    shown = [order[-1], *rng.sample(order[:-1], rng.randint(0, 1))]
    spec["outputs"] = {f"out{i}": _slice(rng, pair)[0] for i, pair in enumerate(shown)}

    _tie(rng, spec, computed)
    for target in computed:
        if rng.random() < (0.25 if target[1]["count"] > 1 else 0.03):
            target[1]["transfer"] = rng.choice(COMPETITIONS)
        if rng.random() < 0.2:
            _pool(rng, target, inputs + computed)
    if extended:
        _extend(rng, spec, order, inputs + computed)
    singles = [pair for pair in order if pair[1]["count"] == 1]
    if ordered and singles:
        _order_cells(rng, singles[-1], inputs + computed, size)
    return spec


def _name(pair):
    return f"{pair[0]['name']}.{pair[1]['name']}"


def _slice(rng, pair):
    """A source, and its number of channels."""
    count = pair[1]["count"]
    if rng.random() < 0.7:
        return _name(pair), count
    start = rng.randrange(count)
    stop = rng.randint(start + 1, count)
    return _name(pair) + (f"[{start}]" if stop == start + 1 else f"[{start}:{stop}]"), stop - start


def _numbers(rng, *shape, bound=0.6):
    """A nested list with a few zeros and ones, which fixed weights are folded for."""
    if shape:
        return [_numbers(rng, *shape[1:], bound=bound) for _ in range(shape[0])]
    return rng.choices([round(rng.uniform(-bound, bound), 3), 0, 1], [16, 3, 1])[0]


def _per_channel(rng, count):
    return rng.choice(["learn", "learn", {"learn": _numbers(rng, count)}, _numbers(rng, count), -0.4])


def _define(rng, target, ready, everything, size):
    layer, feature = target
    # The first projection reads the feature updated last, so that the outputs depend on most of the network.
    origins = [
        ready[-1] if "input" not in ready[-1][1] else ready[0],
        *rng.choices(everything, k=rng.randint(0, 2)),
    ]
    feature["projections"] = projections = {}
    for i, origin in enumerate(origins):
        neighbours = [pair for pair in everything if pair[0] is origin[0]]
        sources = [origin, *rng.choices(neighbours, k=rng.choice([0, 0, 0, 1, 2]))]
        projections[f"p{i}"] = _projection(rng, target, sources, size)
        if rng.random() < 0.25:
            can_be_direct = all(_name(pair) in map(_name, ready) for pair in sources)
            projections[f"p{i}"]["access"] = rng.choice(["buffered", "direct"][: 1 + can_be_direct])
    if len(projections) > 1 and rng.random() < 0.35:
        feature["combine"] = " + ".join([rng.choice(COMBINES).format(*projections), *list(projections)[2:]])
    feature["transfer"] = rng.choice(BOUNDED)
    if rng.random() < 0.7 or len(ready) == len(everything) - 1:
        # The last feature is an output, so every spec has a parameter with a gradient.
        feature["bias"] = "learn" if len(ready) == len(everything) - 1 else _per_channel(rng, feature["count"])
    twins = [f["name"] for f in layer["features"] if "input" in f and f["count"] == feature["count"]]
    if twins and rng.random() < 0.6:
        feature["initial"] = {"from": rng.choice(twins)}
    elif rng.random() < 0.5:
        feature["initial"] = _per_channel(rng, feature["count"])


def _projection(rng, target, sources, size):
    count = target[1]["count"]
    names, counts = zip(*(_slice(rng, pair) for pair in sources), strict=True)
    projection, channels = {"from": list(names) if len(names) > 1 else names[0]}, sum(counts)
    projection["channelwise"] = channels == count and rng.random() < 0.5
    channels = 1 if projection["channelwise"] else channels
    here, there = target[0]["scale"], sources[0][0]["scale"]
    phases = []
    if here != "global" and (there == "global" or there > here):
        phases = [-(-side // here) for side in size.values()] if there == "global" else [there // here] * 2
        if rng.random() < 0.35:
            projection["shared"], phases = True, []

    if here == "global" and there != "global" and rng.random() < 0.75:
        projection["weights"] = rng.choice(["learn", "learn", "mean", "0.05 - 0.5 * mean"])
    else:
        window = rng.choice([[1, 1], [2, 2], [3, 3], [3, 3], [4, 4], [1, 3], [2, 1], [3, 5], [7, 2], [1, 9]])
        kind = rng.choice(["learn"] * 5 + ["mean", "stencil", "list", "start"])
        if kind in ("learn", "mean"):
            projection |= {"weights": kind} | ({"window": window} if rng.random() < 0.8 else {})
        elif kind == "stencil":
            projection["weights"] = rng.choice(["binomial(3)", "binomial(3) - gaussian(5, 1)", "binomial(2, 3)"])
        else:
            shape = [*phases * (rng.random() < 0.5), count, channels, *window]
            weights = _numbers(rng, *shape, bound=(channels * window[0] * window[1]) ** -0.5)
            projection["weights"] = weights if kind == "list" else {"learn": weights}
        if rng.random() < 0.25:
            projection["offset"] = [rng.randint(-4, 2), rng.randint(-4, 2)]
    if projection["weights"] == "learn" and rng.random() < 0.1:
        projection["sign"] = rng.choice(["positive", "negative"])
    if rng.random() < 0.4:
        projection["bias"] = rng.choice([_per_channel(rng, count), "learn", _numbers(rng, *phases, count)])
    if rng.random() < 0.3:
        projection["gain"] = _per_channel(rng, count)
    if rng.random() < 0.3:
        projection["transfer"] = rng.choice(SMOOTH)
    return projection


def _add(target, projection):
    feature = target[1]
    name = f"p{len(feature['projections'])}"
    feature["projections"][name] = projection
    if "combine" in feature:
        feature["combine"] += f" + {name}"


def _tie(rng, spec, computed):
    """Gives some forward projections a transpose: in a feature that they read, or in one as wide as their sources."""
    features = load_network(spec).features
    for owner in computed:
        for forward in (p for p in features[_name(owner)].projections if p.direction == "forward"):
            read = [(s.feature, channel) for s in forward.sources for channel in range(s.start, s.stop)]
            names, layer = {name for name, _ in read}, features[read[0][0]].layer
            fits = [
                pair
                for pair in computed
                if pair[0]["name"] == layer
                and (len(set(read)) == len(read) if _name(pair) in names else pair[1]["count"] == len(read))
            ]
            if fits and rng.random() < 0.6:
                target, weights = rng.choice(fits), f"transpose({_name(owner)}.{forward.name})"
                own = {key: _per_channel(rng, target[1]["count"]) for key in ("bias", "gain") if rng.random() < 0.3}
                _add(target, {"from": _slice(rng, owner)[0], "weights": weights} | own)


def _channels(rng, layer, count, everything):
    """Sources in this layer that have so many channels together."""
    sources, left = [], count
    while left:
        origin = rng.choice([pair for pair in everything if pair[0] is layer])
        taken = min(left, origin[1]["count"])
        start = rng.randint(0, origin[1]["count"] - taken)
        sources.append(f"{_name(origin)}[{start}:{start + taken}]")
        left -= taken
    return sources


def _pool(rng, target, everything):
    count = target[1]["count"]
    sources = _channels(rng, rng.choice(everything)[0], count, everything)
    projection = {"from": sources, "pool": "max", "channelwise": True, "gain": _per_channel(rng, count)}
    if rng.random() < 0.7:
        projection["window"] = rng.choice([2, 3, 3, [1, 2], [1, 5], [4, 2]])
    if rng.random() < 0.25:
        projection["offset"] = [rng.randint(-3, 1), rng.randint(-3, 1)]
    _add(target, projection)


def _extend(rng, spec, order, everything):
    if rng.random() < 0.5:
        layer = rng.choice(spec["layers"])
        noise = {"name": "noise", "random": rng.choice(["uniform", "normal"]), "count": rng.choice([1, 2])}
        layer["features"].append(noise)
        everything = [*everything, (layer, noise)]
        access = rng.choice(["direct", "buffered"])
        _add(order[-1], {"from": _name(everything[-1]), "access": access, "gain": 0.3})
    for target in order:
        feature = target[1]
        for projection in feature["projections"].values():
            if rng.random() < 0.25:
                projection["border"] = rng.choice(BORDERS)
            if "window" in projection and rng.random() < 0.35:
                projection["dilation"] = rng.choice([2, 3, [1, 2], [4, 1]])
        for add in rng.sample([_copy, _grouped, _bilinear, _tied_at_one_scale], 2):
            add(rng, target, everything)
        if rng.random() < 0.4:
            feature["transfer"] = rng.choice(ACTIVATIONS)
        if rng.random() < 0.25:
            feature["parameters"] = {"slope": {"learn": 0.25}, "shift": _per_channel(rng, feature["count"])}
            feature["transfer"] = "tanh(leaky_relu(x + 0.013, slope) + shift)"
        if rng.random() < 0.3:
            groups, over = rng.choice([1, 1, feature["count"]]), rng.choice(["cells", "cells", "channels"])
            feature["normalize"] = {"groups": groups, "over": over, "epsilon": 0.05}
        if rng.random() < 0.25:
            _mask(rng, spec, target, everything)


def _is_coarser(layer, other):
    return other["scale"] != "global" and (layer["scale"] == "global" or layer["scale"] > other["scale"])


def _copy(rng, target, everything):
    layer = rng.choice([layer for layer, _ in everything if not _is_coarser(target[0], layer)])
    sources = _channels(rng, layer, rng.choice([1, target[1]["count"]]), everything)
    _add(target, sources if len(sources) > 1 else sources[0])


def _grouped(rng, target, everything):
    groups = target[1]["count"]
    sources = _channels(rng, rng.choice(everything)[0], groups * rng.choice([1, 2, 2]), everything)
    _add(target, {"from": sources, "groups": groups, "window": rng.choice([1, 2, 3]), "shared": rng.random() < 0.5})


def _bilinear(rng, target, everything):
    if layers := [layer for layer, _ in everything if layer["scale"] != "global" and _is_coarser(layer, target[0])]:
        sources = _channels(rng, rng.choice(layers), target[1]["count"], everything)
        _add(target, {"from": sources, "weights": rng.choice(["bilinear", {"learn": "bilinear"}])})


def _tied_at_one_scale(rng, target, everything):
    path = f"{_name(target)}.p{len(target[1]['projections'])}"
    _add(target, {"from": _name(target), "window": rng.choice([2, 3, [1, 3]]), "dilation": rng.choice([1, 2])})
    sources = _channels(rng, target[0], target[1]["count"], everything)
    same, transposed = (
        {"from": sources, "weights": f"same({path})"},
        {"from": _name(target), "weights": f"transpose({path})"},
    )
    _add(target, rng.choice([same, transposed]) | {"gain": 0.5})


def _mask(rng, spec, target, everything):
    """It is updated first or last, so that it is read directly or a step later."""
    layer, feature = target
    (source,) = _channels(rng, layer, 1, everything)
    mask = {
        "name": f"{feature['name']}_mask",
        "combine": "sin(37 * p) > -0.31",
        "initial": 1,
        "projections": {"p": source},
    }
    feature["where"], is_first = mask["name"], rng.random() < 0.6
    layer["features"].insert(0 if is_first else len(layer["features"]), mask)
    if "order" in spec:
        spec["order"].insert(0 if is_first else len(spec["order"]), _name((layer, mask)))


def _order_cells(rng, target, everything, size):
    target[1].pop("normalize", None)
    for projection in target[1]["projections"].values():
        if isinstance(projection, dict):
            projection.pop("border", None)
    target[1]["update"] = rng.choice(["scan", "activity"])
    neighbours = [pair for pair in everything if pair[0] is target[0]]
    _add(target, _projection(rng, target, [target, *rng.choices(neighbours, k=rng.randint(0, 1))], size))
    if rng.random() < 0.3:
        _add(target, {"from": _name(target), "pool": "max", "window": 3, "gain": -0.4})


def random_case(network, seed, batch, sequence=False, size=None):
    """Float32 inputs, targets and parameters. With `sequence`, the first two have `network.steps` frames."""
    rng = np.random.default_rng(seed)
    shapes = {layer.name: layer.shape(size or network.size) for layer in network.layers}

    def array(feature, channels):
        shape = (batch, *[network.steps] * sequence, channels, *shapes[feature.layer])
        return rng.random(shape, np.float32)

    inputs = {name: array(feature, feature.count) for name, feature in network.inputs.items()}
    targets = {name: array(network.features[o.feature], o.stop - o.start) for name, o in network.outputs.items()}
    parameters = initial_parameters(network, seed)
    for name, parameter in network.parameters.items():
        # A bias of 0 or a gain of 1 would hide a kernel that ignores it.
        if parameter.start is not None and parameter.sign is None:
            parameters[name] += rng.uniform(-0.2, 0.2, parameter.shape).astype(np.float32)
    return inputs, targets, parameters
