"""ONNX Runtime computes from an exported model what the spec says."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import napc
from cases import NAMES, load_case, relative_error
from commands import LEARNED, LEARNER, refusal, succeed, write_spec
from napc import reference
from napc.bench import BenchmarkError
from napc.bench.peers import PEERS, choose
from napc.bench.workload import Workload, make_problem
from napc.spec import initial_parameters, load_network
from plans import one_layer
from random_specs import BORDERS, random_case, random_spec

onnx = pytest.importorskip("onnx", reason="onnx is not installed")
onnxruntime = pytest.importorskip("onnxruntime", reason="ONNX Runtime is not installed")

from napc.export.onnx import export_onnx, onnx_model  # noqa: E402


def runner(model):
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(
        zip(names, session.run(names, {name: x.astype(np.float32) for name, x in inputs.items()}), strict=True)
    )


def assert_close(found, expected):
    assert list(found) == list(expected)
    for name in expected:
        assert relative_error(found[name], expected[name]) < 1e-4, name


def last_step(outputs):
    return {name: x[:, -1] for name, x in outputs.items()}


def reading(**projection):
    return {"name": "f", "projections": {"p": {"from": "image", **projection}}}


@pytest.mark.parametrize("name", NAMES)
def test_conformance(name):
    case = load_case(name)
    network, steps = load_network(case.spec), next(iter(case.outputs.values())).shape[1]
    sequences = [key for key, x in case.inputs.items() if x.ndim == 5]
    run = runner(onnx_model(network, case.parameters, steps, sequences=sequences, every_step=True))
    assert_close(run(case.inputs), {key: case.outputs[key] for key in network.outputs})


@pytest.mark.parametrize(
    "name", ["contrast_norm", "data_matrix", "face_localization", "reconstruction", "super_resolution"]
)
def test_a_shipped_spec_takes_any_batch_and_any_size_that_it_allows(name, capfd):
    network = load_network(name)
    parameters = initial_parameters(network)
    run = runner(onnx_model(network, parameters))
    for batch, size in [(1, (4, 4)), (3, (20, 36))]:
        inputs = random_case(network, 0, batch, size=None if network.tied else size)[0]
        assert_close(run(inputs), last_step(reference.run(network, inputs, parameters, network.steps)))
    assert capfd.readouterr().err == ""  # where ONNX Runtime warns


@pytest.mark.parametrize("seed", range(40))
def test_random_specs(seed):
    network = load_network(random_spec(seed, extended=seed % 2 == 1))
    is_sequence = seed % 3 == 0 or bool(network.random_inputs)
    sizes = [network.size] if network.tied or seed % 4 == 0 else [network.size, (1, 2), (13, 10)]
    parameters = random_case(network, seed, 1)[2]
    sequences = [*network.inputs, *network.random_inputs] if is_sequence else []
    run = runner(onnx_model(network, parameters, sequences=sequences, size=network.size if seed % 4 == 0 else None))
    for size in sizes:
        inputs = random_case(network, seed, 2, is_sequence, size)[0]
        cells = {layer.name: layer.shape(network.size_seen(size)) for layer in network.layers}
        for name, feature in network.random_inputs.items():
            inputs[name] = np.random.default_rng(seed).random((2, network.steps, feature.count, *cells[feature.layer]))
        assert_close(run(inputs), last_step(reference.run(network, inputs, parameters, network.steps)))


@pytest.mark.parametrize("border", BORDERS)
@pytest.mark.parametrize(("window", "offset"), [(3, -1), ([9, 4], [-6, 2]), (2, -5)])
def test_a_border_however_far_outside(border, window, offset):
    network = load_network(one_layer(reading(window=window, offset=offset), border=border))
    parameters = initial_parameters(network)
    run = runner(onnx_model(network, parameters))
    for size in [(1, 1), (2, 3), (3, 2), (11, 8)]:
        inputs = random_case(network, 0, 1, size=size)[0]
        assert_close(run(inputs), last_step(reference.run(network, inputs, parameters, 1)))


@pytest.mark.parametrize("weights", ["mean", "0.1 - 2 * mean"])
def test_a_global_layer_reads_any_size(weights):
    spec = one_layer(reading(**{"from": "top.f", "shared": True}))
    spec["layers"].append(
        {"name": "top", "scale": "global", "features": [reading(**{"from": "base.image"}, weights=weights)]}
    )
    network = load_network(spec)
    inputs, _, parameters = random_case(network, 0, 2, size=(3, 7))
    assert_close(
        runner(onnx_model(network, parameters, 2))(inputs), last_step(reference.run(network, inputs, parameters, 2))
    )


def test_a_fixed_parameter_has_all_its_channels():
    feature = reading() | {"count": 2, "parameters": {"a": 3}, "transfer": "x / channel_sum(a)"}
    network = load_network(one_layer(feature))
    inputs, _, parameters = random_case(network, 0, 1)
    assert_close(
        runner(onnx_model(network, parameters))(inputs), last_step(reference.run(network, inputs, parameters, 1))
    )


def test_a_sequence_sets_the_steps():
    case = load_case("order")
    run = runner(onnx_model(load_network(case.spec), case.parameters, sequences=["video"]))
    for steps in (1, 4):
        assert_close(run({"video": case.inputs["video"][:, :steps]}), {"bright": case.outputs["bright"][:, steps - 1]})


def test_names_and_shapes_are_declared():
    network = load_network("super_resolution")
    graph = onnx_model(network, initial_parameters(network), 1000, every_step=True).graph
    declared = {
        v.name: [d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim]
        for v in (*graph.input, *graph.output)
    }
    assert declared == {
        "image": ["batch", 1, "height_over_4", "width_over_4"],
        "sharp": ["batch", 1000, 1, "height", "width"],
    }
    assert graph.ByteSize() < 20_000


@pytest.mark.parametrize("transfer", ["sigmoid", "softplus(x, beta=10)", "relu", "p_sat", "sqrt", "log", "tanh"])
def test_extremes_stay_finite_and_a_nan_stays_a_nan(transfer):
    network = load_network(one_layer(reading(weights=1, transfer=transfer)))
    inputs = {"image": np.array([[[[-200, 0, 200, np.nan] * 5]]])}
    found, expected = runner(onnx_model(network, {}))(inputs)["out"], reference.run(network, inputs, {}, 1)["out"][:, 0]
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    "feature",
    [
        reading(transfer="2"),
        reading() | {"transfer": "2"},
        reading() | {"combine": "1", "transfer": "channel_sum(x) - x"},
    ],
)
def test_a_constant_activity_has_all_its_axes(feature):
    network = load_network(one_layer(feature | {"count": 3}))
    found = runner(onnx_model(network, initial_parameters(network)))({"image": np.ones((2, 1, 4, 5))})
    assert_close(found, {"out": np.full((2, 3, 4, 5), 2)})


@pytest.mark.parametrize("transfer", ["x", "channel_max(x)"])
@pytest.mark.parametrize("place", [0, 4, 7])
def test_a_maximum_keeps_a_nan(transfer, place):
    spec = one_layer(reading(pool="max", window=3, channelwise=True) | {"count": 2, "transfer": transfer})
    spec["layers"][0]["features"][0]["count"] = 2
    network, image = load_network(spec), np.arange(18.0).reshape(1, 2, 3, 3)
    image[0, place % 2].flat[place] = np.nan
    expected = reference.run(network, {"image": image}, {}, 1)["out"][:, 0]
    np.testing.assert_array_equal(runner(onnx_model(network, {}))({"image": image})["out"], expected)


@pytest.mark.parametrize(("kind", "mean", "variance"), [("uniform", 0.5, 1 / 12), ("normal", 0, 1)])
def test_a_random_feature_is_drawn_anew_in_each_step_and_call(kind, mean, variance):
    spec = one_layer({"name": "dice", "random": kind}, {"name": "f", "projections": {"p": "dice"}})
    run = runner(onnx_model(load_network(spec), {}, 2, every_step=True))
    draws = np.concatenate([run({"image": np.zeros((1, 1, 200, 200))})["out"] for _ in range(2)]).reshape(4, -1)
    np.testing.assert_allclose(draws.mean(axis=1), mean, atol=0.05)
    np.testing.assert_allclose(np.cov(draws) / variance, np.eye(4), atol=0.07)


@pytest.mark.parametrize("shape", [(2, 1, 1, 1), (1, 1, 4, 6), (2, 1, 6, 4)])
def test_inputs_that_do_not_fit_each_other_are_an_error(shape):
    spec = one_layer({"name": "other", "input": True}, {"name": "f", "projections": {"p": "image", "q": "other"}})
    run = runner(onnx_model(load_network(spec), {}))
    with pytest.raises(Exception, match="other must fit the other inputs"):
        run({"image": np.ones((2, 1, 4, 6)), "other": np.ones(shape)})


def test_only_napcs_own_model_is_replaced(tmp_path):
    network, path = load_network(one_layer(reading(weights=1))), tmp_path / "model.onnx"
    for _ in range(2):
        export_onnx(network, {}, path)
    model = onnx.load(path)
    model.producer_name = "pytorch"
    onnx.save(model, path)
    with pytest.raises(napc.ArgumentError, match="is not a file that napc wrote"):
        export_onnx(network, {}, path)
    assert onnx.load(path).producer_name == "pytorch"
    export_onnx(network, {}, path, overwrite=True)
    assert onnx.load(path).producer_name == "napc"


def test_outputs_that_share_a_value():
    twin = reading(weights=1) | {"name": "g"}
    outputs = {"a": "base.f", "b": "base.f", "c": "base.g", "d": "base.image"}
    image = np.arange(6.0).reshape(1, 1, 2, 3)
    found = runner(onnx_model(load_network(one_layer(reading(weights=1), twin, outputs=outputs)), {}))({"image": image})
    assert_close(found, dict.fromkeys(outputs, image))


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        (
            one_layer(
                reading(weights=1) | {"update": "scan", "projections": {"p": {"from": ["image", "f"], "window": 3}}}
            ),
            {},
            "base.f has `update: scan`, in which each cell waits for the one before",
        ),
        (one_layer(reading(), outputs={"image": "base.f"}), {}, '"image" is both an input and an output'),
        (one_layer(reading()), {"sequences": ["imag"]}, 'no input "imag"; did you mean "image"'),
        (one_layer(reading()), {"steps": 0}, "steps must be a whole number"),
        ("reconstruction", {"size": (8, 8)}, "global layer ties it to 28 by 28 pixels"),
    ],
)
def test_refusals_leave_the_old_file(spec, options, message, tmp_path):
    network, path = load_network(spec), tmp_path / "model.onnx"
    export_onnx(load_network(one_layer(reading(weights=1))), {}, path)
    old = path.read_bytes()
    with pytest.raises(napc.ArgumentError, match=message):
        export_onnx(network, initial_parameters(network), path, **options)
    assert path.read_bytes() == old


def test_the_weights_of_another_network():
    with pytest.raises(napc.BundleError, match=r"for another network: they lack base\.f\.p\.weights"):
        onnx_model(load_network(one_layer(reading())), {})


def test_without_the_package():
    script = "import sys; sys.modules['onnx'] = None; from napc.cli import main; sys.exit(main())"
    words = ["export", "contrast_norm", "--format", "onnx"]
    done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)
    assert done.returncode == 2 and "pip install 'napc[onnx]'" in done.stderr


def test_the_command_embeds_weights_and_steps(tmp_path):
    spec, weights, model = write_spec(tmp_path / "a.yaml", LEARNER), tmp_path / "w.safetensors", tmp_path / "a/m.onnx"
    net = napc.compile(spec, backend="cpu", weights={LEARNED: np.pad([[0.5]], 1)[None, None]})
    net.save(weights)
    succeed("export", spec, "--format", "onnx", "--weights", weights, "--steps", 6, "-o", model)
    for own in (spec, weights):
        assert "is an .onnx file" in refusal("export", spec, "--format", "onnx", "--weights", weights, "-o", own)
    image = np.arange(6.0).reshape(1, 1, 2, 3)
    assert_close(runner(onnx.load(model))({"image": image}), {"total": 3 * image})


def test_the_peer_runs_the_model_and_is_left_out_of_gradients():
    network, peer = load_network("super_resolution"), PEERS["onnx"]
    problem = make_problem(network, Workload(2, (8, 12), 3), initial_parameters(network))
    expected = last_step(reference.run(network, problem.inputs, problem.parameters, 3))
    assert_close(peer.contender(problem, "cpu").call(), expected)
    assert peer in choose(None, "cpu") and peer not in choose(None, "cuda")
    with pytest.raises(BenchmarkError, match='a gradient on the backend cpu has no peer "onnx"'):
        choose(["onnx"], "cpu", gradient=True)


def test_the_example(tmp_path, capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples/embedding/onnx_runtime.py")["main"](tmp_path / "m.onnx")
    differences = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(differences) == 2 and max(differences) < 1e-4
