"""Where the parts run: a copy of the checkout in which napc can be imported, and a folder for what they leave."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
_SOURCES = ("napc", "runtime", "specs", "templates")


@dataclass(frozen=True)
class Suite:
    copy: Path  # of the checkout
    results: Path  # all that goes into the archive
    backend: str
    jobs: int

    @property
    def site(self) -> Path:
        """Where the wheels are unpacked."""
        return self.copy / "site"

    def execute(self, name: str, command: Sequence[object], seconds: float) -> int | None:
        """The exit status, or None if time ran out. The output is added to NAME.log."""
        paths = [str(self.copy), str(self.site), os.environ.get("PYTHONPATH")]
        environment = {
            "NAPC_CACHE_DIR": str(ROOT / "build" / "gpu-cache"),
            **os.environ,
            "NAPC_TEST_GPU_BACKEND": self.backend,
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
        }
        with self.log(name).open("a") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=self.copy,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            # Its workers and compilers too, or they would disturb the parts that follow.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def module(self, name: str, *words: object) -> list[object]:
        """The command for a module of this package."""
        return [sys.executable, "-m", f"benchmarks.gpu.{name}", f"--backend={self.backend}", *words]

    def log(self, name: str) -> Path:
        return self.results / f"{name}.log"

    def last_lines(self, name: str, count: int) -> str:
        return "\n".join(self.log(name).read_text(errors="replace").strip().splitlines()[-count:])


def project() -> dict[str, Any]:
    return tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))


def copy_checkout(copy: Path) -> None:
    """With each package also where an installation would put it, which is what makes it importable."""
    packages = project()["tool"]["setuptools"]["package-dir"]
    places = {folder: folder for folder in (*_SOURCES, "tests", "benchmarks", "examples")}
    places |= {name.replace(".", "/"): folder for name, folder in packages.items()}
    for place, folder in places.items():
        shutil.copytree(ROOT / folder, copy / place, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", copy)


def source_checksum(copy: Path) -> str:
    """Tells calls with different code apart, where there is no git to ask."""
    files = sorted(path for folder in _SOURCES for path in (copy / folder).rglob("*") if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:8]
