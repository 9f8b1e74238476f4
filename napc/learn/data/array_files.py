"""Reads .npy, .npz and IDX files. What a header declares is checked against the memory before it is read."""

from __future__ import annotations

import gzip
import math
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napc.learn.data.memory import check_memory
from napc_runtime import ArgumentError

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAP_IT = "save it as .npy, which is mapped"


def read_array(path: str, name: str) -> NDArray[Any]:
    """`name` picks the array of an archive, unless the path ends in :KEY or there is only one."""
    try:
        with warnings.catch_warnings(action="ignore"):  # NumPy's, about a header that it had to mend
            if archive := re.fullmatch(r"(.*\.npz)(?::(.*))?", path, re.IGNORECASE):
                return _read_npz(archive[1], archive[2], name)
            if path.lower().endswith(".npy"):
                return np.lib.format.open_memmap(path, "r")
            return read_idx(Path(path))
    except Exception as error:  # the parsers and decompressors raise all kinds at a damaged file
        reason = getattr(error, "strerror", None) or str(error) or "it is damaged"
        raise ArgumentError(f"{path}: cannot be read: {reason}") from None


def _read_npz(path: str, key: str | None, name: str) -> NDArray[Any]:
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        key = key or (next(iter(members)) if len(members) == 1 else name)
        if key not in members:
            raise ValueError(f'it has no array "{key}"; write {path}:KEY with one of {list(members)}')
        check_memory(members[key].file_size, "it", _MAP_IT)
        with archive.open(members[key]) as file:
            return np.lib.format.read_array(file, allow_pickle=False)


def read_idx(path: Path) -> NDArray[Any]:
    """MNIST's format, plain or gzipped."""
    with path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES:
            raise ValueError("it is not a picture, a .npy or .npz file, or IDX")
        kind, shape = np.dtype(_IDX_TYPES[magic[2]]), np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
        size = kind.itemsize * math.prod(shape)
        check_memory(size, "it", _MAP_IT)
        content = file.read(size + 1)  # to the end, where gzip checks its sum
    if len(content) != size:
        raise ValueError(f"its header declares the shape {shape}, which its length does not fit")
    return np.frombuffer(content, kind).reshape(shape)
