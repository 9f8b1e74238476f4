"""What a run leaves on disk: the best weights, and beside them a checkpoint, a log and a plot."""

from __future__ import annotations

import csv
import io
import logging
import math
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from napc.learn.ranks import to_host
from napc.learn.state import Record, State
from napc_runtime import ArgumentError, Net
from napc_runtime.files import check_replaceable, replacing, write_file
from napc_runtime.parameters import read_weights, write_weights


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
        paths = self.weights, self.checkpoint, self.log, self.plot
        for path in paths:
            check_replaceable(path, overwrite=True)  # refuses a folder, a pipe or a device
        try:
            self.weights.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.weights.parent).close()
            taken = [path for path in paths if path.exists()]
        except OSError as error:
            raise ArgumentError(f"cannot write {self.weights}: {error.strerror}") from None
        if resume and self.checkpoint in taken:
            for path, is_own in ((self.weights, _is_weights), (self.log, _is_log), (self.plot, _is_plot)):
                try:
                    check_replaceable(path, is_own)
                except ArgumentError:  # whose advice, --overwrite, would start the run again
                    raise ArgumentError(
                        f"cannot resume: {path} is write-protected, or not as training left it; move it away"
                    ) from None
            return True
        if taken and not overwrite:
            go_on = "--resume to go on with that run, " if self.checkpoint in taken else ""
            raise ArgumentError(f"{taken[0]} exists; pass {go_on}--overwrite to replace it, or another name with -o")
        return False

    def write_best(self, state: State, net: Net, on_sequences: bool) -> None:
        best = state.history[state.best]
        notes = {key: repr(getattr(best, key)) for key in ("update", "validation_loss", "metric")}
        if on_sequences:  # `napc run` then takes a video's frames as steps
            notes["trained_on"] = "sequences"
        write_weights(self.weights, net.parameters.split(to_host(state.best_parameters)), {"network": net.name} | notes)

    def write_log(self, state: State) -> None:
        rows = (["" if math.isnan(value) else value for value in record] for record in state.history)
        csv.writer(text := io.StringIO()).writerows([Record._fields, *rows])
        write_file(self.log, text.getvalue().encode())

    def write_plot(self, state: State, step_losses: NDArray[Any], steps: int) -> None:
        with _quiet_matplotlib():
            import matplotlib.style

            with matplotlib.style.context("default"), replacing(self.plot) as file:  # whatever matplotlibrc says
                _plot(state.history, state.history[state.best], step_losses, steps).savefig(file, format="png")


@contextmanager
def _quiet_matplotlib() -> Iterator[None]:
    """It has much to say about a missing home folder, or the axes of a run that diverged."""
    logger = logging.getLogger("matplotlib")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _is_weights(path: Path) -> bool:
    """Of a run, which notes the update; `net.save` does not."""
    return "update" in read_weights(path)[1]


def _is_log(path: Path) -> bool:
    with path.open(encoding="utf-8-sig") as file:
        return file.readline(1000).rstrip() == ",".join(Record._fields)


def _is_plot(path: Path) -> bool:
    from PIL import Image

    with Image.open(path) as image:
        return "Matplotlib" in image.info["Software"]


def _plot(history: Sequence[Record], best: Record, step_losses: NDArray[Any], steps: int) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure((10, 3.8), dpi=110, layout="constrained")
    curves = figure.add_subplot(1, 2 if len(step_losses) else 1, 1)
    updates = [record.update for record in history]
    marker = "." if len(history) < 40 else ""
    for key, label in (("loss", "training"), ("validation_loss", "validation")):
        if any(map(math.isfinite, values := [getattr(record, key) for record in history])):
            curves.plot(updates, values, label=label, marker=marker)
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
    if any(map(math.isfinite, values := [record.metric for record in history])):
        judged = curves.twinx()  # decibels would flatten the losses
        judged.plot(updates, values, marker=marker, color="C2")
        judged.set_ylabel("metric", color="C2")
    return figure
