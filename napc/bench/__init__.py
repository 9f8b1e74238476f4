"""Times napc beside PyTorch, JAX and ONNX Runtime programs that are built from the same spec.

Network -> graph (whole-array operations) -> model (over a library) -> torch_peer, jax_peer -> harness
"""

from napc.bench.harness import Comparison, compare
from napc.bench.peers import PEERS
from napc.bench.table import table
from napc.bench.timing import BenchmarkError, Row
from napc.bench.workload import Workload, nominal_flops

__all__ = ["PEERS", "BenchmarkError", "Comparison", "Row", "Workload", "compare", "nominal_flops", "table"]
