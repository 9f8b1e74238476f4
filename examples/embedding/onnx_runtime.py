"""Exports a network, runs the model in ONNX Runtime on synthetic pictures of two sizes, and compares with napc.

python examples/embedding/onnx_runtime.py [MODEL_FILE]
"""

import sys

import numpy as np
import onnxruntime

import napc
from napc.export.onnx import export_onnx
from napc.spec import load_network


def main(model: str = "build/contrast_norm.onnx") -> None:
    network = load_network("contrast_norm")
    net = napc.compile(network, backend="reference")
    export_onnx(network, net.parameters, model)  # as `napc export contrast_norm --format onnx` does

    session = onnxruntime.InferenceSession(model)
    for shape in [(2, 1, 24, 32), (1, 1, 37, 51)]:
        inputs = {"image": np.random.default_rng(0).random(shape, np.float32)}
        (result,) = session.run(["result"], inputs)
        print(f"{list(result.shape)}: largest difference {np.abs(result - net.run(inputs)['result']).max():.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
