"""A compiled network behaves as any other PyTorch module does."""

import copy
import gc
import io
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import napc
from cases import relative_error
from plans import needs_gpu

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
Module = napc.torch.Module

# `training`, `half` and `forward` are attributes of every module, and `training.state.bias` is both a
# parameter and a projection.
STATE = {
    "name": "state",
    "count": 2,
    "transfer": "tanh",
    "bias": "learn",
    "projections": {"bias": {"from": "image", "window": 3}, "backward": {"from": "half.state", "sign": "negative"}},
}
CODE = {
    "name": "state",
    "transfer": "tanh",
    "projections": {"forward": {"from": "below.state", "sign": "positive"}, "hint": {"from": "hint"}},
}
SPEC = {
    "napc": 1,
    "name": "clashes",
    "size": {"height": 4, "width": 6},
    "steps": 3,
    "layers": [
        {"name": "training", "features": [{"name": "image", "input": True}, STATE]},
        {"name": "half", "features": [{"name": "hint", "input": True}, CODE]},
    ],
    "outputs": {"fine": "training.state", "coarse": "half.state"},
}
SQUARE = {"name": "square", "projections": {"p": {"from": "image", "weights": 1, "transfer": "square"}}}
FIXED = SPEC | {
    "layers": [{"name": "a", "features": [{"name": "image", "input": True}, SQUARE]}],
    "outputs": {"square": "a.square"},
}


@pytest.fixture(scope="module")
def net():
    return napc.compile(SPEC, backend="cpu")


@pytest.fixture
def module(net):
    return Module(net)


def random_inputs(*leading, seed=0, size=(4, 6)):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"image": size, "hint": (size[0] // 2, size[1] // 2)}
    return {k: torch.rand(*leading, 1, *s, generator=generator).requires_grad_() for k, s in shapes.items()}


def arrays(tensors):
    return {name: x.numpy(force=True) for name, x in tensors.items()}


def total(outputs):
    return sum(x.square().sum() for x in outputs.values())


def gradients(loss, module, inputs):
    leaves = module.state_dict(keep_vars=True) | inputs
    return arrays(dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True)))


def expected_gradients(net, inputs, **options):
    """Of `total`, by the runtime alone."""
    outputs, pullback = net.vjp(arrays(inputs), **options)
    of_parameters, of_inputs = pullback({name: 2 * x for name, x in outputs.items()})
    return of_parameters | of_inputs


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        assert relative_error(found[name], expected[name]) < 1e-5, name


@pytest.mark.parametrize(
    ("leading", "options"),
    [((2,), {}), ((2,), {"steps": 5}), ((2,), {"every_step": True}), ((2, 4), {}), ((2, 4), {"every_step": True})],
)
def test_outputs_and_gradients_are_the_runtimes(net, module, leading, options):
    inputs = random_inputs(*leading)
    outputs = module(inputs, **options)
    assert_close(arrays(outputs), net.run(arrays(inputs), **options))
    assert_close(gradients(total(outputs), module, inputs), expected_gradients(net, inputs, **options))


def test_the_gradient_of_a_sum_which_has_stride_0(net, module):
    inputs = random_inputs(2)
    of_parameters, of_inputs = net.pullback(arrays(inputs), {"fine": np.ones((2, 2, 4, 6))})
    assert_close(gradients(module(inputs)["fine"].sum(), module, inputs), of_parameters | of_inputs)


