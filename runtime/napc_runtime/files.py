"""Writes files whole or not at all, and keeps a command from replacing one that napc did not write."""

from __future__ import annotations

import os
import re
import stat
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from napc_runtime.errors import ArgumentError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which then takes the place and the permissions of `path`. Every write goes through this.

    A link is followed. A folder, a pipe or a device is refused, and any `OSError` becomes an `ArgumentError`.
    """
    earlier = _regular_file(path)
    place = Path(os.path.realpath(path))
    partial = place.parent / f".napc-{os.urandom(8).hex()}.partial"
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("x+b") as file:
                if earlier:
                    partial.chmod(earlier.st_mode)
                yield file
            partial.replace(place)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise _cannot_write(path, error) from None


def write_files(contents: Mapping[Path, bytes]) -> None:
    """For files that belong together, or cannot be made again: all are on the disk before an earlier one goes."""
    with ExitStack() as stack:
        for path, content in contents.items():
            file = stack.enter_context(replacing(path))
            file.write(content)
            file.flush()
            os.fsync(file.fileno())


def write_file(path: Path, content: bytes) -> None:
    write_files({path: content})


def check_replaceable(path: Path, is_own: Callable[[Path], bool] | None = None, overwrite: bool = False) -> None:
    """Raises unless a command may write `path`. Call it before the work.

    An empty file may be replaced, as may one in which `is_own` finds napc's mark, unless it is write-protected.
    """
    earlier = _regular_file(path)
    if not earlier or not earlier.st_size or overwrite:
        return
    if not earlier.st_mode & stat.S_IWUSR:
        cause = "is write-protected"
    elif is_own is None:
        cause = "exists"
    elif _has_mark(Path(os.path.realpath(path)), is_own):
        return
    else:
        cause = "is not a file that napc wrote, or has been edited"
    raise ArgumentError(f"{path} {cause}; pass --overwrite to replace it, or another -o")


def sealed(name: str, text: str, mark: str) -> bytes:
    """For a text whose first line holds `mark`: adds a checksum, which an edited or renamed file no longer fits."""
    checksum = zlib.crc32(os.fsencode(name) + text.encode())
    return text.replace(mark, f"{mark} Checksum {checksum:08x}.", 1).encode()


def is_sealed(path: Path, mark: str) -> bool:
    """Whether the file is as `sealed` made it, whatever became of its line ends."""
    with path.open("rb") as file:
        if f"{mark} Checksum ".encode() not in file.readline(len(mark) + 1000):
            return False
    content = path.read_bytes().replace(b"\r\n", b"\n")
    text = re.sub(r" Checksum \w{8}\.", "", content.decode(errors="replace"), count=1)
    return content == sealed(path.name, text, mark)


def _has_mark(path: Path, is_own: Callable[[Path], bool]) -> bool:
    try:
        return is_own(path)
    except Exception:  # a parser may raise anything at another program's file
        return False


def _regular_file(path: Path) -> os.stat_result | None:
    """The status of the file that a write would replace, if there is one."""
    try:
        status = Path(os.path.realpath(path)).stat()  # new/../a.png is a.png once new/ is made
    except FileNotFoundError:
        return None
    except OSError as error:
        raise _cannot_write(path, error) from None
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe, a socket or a device"
        raise ArgumentError(f"cannot write {path}: it is {kind}; name an ordinary file")
    return status


def _cannot_write(path: Path, error: OSError) -> ArgumentError:
    return ArgumentError(f"cannot write {path}: {error.strerror or error}")  # its own text names the partial file
