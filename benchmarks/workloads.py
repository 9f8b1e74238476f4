"""The workloads that the documented figures are measured on."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from napc.bench.workload import Workload


class Case(NamedTuple):
    spec: str | Path  # a shipped spec's name, or a file
    workload: Workload

    @property
    def title(self) -> str:
        return self.workload.describe(Path(self.spec).stem)


TEN = [
    Case("contrast_norm", Workload(size=(240, 320))),
    Case("contrast_norm", Workload(size=(1080, 1920))),
    Case("reconstruction", Workload()),
    Case("reconstruction", Workload(256)),
    Case("reconstruction", Workload(256, gradient=True)),
    Case("super_resolution", Workload(200, gradient=True)),
    Case("data_matrix", Workload()),
    Case("data_matrix", Workload(16, gradient=True)),
    Case("face_localization", Workload()),
    Case("face_localization", Workload(64, gradient=True)),
]
UNTUNED = [
    Case(spec, Workload(batch, gradient=gradient))
    for spec in sorted(Path(__file__).with_name("untuned").glob("*.yaml"))
    for gradient in (False, True)
    for batch in (1, 5, 40)
]
