"""Writes a command's layout file, and replaces none that a user made or edited."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from napc.bundle.layout_file import TARGETS
from napc.schedule.layout import Layout
from napc.spec import Network
from napc.tuning.layout_text import layout_text
from napc_runtime import ArgumentError
from napc_runtime.files import check_replaceable, is_sealed, sealed, write_file


@dataclass(frozen=True)
class LayoutWriter:
    """Making one checks the destination, so that no work is wasted."""

    path: Path
    spec: Path
    overwrite: bool
    mark: str  # in the first line of the files that this command writes
    option: str  # that names the file

    def __post_init__(self) -> None:
        self._check()

    def _check(self) -> None:
        path, option = self.path, self.option
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)) or path.is_dir():
            raise ArgumentError(f"cannot write {path}; give {option} a file in a folder that exists and is writable")
        if path.exists() and path.samefile(self.spec):
            raise ArgumentError(f"{path} is the spec itself; give {option} another file")
        try:
            check_replaceable(path, partial(is_sealed, mark=self.mark), self.overwrite)
        except ArgumentError as error:
            raise ArgumentError(str(error).replace("another -o", f"another {option}")) from None

    def text(self, network: Network, layout: Layout, target: str, heading: Iterable[str]) -> str:
        targets = [each for each in TARGETS if each == target or each in network.layout]
        return layout_text(layout, targets, [self.mark, *heading])

    def write(self, text: str) -> None:
        self._check()
        write_file(self.path, sealed(self.path.name, text, self.mark))
