"""The training loop: updates, validations, checkpoints, and the reasons to stop."""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from napc.learn.config import Recipe
from napc.learn.data.batch import Batch
from napc.learn.data.feed import Data, Draw
from napc.learn.files import Files
from napc.learn.optimization.constraints import Constraints
from napc.learn.optimization.metrics import METRICS
from napc.learn.optimization.objective import Call, Objective
from napc.learn.optimization.optimizers import OPTIMIZERS, rate_at
from napc.learn.progress import Display
from napc.learn.ranks import Ranks, to_host
from napc.learn.rollouts import Rollouts
from napc.learn.rules.unsupervised import Unsupervised
from napc.learn.state import Record, State, write_checkpoint
from napc_runtime import ArgumentError, BackendError, NapcError, Net

Stop = Literal["updates", "minutes", "patience", "data", "interrupted", "failed"]

_VALIDATION_SPACING = 40  # examples trained on for each one validated, which keeps validating to a few percent
_FEWEST_BETWEEN, _FEWEST_RECORDS = 50, 10
_CLIPPED_AT, _NORM_KEPT = 2, 0.95  # times the usual norm; the share of it that an update keeps
_ROUNDING = 1e-9  # 1 / 49 * 49 is less than 1
_SAME_LOSS = 1e-3  # a relative difference that other backends and threads stay well within


@dataclass(frozen=True)
class Result:
    net: Net  # with the best weights
    best: Record
    history: tuple[Record, ...]
    step_losses: NDArray[np.float64]  # of the best weights, for up to twice the trained steps
    stopped: Stop


class TrainingError(NapcError, ArithmeticError):
    """Training met a NaN or an infinity. `result` holds the last good weights, unless the first update failed."""

    result: Result | None = None


