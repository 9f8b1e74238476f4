"""The ONNX Runtime peer: the exported model, at the workload's size, on the CPU."""

from __future__ import annotations

from typing import Any

import onnxruntime

from napc.bench.timing import Contender
from napc.bench.workload import Floats, Problem
from napc.export.onnx import onnx_model

_OPTIONS = onnxruntime.SessionOptions()
_OPTIONS.add_session_config_entry("session.set_denormal_as_zero", "1")


def configure(threads: int) -> None:
    _OPTIONS.intra_op_num_threads = threads


def session(model: bytes) -> Any:
    return onnxruntime.InferenceSession(model, _OPTIONS, ["CPUExecutionProvider"])


def contender(problem: Problem, gpu: bool) -> Contender:
    given = problem.inputs_and_draws()
    sequences = [name for name, x in given.items() if x.ndim == 5]
    model = onnx_model(problem.network, problem.parameters, problem.steps, size=problem.size, sequences=sequences)
    ready, names = session(model.SerializeToString()), list(problem.network.outputs)
    inputs = {wanted.name: given[wanted.name] for wanted in ready.get_inputs()}

    def call() -> Floats:
        return dict(zip(names, ready.run(names, inputs), strict=True))

    return Contender(call, call)
