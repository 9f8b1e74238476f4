"""specs/contrast_norm.yaml, simplified and scheduled by hand in Halide.

The pyramid and its centre-surround filters are computed once, blurs are separable, the exponential of two
logarithms is a division, and `result` is computed only at the steps that reach the output. Each level of each
step is one parallel pass over strips of rows, with a sliding window of blurred rows. The size is compiled in.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path

import halide as hl
import numpy as np

from napc.bench.timing import Contender
from napc.bench.workload import Floats, Problem
from napc.spec.network import Pair
from napc_runtime import toolchain

LEVELS, FLOOR, TINY = 5, hl.f32(0.22), hl.f32(1e-30)
STRIP_ROWS = 64
PARALLEL_CELLS = 10_000  # a smaller level is done before a second thread wakes
LANES = hl.get_host_target().natural_vector_size(hl.Float(32))
ENTRY = Path(__file__).with_name("halide_entry.c")

x, y, strip = hl.Var("x"), hl.Var("y"), hl.Var("strip")
Taps = Callable[[Callable[[int], hl.Expr]], hl.Expr]


def binomial3(at: Callable[[int], hl.Expr]) -> hl.Expr:
    return (at(-1) + at(1)) * 0.25 + at(0) * 0.5


def binomial5(at: Callable[[int], hl.Expr]) -> hl.Expr:
    return (at(-2) + at(2)) * 0.0625 + (at(-1) + at(1)) * 0.25 + at(0) * 0.375


def func(value: hl.Expr | tuple[hl.Expr, ...]) -> hl.Func:
    f = hl.Func()
    f[x, y] = value
    return f


@dataclass(frozen=True)
class Level:
    """What is done at one resolution, with its schedule. A level is at least a vector wide and two rows high."""

    height: int
    width: int

    def mean(self, f: Callable[[hl.Expr, hl.Expr], hl.Expr]) -> hl.Expr:
        """Of 2 by 2 of this level's cells, at a cell of the next."""
        right = 2 * x + 1 if self.width % 2 == 0 else hl.min(2 * x + 1, self.width - 1)
        lower = hl.min(2 * y + 1, self.height - 1)
        return (f(2 * x, 2 * y) + f(2 * x, lower) + f(right, 2 * y) + f(right, lower)) * 0.25

    def stored(self, out: hl.Func) -> hl.Func:
        parallel = self.height * self.width >= PARALLEL_CELLS
        strips = 2 * -(-self.height // (2 * STRIP_ROWS)) if parallel else 1
        out.compute_root().bound(x, 0, self.width).bound(y, 0, self.height)
        out.split(y, strip, y, -(-self.height // strips), hl.TailStrategy.GuardWithIf).vectorize(x, LANES)
        return out.parallel(strip) if parallel else out

    def blurred(self, source: hl.Func, taps: Taps, out: hl.Func) -> hl.Expr:
        """A separable filter with the `symmetric` border, computed as `out` sweeps down a strip."""
        mirrored = hl.select(y < 0, -1 - y, y >= self.height, 2 * self.height - 1 - y, y)
        inside = hl.RDom([(0, self.width)])
        row = func(hl.undef(hl.Float(32)))
        row[inside.x, y] = source[inside.x, hl.clamp(mirrored, 0, self.height - 1)]
        for distance in range(2):
            row[-1 - distance, y] = row[distance, y]
            row[self.width + distance, y] = row[self.width - 1 - distance, y]
        across = func(taps(lambda u: row[x + u, y]))
        across.store_at(out, strip).compute_at(out, y).fold_storage(y, 8).vectorize(x, LANES)
        across.store_in(hl.MemoryType.Stack).align_storage(x, LANES)
        row.compute_at(across, y).store_in(hl.MemoryType.Stack).update(0).vectorize(inside.x, LANES)
        for edge in range(1, row.num_update_definitions()):
            row.update(edge).unscheduled()
        return taps(lambda v: across[x, y + v])


def pipeline(image: hl.ImageParam, size: Pair, steps: int) -> hl.Func:
    levels = [Level(-(-size[0] // 2**i), -(-size[1] // 2**i)) for i in range(LEVELS)]
    images = [func(image[x, y])]
    for finer, level in pairwise(levels):
        images.append(level.stored(func(finer.mean(lambda u, v: images[-1][u, v]))))
    centres = [hl.Func() for _ in levels]
    for level, picture, centre in zip(levels, images, centres, strict=True):
        centre[x, y] = level.blurred(picture, binomial3, centre) - level.blurred(picture, binomial5, centre)
        level.stored(centre)

    def drive(i: int) -> tuple[hl.Expr, hl.Expr]:
        return hl.max(centres[i][x, y], 0), hl.max(-centres[i][x, y], 0)

    # A level's state is its smoothed energy, and the bright and dark activities of the next step.
    states = [func((hl.f32(0), *drive(i))) for i in range(LEVELS)]
    results = [func(hl.f32(0)) for _ in levels]
    for _ in range(steps):
        for i, level in enumerate(levels):
            old, new = states[i], hl.Func()
            bright, dark = old[x, y][1], old[x, y][2]
            smoothed = level.blurred(func(bright * bright + dark * dark), binomial5, new) + FLOOR
            coarser_result = hl.f32(0)
            if i > 0:
                smoothed += levels[i - 1].mean(lambda u, v, finer=states[i - 1]: finer[u, v][0]) * 0.5
            if i + 1 < LEVELS:
                smoothed += states[i + 1][x // 2, y // 2][0] * 0.5
                coarser_result = results[i + 1][x // 2, y // 2]
            bright, dark, gain = hl.max(bright, TINY), hl.max(dark, TINY), 1 / smoothed
            new[x, y] = (smoothed, drive(i)[0] + bright * gain, drive(i)[1] + dark * gain)
            states[i] = level.stored(new)
            results[i] = level.stored(func((bright - dark) / new[x, y][0] + coarser_result * 0.5))
    return results[0]


def build(size: Pair, steps: int) -> Path:
    """The shared library, from the cache if it has been compiled before."""
    target = hl.get_host_target().with_feature(hl.TargetFeature.NoAsserts)

    def produce(library: Path) -> None:
        image, stem = hl.ImageParam(hl.Float(32), 2), library.with_name("contrast_norm")
        pipeline(image, size, steps).compile_to_file(str(stem), [image], "contrast_norm", target)
        words = ["-O2", "-shared", "-fPIC", "-pthread", f"-I{library.parent}", str(ENTRY), f"{stem}.o", f"-o{library}"]
        toolchain.run([*toolchain.compiler("c"), *words])

    sources = [file.read_text(encoding="utf-8") for file in (Path(__file__), ENTRY)]
    return toolchain.cached([*sources, version("halide"), str(target), str(size), str(steps)], ".so", produce)


def contender(problem: Problem, threads: int) -> Contender:
    run = ctypes.CDLL(build(problem.size, problem.steps)).run
    run.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_int)
    image = problem.inputs["image"]

    def call() -> Floats:
        result = np.empty_like(image)
        run(image.ctypes.data, result.ctypes.data, *problem.size, threads)
        return {"result": result}

    return Contender(call, call)
