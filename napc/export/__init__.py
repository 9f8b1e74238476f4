"""A compiled network for other programs: C or CUDA source, or an ONNX model."""
