"""The ways to run a task: napc, PyTorch, ONNX Runtime and OpenVINO. Each takes and returns NumPy arrays."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from importlib.resources import files
from itertools import cycle
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor
from torch._inductor import config as inductor

import napc
from benchmarks.networks.task import Model, Task, by_weight, first_step
from benchmarks.networks.today import GrowingNCA
from napc.bench import torch_peer
from napc.bench.timing import Contender
from napc.bench.workload import LOSS, Floats
from napc_runtime import Net

Arrays = Mapping[str, Any]
_OPSET = 17  # OpenVINO has no `Pad` that wraps, which later ones use


@dataclass(frozen=True)
class Engine:
    title: str
    library: str
    options: Mapping[str, bool] = field(default_factory=dict)
    precision: str = "float32"

    def contender(self, task: Task, backend: str, threads: int) -> Contender:
        """On `cuda-sim` a peer takes the steps that it would on a GPU, on the CPU."""
        return _MAKERS[self.library](task, backend, threads, self.precision, **self.options)

    def suits(self, task: Task) -> bool:
        return not task.gradient or self.library in ("napc", "torch")

    def rounded(self) -> Engine:
        return replace(self, precision="bfloat16")

    def configure(self, threads: int) -> None:
        torch_peer.configure(threads)

    def allow_tf32(self, allowed: bool) -> None:
        torch_peer.allow_tf32(allowed)


NAPC = Engine("napc", "napc")
_PYTORCH = {
    "eager": Engine("PyTorch eager", "torch"),
    "channels-last": Engine("PyTorch channels-last", "torch", {"channels_last": True}),
    "compile": Engine("torch.compile", "torch", {"channels_last": True, "compiled": True}),
}
CPU_PEERS = _PYTORCH | {"onnx": Engine("ONNX Runtime", "onnxruntime"), "openvino": Engine("OpenVINO", "openvino")}
GPU_PEERS = _PYTORCH | {
    "graph": Engine("PyTorch CUDA graph", "torch", {"channels_last": True, "replayed": True}),
    "compile-graph": Engine(
        "torch.compile CUDA graph", "torch", {"channels_last": True, "compiled": True, "replayed": True}
    ),
}


def _unroll(task: Task, model: Model, step: Callable[[Arrays], Any], inputs: Arrays) -> dict[str, Any]:
    """The first output, by the number of each step that is asked for. `step` returns all outputs in order."""
    given, results = dict(inputs), {}
    for t in range(task.steps):
        found = step({name: x[:, t] if x.ndim == 5 else x for name, x in given.items()})
        given |= {name: found[model.outputs.index(output)] for name, output in model.state}
        if task.every_step or t == task.steps - 1:
            results[f"step {t + 1}"] = found[0]
    return results


def _napc(task: Task, backend: str, threads: int, precision: str) -> Contender:
    net, contender = napc_net(task, backend, threads, precision)
    return contender(net)


def napc_net(task: Task, backend: str, threads: int, precision: str) -> tuple[Net, Callable[[Net], Contender]]:
    """And what calls it, or the same network in another layout, through the public interface as a user would."""
    model, inputs = task.build()
    options: dict[str, Any] = {"backend": backend, "threads": threads}
    if precision != "float32":
        options["precision"] = precision
    if isinstance(model, GrowingNCA):
        net, inputs = _shipped_automaton(model, options), {"seed": inputs["state"], "dice": inputs["fire"]}
    else:
        names = {"state": dict(model.state), "outputs": list(model.outputs), "keep": model.outputs[:1]}
        net = napc.torch.convert(model, first_step(inputs), **names, **options)
    output, targets = model.outputs[0], {}
    if task.gradient:
        with torch.no_grad():
            targets[output] = np.zeros_like(_call(model, first_step(task.build()[1]))[0].numpy())

    def compute(net: Net, inputs: Arrays, targets: Arrays) -> Arrays:
        if not task.gradient:
            return net.run(inputs, task.steps, task.every_step)
        loss, gradients = net.loss_and_grad(inputs, targets, task.steps, "last")
        return {LOSS: loss, **gradients}

    def comparable(found: Arrays) -> Arrays:
        if task.gradient:
            return by_weight(model, net.parameters, found)
        if task.every_step:
            return {f"step {t + 1}": found[output][:, t] for t in range(task.steps)}
        return {f"step {task.steps}": found[output]}

    xp = import_module("cupy" if backend == "cuda" else "numpy")
    on_device = [{name: xp.asarray(x) for name, x in arrays.items()} for arrays in (inputs, targets)]
    return net, lambda net: Contender(
        lambda: compute(net, inputs, targets), lambda: compute(net, *on_device), comparable
    )


def _shipped_automaton(model: GrowingNCA, options: Mapping[str, Any]) -> Any:
    """The shipped spec says which cells can matter, which the PyTorch model does not. Its output is all channels."""
    spec = yaml.safe_load((files("napc.specs") / "growing_nca.yaml").read_bytes())
    spec["outputs"] = {model.outputs[0]: "grid.state"}
    parameters = {
        "grid.hidden.see.weights": model.hidden.weight,
        "grid.hidden.bias": model.hidden.bias,
        "grid.change.act.weights": model.change.weight,
    }
    return napc.compile(spec, weights={name: x.numpy(force=True) for name, x in parameters.items()}, **options)


def _call(forward: Callable[..., Any], inputs: Arrays) -> tuple[Tensor, ...]:
    found = forward(**inputs)
    return (found,) if isinstance(found, Tensor) else found


def _pytorch(
    task: Task,
    backend: str,
    threads: int,
    precision: str,
    channels_last: bool = False,
    compiled: bool = False,
    replayed: bool = False,
) -> Contender:
    model, inputs = task.build()
    device = "cuda" if backend == "cuda" else "cpu"
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model.to(device, memory_format=layout)
    # One step is compiled: all of them unrolled take minutes.
    forward = torch.compile(model, fullgraph=True, dynamic=False) if compiled else model
    on_device, parameters = {name: torch.tensor(x, device=device) for name, x in inputs.items()}, [*model.parameters()]

    def step(given: Arrays) -> tuple[Tensor, ...]:
        return _call(forward, {name: x.to(memory_format=layout) for name, x in given.items()})

    def resident() -> dict[str, Tensor]:
        given = dict(on_device)
        if compiled and task.gradient:  # or the first step, whose state needs no gradient, would be compiled apart
            given |= {name: on_device[name].detach().requires_grad_() for name, _ in model.state}
        with torch.set_grad_enabled(task.gradient), torch.autocast(device, torch.bfloat16, precision == "bfloat16"):
            results = _unroll(task, model, step, given)
        if not task.gradient:
            return results
        loss = results[f"step {task.steps}"].float().square().sum() / 2
        names = (name for name, _ in model.named_parameters())
        return {LOSS: loss.detach(), **dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))}

    if compiled:
        with inductor.patch(freezing=not task.gradient):  # packs the weights, and fuses activations into convolutions
            resident()
    run = torch_peer.as_cuda_graph(resident) if replayed and device == "cuda" else resident

    def call() -> Floats:
        if backend != "cpu":
            for name, x in inputs.items():
                on_device[name].copy_(torch.from_numpy(x))
        return {name: x.float().cpu().numpy() for name, x in run().items()}

    def comparable(found: Arrays) -> Arrays:
        if not task.gradient:
            return found
        return by_weight(model, {name: x.numpy(force=True) for name, x in model.named_parameters()}, found)

    return Contender(call, run, comparable)


class _AllSteps(torch.nn.Module):
    def __init__(self, task: Task, model: Model) -> None:
        super().__init__()
        self.task, self.model = task, model

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self.model.inputs, inputs, strict=True))
        return tuple(_unroll(self.task, self.model, partial(_call, self.model), given).values())


def _through_onnx(task: Task, load: Callable[[bytes], Callable[[Arrays], Any]]) -> Contender:
    """With fixed shapes. A video's few frames are faster as one graph, and an automaton's many steps one by one."""
    model, inputs = task.build()
    file, steps = io.BytesIO(), [f"step {t + 1}" for t in range(task.steps)]
    if task.every_step:
        module, example, outputs = _AllSteps(task, model), {name: torch.tensor(x) for name, x in inputs.items()}, steps
    else:
        module, example, outputs = model, first_step(inputs), model.outputs
    arguments = tuple(example[name] for name in model.inputs)
    names = {"input_names": model.inputs, "output_names": outputs}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # the exporter that traces is deprecated
        torch.onnx.export(module, arguments, file, **names, opset_version=_OPSET, dynamo=False)
    run = load(file.getvalue())

    def call() -> Arrays:
        return dict(zip(steps, run(inputs), strict=True)) if task.every_step else _unroll(task, model, run, inputs)

    return Contender(call, call, lambda found: {name: x.copy() for name, x in found.items()})


def _onnx_runtime(task: Task, backend: str, threads: int, precision: str) -> Contender:
    from napc.bench import onnxruntime_peer

    onnxruntime_peer.configure(threads)
    return _through_onnx(task, lambda model: partial(onnxruntime_peer.session(model).run, None))


def _openvino(task: Task, backend: str, threads: int, precision: str) -> Contender:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    if precision == "float32":  # its default is bfloat16, where the processor has the instructions
        settings["INFERENCE_PRECISION_HINT"] = "f32"

    def load(model: bytes) -> Callable[[Arrays], Any]:
        core = openvino.Core()
        compiled = core.compile_model(core.read_model(model), "CPU", settings)
        # Results stay in a request's own memory, which the next step reads. So two take turns.
        requests = cycle([compiled.create_infer_request() for _ in range(2)])
        return lambda given: next(requests).infer(given, share_inputs=True, share_outputs=True).to_tuple()

    return _through_onnx(task, load)


_MAKERS = {"napc": _napc, "torch": _pytorch, "onnxruntime": _onnx_runtime, "openvino": _openvino}
