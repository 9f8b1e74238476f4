"""What a run leaves on disk: the best weights, and beside them a checkpoint, a log and a plot."""

from __future__ import annotations

import csv
import io
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from napc.learn.ranks import to_host
from napc.learn.state import Record, State
from napc_runtime import ArgumentError, Net
from napc_runtime.files import write_file
from napc_runtime.parameters import write_weights


class Files:
    def __init__(self, weights: Path) -> None:
        if weights.suffix != ".safetensors":
            raise ArgumentError(f"{weights}: the weights are a .safetensors file; end the name in that")
        self.weights = weights
        self.checkpoint, self.log, self.plot = (
            weights.with_suffix(suffix) for suffix in (".checkpoint.safetensors", ".log.csv", ".loss.png")
        )

    def claim(self, resume: bool, overwrite: bool) -> bool:
        """Whether there is a checkpoint to go on from. Finds a closed folder now, and not after hours."""
        try:
            self.weights.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.weights.parent).close()
            if resume and self.checkpoint.exists():
                return True
            taken = [path for path in (self.weights, self.checkpoint, self.log, self.plot) if path.exists()]
        except OSError as error:
            raise ArgumentError(f"cannot write {self.weights}: {error.strerror}") from None
        if taken and not overwrite:
            go_on = "--resume to go on with that run, " * (self.checkpoint in taken)
            raise ArgumentError(f"{taken[0]} exists; pass {go_on}--overwrite to replace it, or another name with -o")
        return False

    def write_best(self, state: State, net: Net) -> None:
        best = state.history[state.best]
        notes = {key: repr(getattr(best, key)) for key in ("update", "validation_loss", "metric")}
        write_weights(self.weights, net.parameters.split(to_host(state.best_parameters)), {"network": net.name} | notes)

    def write_log(self, state: State) -> None:
        rows = (["" if math.isnan(value) else value for value in record] for record in state.history)
        csv.writer(text := io.StringIO()).writerows([Record._fields, *rows])
        write_file(self.log, text.getvalue().encode())

    def write_plot(self, state: State, step_losses: NDArray[Any], steps: int) -> None:
        _plot(state.history, state.history[state.best], step_losses, steps).savefig(png := io.BytesIO(), format="png")
        write_file(self.plot, png.getvalue())


def _plot(history: Sequence[Record], best: Record, step_losses: NDArray[Any], steps: int) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure((10, 3.8), dpi=110, layout="constrained")
    curves = figure.add_subplot(1, 2 if len(step_losses) else 1, 1)
    updates = [record.update for record in history]
    for key, label in (("loss", "training"), ("validation_loss", "validation"), ("metric", "metric")):
        if any(map(math.isfinite, values := [getattr(record, key) for record in history])):
            curves.plot(updates, values, label=label, marker="." * (len(history) < 40))
    curves.axvline(best.update, color="grey", linestyle=":", label="weights kept")
    curves.set(xlabel="update", ylabel="loss", title="Loss during training")
    if len(step_losses):  # an unsupervised rule has none
        over_steps = figure.add_subplot(1, 2, 2)
        over_steps.plot(range(1, len(step_losses) + 1), step_losses, marker=".", color="C1")
        over_steps.axvline(steps, color="grey", linestyle=":", label="last trained step")
        data = "the validation set" if math.isfinite(best.validation_loss) else "a training batch"
        over_steps.set(xlabel="step", title=f"Loss at each step, on {data}")
    for axes in figure.axes:
        axes.set_yscale("log" if axes.dataLim.ymin > 0 else "linear")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(which="both", alpha=0.2)
        axes.legend()
    return figure
