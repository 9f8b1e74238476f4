"""Writes a file whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from napc_runtime.errors import ArgumentError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which then takes the place and the permissions of `path`."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".napc-{os.urandom(8).hex()}.partial")
    try:
        with partial.open("w+b") as file:
            if path.is_file():
                partial.chmod(path.stat().st_mode)
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_file(path: Path, content: bytes) -> None:
    """For what cannot be made again: it is on the disk before the earlier file goes."""
    try:
        with replacing(path) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None
