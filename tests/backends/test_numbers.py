"""Values that are easy to get wrong."""

import numpy as np
import pytest

import napc
from napc.spec.expressions import TRANSFER_SIGNATURES
from plans import BACKENDS, one_layer

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def copy(name, source="image", **feature):
    return {"name": name, "projections": {"p": {"from": source, "weights": 1}}, **feature}


def test_the_gradient_at_a_copied_cell_flows_to_its_original(backend):
    expected = {"edge": [6, 3, 6], "reflect": [4, 7, 4], "wrap": [5, 5, 5]}
    features = [copy(border, border=border) for border in expected]
    features += [
        {"name": f"{b}_sum", "projections": {"p": {"from": b, "window": [1, 5], "weights": 1}}} for b in expected
    ]
    spec = one_layer(*features, height=1, width=3, outputs={b: f"base.{b}_sum" for b in expected})
    _, pullback = napc.compile(spec, backend).vjp({"image": np.float32([[1, 2, 3]])})
    for border, gradient in expected.items():
        assert pullback({border: np.ones((1, 3))})[1]["image"].tolist() == [gradient]


def test_a_window_wraps_several_times(backend):
    feature = {"name": "sum", "projections": {"p": {"from": "image", "window": 7, "weights": 1}}}
    net = napc.compile(one_layer(feature, height=2, width=2, border="wrap"), backend)
    assert net.run({"image": np.float32([[1, 0], [0, 0]])})["out"][0, 0].tolist() == [[9, 12], [12, 16]]


def test_transfer_functions_over_their_whole_range(backend):
    transfers = {name: name for name in TRANSFER_SIGNATURES} | {"clip": "clip(x, -0.3, 1.1)"}
    transfers |= {"steep": "softplus(x, beta=10)", "cube": "x**3", "rest": "x % 0.75", "larger": "max(x, -x / 2)"}
    features = [copy(f"f_{name}", transfer=text) for name, text in transfers.items()]
    spec = one_layer(*features, outputs={name: f"base.f_{name}" for name in transfers})
    net, exact = napc.compile(spec, backend), napc.compile(spec, "reference")

    sizes = np.float32([0, 1e-20, 1e-4, 0.01, 0.3, 0.49, 0.51, 1.1, 2.9, 3.95, 17, 80, 200, 8191, 30001])
    x = {"image": np.stack([sizes, -sizes])}
    outputs, pullback = net.vjp(x)
    for name, expected in exact.run(x).items():
        with np.errstate(over="ignore"):
            np.testing.assert_allclose(outputs[name], expected.astype(np.float32), 2e-5, 2e-7, err_msg=name)
        slope = pullback({name: np.ones((2, len(sizes)))})[1]["image"]
        assert np.isfinite(slope).all() or name == "exp"
        assert not np.isnan(slope).any()
        if name in ("relu", "sqrt", "log", "abs"):
            assert slope[0, 0] == 0
        if name == "clip":
            assert slope[0, 7] == slope[1, 4] == 1
    for name, output in net.run({"image": np.float32([[np.nan, 3e38, -3e38]])}).items():
        assert np.isnan(output[0, 0, 0, 0]), name
        assert not np.isnan(output[0, 0, 0, 1:]).any() or name == "rest", name


def test_a_quotient_is_exact_where_the_result_jumps(backend):
    features = [copy("whole", transfer="x // 41"), copy("reached", transfer="x / 41 >= 1")]
    net = napc.compile(one_layer(*features, outputs={name: f"base.{name}" for name in ("whole", "reached")}), backend)
    outputs = net.run({"image": np.float32([[40, 41, 82]])})
    assert [output.ravel().tolist() for output in outputs.values()] == [[0, 1, 2], [0, 1, 1]]


def test_constants_reach_the_kernel_exactly(backend):
    features = [copy("tiny", bias=1e-12), copy("long", bias=0.123456789)]
    net = napc.compile(one_layer(*features, outputs={"tiny": "base.tiny", "long": "base.long"}), backend)
    outputs = net.run({"image": np.zeros((4, 4))})
    assert (outputs["tiny"] == np.float32(1e-12)).all()
    assert (outputs["long"] == np.float32(0.123456789)).all()


@pytest.mark.parametrize("shape", [(3, 65536), (65536, 3), (500, 600)])
def test_sums_over_a_large_image_keep_their_precision(backend, shape):
    spec = one_layer({"name": "level", "projections": {"p": "top.mean"}}, order=["top", "base"])
    mean = {"name": "mean", "projections": {"p": {"from": "base.image", "weights": "mean", "gain": "learn"}}}
    spec["layers"].append({"name": "top", "scale": "global", "features": [mean]})
    image = np.full(shape, 230 / 255, np.float32)
    outputs, pullback = napc.compile(spec, backend).vjp({"image": image})
    np.testing.assert_allclose(outputs["out"][0, 0], image, rtol=3e-5)
    np.testing.assert_allclose(pullback({"out": image})[1]["image"], image, rtol=3e-5)


def test_names_never_become_code(backend):
    def layer(name, *features):
        return {"name": name, "scale": 1, "features": list(features)}

    spec = one_layer(*(copy(name, bias=n) for n, name in enumerate(["float", "y1", "NAN", "threadIdx"])))
    spec["layers"] += [layer("a", copy("b_c", "base.y1", bias=10)), layer("a_b", copy("c", "base.NAN", bias=20))]
    spec["outputs"] = {"call": "a.b_c", "weights": "a_b.c", "steps": "base.threadIdx", "int": "base.float"}
    outputs = napc.compile(spec, backend).run({"image": np.zeros((1, 1))})
    assert {name: value.item() for name, value in outputs.items()} == {"call": 11, "weights": 22, "steps": 3, "int": 0}
