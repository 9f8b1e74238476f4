"""Keeps generated plans on disk. For one picture, generating a plan takes about as long as running it."""

from __future__ import annotations

import hashlib
import json
import pickle
from functools import cache
from importlib.resources import files
from pathlib import Path

import numpy as np

from napc_runtime import BackendError
from napc_runtime.bundle import Bundle, Code
from napc_runtime.toolchain import cached


def with_cached_code(bundle: Bundle, origin: object) -> Bundle:
    """`origin` is all that the bundle's plans are generated from."""
    key = [hashlib.sha256(pickle.dumps(origin)).hexdigest(), _compiler_stamp()]

    @cache
    def code(target: str, name: str) -> Code:
        try:
            path = cached([*key, target, name], ".npz", lambda path: _write(path, bundle.code(target, name)))
        except BackendError:  # a read-only cache may still hold the built kernels
            return bundle.code(target, name)
        with np.load(path) as stored:
            tables = dict(stored)
        return Code(**json.loads(tables.pop("text").tobytes()), tables=tables)

    return bundle._replace(code=code)


def _write(path: Path, code: Code) -> None:
    text = json.dumps({"plan": code.plan, "files": code.files}).encode()
    np.savez(path, allow_pickle=False, text=np.frombuffer(text, np.uint8), **code.tables)


def _compiler_stamp() -> str:
    """Changes with any upgrade or edit of the compiler, its templates or the runtime."""
    folders = [Path(str(files(package))) for package in ("napc", "napc.templates", "napc_runtime")]
    sources = sorted(path for folder in folders for pattern in ("*.py", "*.j2") for path in folder.rglob(pattern))
    return repr([(str(path), (status := path.stat()).st_size, status.st_mtime_ns) for path in sources])
