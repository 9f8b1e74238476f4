"""What `napc run` does with still pictures, of one page or several."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from napc.cli.faults import noting, report, warn_of_nans
from napc.cli.inputs import Arrays, Compute, open_inputs, read_inputs
from napc.cli.jobs import Job
from napc.images import Encoding, Picture, Resolution, write_picture, writing_pages
from napc_runtime import ArgumentError, Net

_MAX_IN_FLIGHT = 8  # pictures in memory at once
_MAX_PIXELS_IN_FLIGHT = 40_000_000  # so that a folder of large pictures needs the memory of one
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Stills:
    net: Net
    compute: Compute
    encoding: Encoding
    advance: Callable[[], None]  # called for each page

    def process(self, job: Job) -> list[str]:
        """Returns the faults. A bad page costs its own files, or the whole of one that holds all pages."""
        faults: list[str] = []
        place = job.place or self.net.name
        by_page: list[dict[tuple[str, int], Path]] = [{} for _ in range(job.extent.pages)]
        for (output, frame, page), path in job.results.items():
            by_page[page][output, frame] = path
        with noting(faults, place), open_inputs(job) as pictures, ExitStack() as stack:
            if len(by_page) > 1 and by_page[0] == by_page[1]:  # the pages share their files
                files = {path: stack.enter_context(writing_pages(path, self.encoding)) for path in by_page[0].values()}
                for page, paths in enumerate(by_page):
                    self._process_page(pictures, page, paths, lambda path, *drawn: files[path](*drawn))
            else:
                for page, paths in enumerate(by_page):
                    with noting(faults, place):
                        self._process_page(pictures, page, paths, partial(write_picture, encoding=self.encoding))
        return faults

    def _process_page(
        self,
        pictures: Mapping[str, Picture],
        page: int,
        paths: Mapping[tuple[str, int], Path],
        write: Callable[..., None],
    ) -> None:
        self.advance()
        arrays, finest_dpi = read_inputs(self.net, pictures, page)
        try:
            results = self.compute(arrays)
        except ArgumentError as error:
            place = ", ".join(picture.place(page) for picture in pictures.values()) or self.net.name
            raise ArgumentError(f"{place}: {error}") from None
        arrays.clear()  # makes room for the encoder
        for (name, frame), path in paths.items():
            described = self.net.outputs[name]
            planes = results[name].reshape(-1, *results[name].shape[-3:])[frame]
            write(path, planes, described["range"], _coarser(finest_dpi, described["scale"]))
            warn_of_nans(planes, path)


def _coarser(dpi: Resolution | None, scale: int | None) -> Resolution | None:
    return (dpi[0] / scale, dpi[1] / scale) if dpi and scale else None


def process_all(stills: Stills, jobs: Sequence[Job]) -> int:
    """Returns how many failed. Decoding and encoding take longer than most networks, so threads share them.
    The main thread makes all calls, which keeps one working memory and lets Ctrl-C end a call."""
    if len(jobs) < 2:
        return sum(report(stills.process(job)) for job in jobs)
    from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
    from queue import SimpleQueue
    from threading import Event

    requests: SimpleQueue[tuple[Arrays, Future[Arrays]] | None] = SimpleQueue()  # None: a job is done
    stopped, failed = Event(), 0

    def ask(arrays: Arrays) -> Arrays:
        answer = Future[Arrays]()
        requests.put((arrays, answer))
        while not wait([answer], _POLL_SECONDS).done:
            if stopped.is_set():
                raise CancelledError
        return answer.result()

    def serve() -> None:
        if request := requests.get():
            arrays, answer = request
            try:
                answer.set_result(stills.compute(arrays))
            except (ArgumentError, MemoryError) as error:
                answer.set_exception(error)

    fitting = _MAX_PIXELS_IN_FLIGHT // max(1, *(job.extent.pixels for job in jobs))
    with ThreadPoolExecutor(min(stills.net.threads, _MAX_IN_FLIGHT, max(fitting, 1))) as workers:
        try:
            futures = [workers.submit(replace(stills, compute=ask).process, job) for job in jobs]
            for future in futures:
                future.add_done_callback(lambda _: requests.put(None))
                while not future.done():
                    serve()
                failed += report(future.result())
        finally:
            stopped.set()
            workers.shutdown(cancel_futures=True)
    return failed