@dataclass
class Loop:
    net: Net
    recipe: Recipe
    data: Data
    rollouts: Rollouts
    objective: Objective
    constraints: Constraints
    metric: Callable[[Net], float] | None
    ranks: Ranks
    files: Files | None  # on rank 0
    display: Display
    state: State
    rule: Unsupervised | None  # in place of the objective's gradient
    written: int | None = None  # the record whose weights, or better ones, are in the weights file

    def run(self) -> Result:
        state, recipe = self.state, self.recipe
        started: float | None = None  # the clock runs from the first gradient, when the kernels have been built
        saved_at, every = -math.inf, self._validate_every()
        good, seen = copy(state), self.data.validation
        with (
            _held_signals() as signals,
            np.errstate(all="ignore"),  # a NaN is reported below, with its cause
            threadpool_limits(None if self.rule else 1, "blas"),  # its idle threads would spin on the kernels' cores
        ):
            course = repr((recipe.rate, recipe.clip, recipe.updates, recipe.minutes))
            if state.history:
                self._resume(course)
            else:
                self._record()
            state.course = course
            while True:
                seconds = state.seconds if started is None else time.monotonic() - started
                state.seconds, interrupted = self.ranks.largest(seconds, len(signals))
                stop = "interrupted" if interrupted else self._limit_reached()
                if stop or (rollout := self.rollouts.next(state, self._scheduled())) is None:
                    if not interrupted:
                        self._record_last()
                    self._save()
                    return self._finish(stop or "data", seen)
                draw = rollout.draw
                if draw.batch.length:  # of a caller's batches, nothing is known sooner
                    self.data = self.data._replace(has_sequences=True)
                loss, gradient, last = self._gradient(draw.batch, rollout.call)
                started = time.monotonic() - state.seconds if started is None else started
                self.constraints.adjust(gradient, state.parameters)
                loss, norm = float(loss), math.sqrt((gradient * gradient).sum())
                if not math.isfinite(loss + norm):
                    raise self._failure(draw.batch, good, seen)
                # Here, and not after the move, so that a checkpoint holds parameters that are known to work.
                if state.seconds - saved_at >= recipe.checkpoint_every:
                    self._save()
                    saved_at = state.seconds
                good, seen = copy(state), self.data.validation or [draw.batch]
                state.carried = rollout.carry(last)
                self._move(gradient, norm, loss, draw)
                self.display.advanced(state, loss, max(self._scheduled(), self._time_used()))
                if state.update % every == 0:
                    self._record()

    def _resume(self, course: str) -> None:
        """An interrupted run's last weights may be its best. They stay in their file until there is a new best; if
        the run will not repeat what the interrupted one would have done, they also enter its history."""
        self._check_resumed()
        self.written = self.state.best
        if course != self.state.course:
            self._record_last()

    def _check_resumed(self) -> None:
        """Later validations are compared with the stored best, so they have to measure the same thing."""
        if not self.data.validation:
            return
        state = self.state
        stored, first = (state.history[n].validation_loss for n in (state.best, 0))
        found = self.objective.scores(self.data.validation, state.best_parameters).loss
        if abs(found - stored) > _SAME_LOSS * (abs(stored) + _SAME_LOSS * abs(first)):
            raise ArgumentError(
                f"cannot resume: the best weights had a validation loss of {stored:.4g} and now have {found:.4g}, so "
                "the spec, its constants or the data have changed; restore them, or start a new run with --weights"
            )

    def _gradient(self, batch: Batch, call: Call) -> tuple[Any, Any, Mapping[str, Any]]:
        if self.rule is None:
            return self.objective.gradient(batch, call, self.state.parameters)
        loss, descent = self.rule.descent(self._stage()[0], batch, call, self.state.parameters, self._rate())
        return loss, self.objective.xp.asarray(descent), {}

    def _move(self, gradient: Any, norm: float, loss: float, draw: Draw) -> None:
        state, recipe = self.state, self.recipe
        limit = _CLIPPED_AT * state.usual_norm if recipe.clip is None else recipe.clip
        if 0 < limit < norm:
            gradient *= limit / norm
            norm = limit
        state.usual_norm = _NORM_KEPT * (state.usual_norm or norm) + (1 - _NORM_KEPT) * norm
        optimizer, split = OPTIMIZERS[recipe.optimizer], self.net.parameters.split
        move = optimizer.move(state.memory, gradient, recipe, self._rate(), state.update + 1, split)
        # A new vector, since the best and the last good parameters may be the old one.
        state.parameters = self.constraints.confine(state.parameters + move)
        state.update, state.examples, state.span = state.update + 1, state.examples + draw.examples, draw.span
        state.loss_sum += loss

    def _rate(self) -> float:
        return rate_at(self.recipe, self.state.update + 1, self._stage()[1])

    def _stage(self) -> tuple[int, float]:
        """Under a rule, each feature has a schedule of its own. Whose turn it is, and how much of that is over."""
        stages = len(self.rule.learners) if self.rule else 1
        over = self._scheduled() * stages
        stage = min(int(over + _ROUNDING), stages - 1)
        return stage, over - stage

    def _scheduled(self) -> float:
        """The part of the schedule that is over. It follows the clock only where there is nothing else to follow."""
        return min(self.state.update / self.recipe.updates, 1) if self.recipe.updates else self._time_used()

    def _time_used(self) -> float:
        return min(self.state.seconds / (60 * self.recipe.minutes), 1) if self.recipe.minutes else 0

    def _limit_reached(self) -> Stop | None:
        state, recipe = self.state, self.recipe
        if recipe.updates and state.update >= recipe.updates:
            return "updates"
        if recipe.patience and len(state.history) - 1 - state.best >= recipe.patience:
            return "patience"
        return "minutes" if self._time_used() == 1 else None

    def _validate_every(self) -> int:
        held_out = sum(batch.size for batch in self.data.validation)
        spaced = max(_VALIDATION_SPACING * held_out // self.data.batch, _FEWEST_BETWEEN)
        most = math.ceil(self.recipe.updates / _FEWEST_RECORDS) if self.recipe.updates else spaced
        return self.recipe.validate_every or min(spaced, most)

    def _record(self) -> None:
        """Validates, and keeps the parameters if they are the best. With nothing to judge by, the latest are."""
        state, scores = self.state, (math.nan,) * 3
        if self.data.validation:
            found = self.objective.scores(self.data.validation, state.parameters)
            scores = found.loss, float(found.step_losses[-1]), found.metric
        if self.metric is not None:
            self.net.parameters.vector[:] = to_host(state.parameters)
            scores = *scores[:2], self.ranks.from_first(float(self.metric(self.net)) if self.ranks.rank == 0 else 0)
        loss = state.loss_sum / (state.update - state.history[-1].update) if state.history else math.nan
        record = Record(state.update, state.examples, state.seconds, self._rate(), loss, *scores)
        state.history += (record,)
        state.loss_sum = 0
        unjudged = not (self.data.validation or self.metric)
        better = unjudged or self._badness(record) < self._badness(state.history[state.best])
        if better and np.isfinite(state.parameters).all():
            state.best, state.best_parameters = len(state.history) - 1, state.parameters
        self.display.recorded(state)

    def _badness(self, record: Record) -> tuple[float, ...]:
        """The metric, and for a tie the validation loss."""
        named = METRICS.get(self.recipe.metric) if self.metric is None else None
        metric = -record.metric if named and named.higher_is_better else record.metric
        return tuple(math.inf if math.isnan(value) else value for value in (metric, record.validation_loss))

    def _record_last(self) -> None:
        if self.state.history[-1].update < self.state.update:
            self._record()

    def _save(self) -> None:
        if self.files:
            write_checkpoint(self.files.checkpoint, self.state, self.net, self.recipe)
            if self.written != self.state.best:
                self.files.write_best(self.state, self.net, self.data.has_sequences)
                self.written = self.state.best
            self.files.write_log(self.state)

    def _finish(self, stop: Stop, batches: list[Batch]) -> Result:
        """An interruption's validation stays out of the checkpoint: a run that went on would not have made it."""
        state = self.state
        self._record_last()
        self.net.parameters.vector[:] = to_host(state.best_parameters)
        if self.files:
            self.files.write_best(state, self.net, self.data.has_sequences)
            self.files.write_log(state)
        if not self.data.validation:
            batches = self.ranks.from_first(batches)
        scored = batches and not self.rule
        step_losses = self.objective.step_losses(batches, state.best_parameters) if scored else np.empty(0)
        if self.files and batches:
            self.files.write_plot(state, step_losses, self.objective.steps(batches[0]))
        self.ranks.from_first(None)  # a rank that exits early would end rank 0 too
        return Result(self.net, state.history[state.best], state.history, step_losses, stop)

    def _failure(self, batch: Batch, good: State, seen: list[Batch]) -> TrainingError:
        state = self.state
        arrays = [(f'{role[:-1]} "{name}"', a) for role, named in batch._asdict().items() for name, a in named.items()]
        faulty = self.ranks.largest(*(not np.isfinite(array).all() for _, array in arrays))
        if any(faulty):
            cause = f"{arrays[faulty.index(True)][0]} holds a NaN or an infinity; repair the data"
        elif state.update:
            cause = "the loss or its gradient is not finite, so training has diverged; lower `rate`"
        else:
            cause = "the loss or its gradient is not finite at the starting weights; start from smaller ones"
        message = f"update {state.update + 1:,}: {cause}"
        if not state.update:
            return TrainingError(message)
        if any(faulty):
            self._save()
        else:
            self.state = good  # its optimizer has moved on, so the checkpoint stays as it is
        error = TrainingError(message + (f". The last good weights are in {self.files.weights}" if self.files else ""))
        error.result = self._finish("failed", seen)
        return error


@contextmanager
def _held_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C, SIGTERM and SIGHUP, so that the loop can stop between updates. A second one acts at once."""
    received: list[int] = []
    numbers = []
    if threading.current_thread() is threading.main_thread():
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # `napc train` and nohup ignore it, and go on
            numbers.append(signal.SIGHUP)

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)  # None is a handler that C installed

    def hold(number: int, frame: object) -> None:
        received.append(number)
        if number != signal.SIGHUP:  # a closing terminal sends one, and its shell another
            restore()

    handlers = {number: signal.signal(number, hold) for number in numbers}
    try:
        yield received
    except BackendError:
        if signal.SIGINT in received:  # the terminal has sent it to the C compiler too
            raise KeyboardInterrupt from None
        raise
    finally:
        restore()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if number in received:
            signal.raise_signal(number)