def test_two_calls_before_one_backward(net, module):
    first, second = random_inputs(2, seed=1), random_inputs(2, seed=2)
    outputs = module(first), module(second)
    assert_close(arrays(outputs[0]), net.run(arrays(first)))
    one, other = expected_gradients(net, first), expected_gradients(net, second)
    expected = one | {name: one[name] + other[name] for name in net.parameters}
    assert_close(gradients(total(outputs[0]) + total(outputs[1]), module, first), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_two_calls_that_pass_the_state_on_have_the_gradients_of_one_long_call(net, module, compiled):
    def in_two(inputs):
        _, state = module(inputs, 2, return_state=True)
        return total(module(inputs, 3, state=state))

    inputs = random_inputs(2)
    loss = torch.compile(in_two, fullgraph=True, backend="aot_eager") if compiled else in_two
    assert_close(gradients(loss(inputs), module, inputs), expected_gradients(net, inputs, steps=5))


def test_convert():
    pytest.importorskip("onnxruntime")

    class Cell(torch.nn.Conv2d):
        def forward(self, frame, hidden):
            return torch.tanh(super().forward(hidden) + frame)

    torch.manual_seed(0)
    cell, frame, hidden = Cell(2, 2, 3, padding=1), torch.rand(1, 2, 4, 6), torch.rand(1, 2, 4, 6)
    net = napc.torch.convert(cell, (frame, hidden), state={"hidden": 0}, steps=2, backend="reference")
    expected = {"output": cell(frame, cell(frame, hidden))}
    assert_close(net.run(arrays({"frame": frame, "hidden": hidden})), arrays(expected))


def test_an_input_changed_before_backward_is_noticed(module):
    inputs = {name: x.detach() for name, x in random_inputs(2).items()}
    loss = total(module(inputs))
    inputs["image"].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_other_derivatives_are_refused(module):
    inputs = random_inputs(2)
    image = inputs["image"]
    (first,) = torch.autograd.grad(total(module(inputs)), image, create_graph=True)
    with pytest.raises(napc.BackendError, match="first derivatives only"):
        first.sum().backward()
    with pytest.raises(napc.BackendError, match="no forward-mode derivatives"):
        torch.func.jvp(lambda x: module(inputs | {"image": x}), (image,), (image,))


@pytest.mark.parametrize(
    "change", [lambda x: x.mT.contiguous().mT, lambda x: x[:1].expand_as(x), torch.Tensor.double, torch.Tensor.bfloat16]
)
def test_other_strides_and_types(net, module, change):
    inputs = {name: change(x) for name, x in random_inputs(2).items()}
    outputs = module(inputs)
    assert_close(arrays(outputs), net.run(arrays({name: x.float() for name, x in inputs.items()})))
    (gradient,) = torch.autograd.grad(total(outputs), inputs["image"])
    assert (gradient.dtype, gradient.shape) == (inputs["image"].dtype, inputs["image"].shape)


def test_an_empty_batch(module):
    inputs = random_inputs(0)
    outputs = module(inputs)
    assert outputs["fine"].shape == (0, 2, 4, 6)
    assert not any(gradient.any() for gradient in gradients(total(outputs), module, inputs).values())


def test_a_network_without_parameters():
    image = random_inputs(2)["image"]
    Module(napc.compile(FIXED, backend="cpu"))({"image": image})["square"].sum().backward()
    assert torch.allclose(image.grad, 2 * image)


def test_no_input_or_output_is_copied(net, module, monkeypatch):
    inputs, seen, run = random_inputs(2), {}, net.run

    def watched(given, *arguments, **options):
        outputs = run(given, *arguments, **options)
        seen.update(image=np.from_dlpack(given["image"]).ctypes.data, fine=outputs["fine"].ctypes.data)
        return outputs

    monkeypatch.setattr(net, "run", watched)
    fine = module(inputs)["fine"]
    assert seen == {"image": inputs["image"].data_ptr(), "fine": fine.data_ptr()}


def test_parameters_keep_their_names(net, module):
    model = torch.nn.ModuleDict({"pyramid": module}).eval()
    assert_close(arrays(model.state_dict()), {f"pyramid.{name}": x for name, x in net.parameters.items()})
    model.load_state_dict({name: 0 * x for name, x in model.state_dict().items()})
    assert not module.to_net().parameters.vector.any()
    assert module.training is False
    assert module.half_.state.forward_.weights.shape == (1, 2, 2, 2)


def test_functional_call(net, module):
    inputs, zeros = random_inputs(2), {name: 0 * x for name, x in module.named_parameters()}
    assert not torch.func.functional_call(module, zeros, (inputs,))["fine"].any()
    assert_close(arrays(module(inputs)), net.run(arrays(inputs)))


def test_weights_travel_both_ways(net, module, tmp_path):
    other, inputs, file = napc.compile(SPEC, backend="cpu", seed=1), random_inputs(2), io.BytesIO()
    torch.save(Module(other).state_dict(), file)
    module.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    assert_close(arrays(module(inputs)), other.run(arrays(inputs)))
    module.to_net().save(tmp_path / "w.safetensors")
    assert_close(napc.compile(SPEC, weights=tmp_path / "w.safetensors").parameters, other.parameters)
    assert net.parameters.untrained


def test_a_copy_has_parameters_of_its_own(net):
    module, inputs = Module(net), random_inputs(2)
    twin = copy.deepcopy(module)
    for parameter in module.parameters():
        torch.nn.init.zeros_(parameter)
    assert not module(inputs)["fine"].any()
    del module
    gc.collect()
    assert_close(arrays(twin(inputs)), net.run(arrays(inputs)))


def test_a_whole_module_is_saved_and_loaded(module):
    inputs = random_inputs(2)
    torch.save(module, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert list(loaded.state_dict()) == list(module.state_dict())
    assert_close(arrays(loaded(inputs)), arrays(module(inputs)))


def test_keep_signs(net, module):
    module.load_state_dict({name: -x for name, x in module.state_dict().items()})
    module.keep_signs()
    signed = ("training.state.backward.weights", "half.state.forward.weights")
    assert_close(arrays(module.state_dict()), {name: -x * (name not in signed) for name, x in net.parameters.items()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x["image"], r'given by name, as {"image": Tensor, "hint": Tensor}; got Tensor'),
        (lambda x: {"image": x["image"]}, 'input "hint" is missing'),
        (lambda x: x | {"hnit": x["hint"]}, 'no input "hnit"; did you mean "hint"'),
        (arrays, r'; got {"image": ndarray, "hint": ndarray}'),
        (lambda x: x | {"hint": x["image"]}, r'input "hint" has shape \[2, 1, 4, 6\]; expected \[2, 1, 2, 3\]'),
        (lambda x: x | {"hint": x["hint"].byte()}, r"torch.uint8, and must be floating point"),
    ],
)
def test_bad_inputs(module, change, message):
    with pytest.raises(napc.ArgumentError, match=message):
        module(change(random_inputs(2)))


def test_a_modules_tensors_serve_as_weights(net, module):
    for weights in (module.state_dict(keep_vars=True), Module(net).bfloat16().state_dict()):
        vector = napc.compile(SPEC, backend="cpu", weights=weights, seed=5).parameters.vector
        assert relative_error(vector, net.parameters.vector) < 2**-8


def test_a_parametrization_is_followed(net):
    module, zeroed, inputs = Module(net), Module(net), random_inputs(2)
    path, _, name = next(key for key, _ in module.named_parameters() if key.endswith(".weights")).rpartition(".")
    torch.nn.utils.parametrize.register_parametrization(module.get_submodule(path), name, torch.nn.Threshold(99, 0))
    zeroed.get_parameter(f"{path}.{name}").data.zero_()
    assert torch.equal(module(inputs)["fine"], zeroed(inputs)["fine"])
    assert not torch.equal(module(inputs)["fine"], Module(net)(inputs)["fine"])


def test_pruning_is_followed_as_the_weights_change(net):
    from torch.nn.utils import prune

    module, inputs = Module(net), random_inputs(2)
    holder = prune.l1_unstructured(module.half_.state.forward_, "weights", 0.5)
    for _ in range(2):
        total(module(inputs)).backward()
        holder.weights_orig.data += 1
    expected = napc.compile(SPEC, backend="cpu")
    expected.parameters["half.state.forward.weights"] = holder.weights_orig * holder.weights_mask
    assert_close(arrays(module(inputs)), expected.run(arrays(inputs)))


def test_what_cannot_be_wrapped():
    with pytest.raises(napc.ArgumentError, match=r"takes what napc\.compile or napc_runtime\.load returns"):
        Module("reconstruction")
    with pytest.raises(napc.BackendError, match="the reference backend has no gradients"):
        Module(napc.compile(SPEC, backend="reference"))


def test_opcheck(net, module):
    key, vector = module._kernels.key, torch.tensor(net.parameters.vector, requires_grad=True)
    inputs = list(random_inputs(2).values())
    results = torch.library.opcheck(napc.torch.run, (key, vector, inputs, [0, 1], 2, True, True, None))
    assert set(results.values()) == {"SUCCESS"}
    inputs, outputs = [x.detach() for x in inputs], [torch.ones(2, 2, 4, 6), torch.ones(2, 1, 2, 3)]
    results = torch.library.opcheck(napc.torch.pullback, (key, vector.detach(), inputs, [0, 1], None, None, outputs))
    assert set(results.values()) == {"SUCCESS"}


def test_inside_a_compiled_model_without_a_graph_break(net, module):
    model = torch.compile(lambda inputs: total(module(inputs)), fullgraph=True, backend="aot_eager")
    for inputs in (random_inputs(2), random_inputs(3, size=(6, 10))):  # the second makes the sizes symbolic
        assert_close(gradients(model(inputs), module, inputs), expected_gradients(net, inputs))


def train(model, batch):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for seed in range(3):
        optimiser.zero_grad()
        model({name: x[batch] for name, x in random_inputs(4, seed=seed).items()})["fine"].square().mean().backward()
        optimiser.step()


def train_one_rank(rank, folder):
    # Imported once the group exists, this module keeps it in default arguments. Gloo's threads then outlive
    # destroy_process_group, and one that is still releasing a tensor at exit aborts the process.
    import torch.distributed.nn

    torch.distributed.init_process_group("gloo", (folder / "meeting").as_uri(), world_size=2, rank=rank)
    module = Module(napc.compile(SPEC, backend="cpu", seed=rank))
    train(torch.nn.parallel.DistributedDataParallel(module), slice(2 * rank, 2 * rank + 2))
    torch.save(module.state_dict(), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def test_two_processes_train_as_one_does(net, module, tmp_path):
    train(module, slice(4))
    assert relative_error(module.to_net().parameters.vector, net.parameters.vector) > 0.01
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(Path(__file__).parents[1])}
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=environment) for rank in (0, 1)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in (0, 1):
        assert_close(arrays(torch.load(tmp_path / f"{rank}.pt")), arrays(module.state_dict()))


