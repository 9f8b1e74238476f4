"""What a command prints reaches the terminal as text, whatever the names of the user's files hold."""

from __future__ import annotations

import io
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TextIO, cast

if TYPE_CHECKING:
    from rich.console import Console

# Control characters, and those that break a line or reorder it; the tab and the line feed apart.
_STEERING = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def one_line(message: object) -> str:
    """For a message that holds a file's name, in which even a line feed is part of the name."""
    return _escaped(str(message)).replace("\n", r"\n")


def print_table(title: str | None, alignments: str, rows: Sequence[Sequence[str]]) -> None:
    """`alignments` has a < or a > for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"\n{title}" if title else "")
    for row in rows:
        cells = (f"{cell:{side}{width}}" for cell, side, width in zip(row, alignments, widths, strict=True))
        print(f"  {'  '.join(cells)}".rstrip())


@contextmanager
def plain_output() -> Iterator[None]:
    """Control characters are printed as escapes, and each warning once, in one line."""
    shown: set[str] = set()

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        line = one_line(message)
        if line not in shown:
            shown.add(line)
            # A spec's warnings begin with their place.
            print(line if "warning: " in line else f"warning: {line}", file=sys.stderr)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name need not fit the terminal's encoding
    out, err = (cast(TextIO, _Escaping(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err), warnings.catch_warnings():
        warnings.showwarning = show_warning
        warnings.simplefilter("always", UserWarning, append=True)
        warnings.filterwarnings("ignore", module=r"PIL\.")  # they concern metadata, and name no file
        yield


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    """A function that counts one of `total`. A terminal shows a bar if there are several."""
    if total < 2 or not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.progress import Progress

    with Progress(console=_console(sys.stderr), transient=True) as bar:
        task = bar.add_task(title, total=total)
        yield lambda: bar.advance(task)


def showing_builds() -> AbstractContextManager[None]:
    """Within this, a terminal shows a spinner while a kernel build takes long."""
    from napc_runtime.toolchain import showing_slow_builds

    if not (terminal := sys.stderr).isatty():
        return nullcontext()
    return showing_slow_builds(lambda: _console(terminal).status("Building kernels, which the cache will keep"))


@lru_cache(1)
def _console(terminal: TextIO) -> Console:
    """One for the bar and the spinner, which can then share the terminal."""
    from rich.console import Console

    return Console(file=terminal, soft_wrap=True)


class _Escaping:
    def __init__(self, stream: TextIO | None) -> None:
        # Rich writes to the stream of this name, so its colours and progress bars pass.
        self.rich_proxied_file = stream or io.StringIO()

    def write(self, text: str) -> int:
        self.rich_proxied_file.write(_escaped(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rich_proxied_file, name)


def _escaped(text: str) -> str:
    return _STEERING.sub(lambda match: ascii(match[0])[1:-1], text)
