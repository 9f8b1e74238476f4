"""The ONNX Runtime peer: the exported model, at the workload's size, on the CPU."""

from __future__ import annotations

from typing import Any

import onnxruntime

from napc.bench.timing import Contender
from napc.bench.workload import Floats, Problem
from napc.export.onnx import onnx_model
from napc.spec.network import Network
from napc_runtime import ArgumentError

_OPTIONS = onnxruntime.SessionOptions()
_OPTIONS.add_session_config_entry("session.set_denormal_as_zero", "1")


def configure(threads: int) -> None:
    _OPTIONS.intra_op_num_threads = threads


def session(model: bytes) -> Any:
    return onnxruntime.InferenceSession(model, _OPTIONS, ["CPUExecutionProvider"])


def contender(problem: Problem, gpu: bool) -> Contender:
    _check_draws(problem.network)
    given = problem.inputs_and_draws()
    sequences = [name for name, x in given.items() if x.ndim == 5]
    model = onnx_model(problem.network, problem.parameters, problem.steps, size=problem.size, sequences=sequences)
    ready, names = session(model.SerializeToString()), list(problem.network.outputs)
    inputs = {wanted.name: given[wanted.name] for wanted in ready.get_inputs()}

    def call() -> Floats:
        return dict(zip(names, ready.run(names, inputs), strict=True))

    return Contender(call, call)


def _check_draws(network: Network) -> None:
    """The model takes random numbers as a sequence, whose first frame stands for step 0 too; napc draws that anew."""
    features = network.features.values()
    early = {f.initial for f in features} | {source.feature for f in features for source in f.sources if source.delayed}
    for feature in network.random_inputs.values():
        if feature.name in early:
            raise ArgumentError(f"the ONNX model cannot be given what {feature.name} draws before step 1")