def test_the_example_learns(tmp_path, capsys):
    example = runpy.run_path(Path(__file__).parents[2] / "examples/embedding/pytorch_module.py")
    example["main"](tmp_path / "w.safetensors")
    errors = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[:-1]]
    assert errors[-1] < errors[0] / 10
    assert not napc.compile("reconstruction", weights=tmp_path / "w.safetensors").parameters.untrained


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU: PyTorch sees none")
class TestOnAGpu:
    pytestmark = needs_gpu

    def test_kernels_follow_the_callers_stream_on_every_device(self, net):
        cuda_net = napc.compile(SPEC, backend="cuda")
        for device in range(torch.cuda.device_count()):
            module, wanted = Module(cuda_net).cuda(device), random_inputs(2)
            sources = {name: x.detach().cuda(device) for name, x in wanted.items()}
            for _ in range(3):  # the first call compiles, which hides a race
                inputs = {name: torch.zeros_like(x) for name, x in sources.items()}
                torch.cuda.synchronize(device)
                with torch.cuda.stream(torch.cuda.Stream(device)):
                    torch.cuda._sleep(10**8)  # a kernel on another stream would read the zeros
                    inputs = {name: x.copy_(sources[name]).requires_grad_() for name, x in inputs.items()}
                    outputs = module(inputs)
                    assert outputs["fine"].device == torch.device("cuda", device)
                    assert_close(gradients(total(outputs), module, inputs), expected_gradients(net, wanted))

    def test_results_are_pytorchs_own_and_a_capture_is_refused(self):
        module = Module(napc.compile(SPEC, backend="cuda")).cuda()
        inputs = {name: x.detach().cuda() for name, x in random_inputs(2).items()}
        with torch.no_grad():
            before, outputs = torch.cuda.memory_allocated(), module(inputs)
            assert torch.cuda.memory_allocated() >= before + outputs["fine"].nbytes
            with pytest.raises(napc.BackendError, match="capture around"), torch.cuda.graph(torch.cuda.CUDAGraph()):
                module(inputs)

    def test_tensors_on_the_wrong_device(self, module):
        inputs = {name: x.cuda() for name, x in random_inputs(2).items()}
        with pytest.raises(napc.ArgumentError, match="are on both cuda:0 and cpu"):
            module(inputs)
        with pytest.raises(napc.ArgumentError, match="is on a GPU, but the backend is cpu"):
            module.cuda()(inputs)


if __name__ == "__main__":
    train_one_rank(int(sys.argv[1]), Path(sys.argv[2]))
