"""Downloads the packages that napc needs and the GPU's machine lacks: python -m benchmarks.gpu.wheels"""

from __future__ import annotations

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu.suite import ROOT, project

FOLDER = ROOT / "build" / "wheels"
_INSTALLED = Path(__file__).with_name("installed.txt")
_GLIBC = range(17, 40)  # pip takes a wheel only for a version that is named
_OPTIONAL = {
    "torch": "no PyTorch peers",
    "jax": "no JAX peers",
    "skimage": "no photograph",
    "xdist": "the tests run one at a time",
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.wheels", description=__doc__.partition(":")[0] + ".")
    add = parser.add_argument
    add("--installed", type=Path, default=_INSTALLED, metavar="FILE", help="what `pip freeze` prints on that machine")
    add("--python", default="3.12", metavar="VERSION", help="that machine's (default %(default)s)")
    add("--without", action="append", default=[], metavar="NAME", help="leave this package out; repeatable")
    add("--out", type=Path, default=FOLDER, metavar="DIR", help="other versions of these packages are removed from it")
    options = parser.parse_args(arguments)
    try:
        lines = options.installed.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.installed}: {error}")
    there = {_name(line) for line in (*lines, *options.without)}
    wanted = [requirement for requirement in _requirements() if _name(requirement) not in there]
    if not wanted:
        print("That machine lacks nothing.")
        return 0

    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += [f"--python-version={options.python}", "--platform=manylinux2014_x86_64"]
    command += [f"--platform=manylinux_2_{minor}_x86_64" for minor in _GLIBC]
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        if status := subprocess.run([*command, f"--dest={folder}", *wanted], check=False).returncode:
            return status
        fetched = {_wheel_name(wheel): wheel for wheel in Path(folder).glob("*.whl")}
        for old in options.out.glob("*.whl"):
            if _wheel_name(old) in (*fetched, *map(_name, options.without)):
                old.unlink()
        for name in set(fetched) - there:
            shutil.move(fetched[name], options.out)
    sizes = {wheel.name: wheel.stat().st_size / 2**20 for wheel in sorted(options.out.glob("*.whl"))}
    for name, size in {**sizes, f"in all, in {options.out}": sum(sizes.values())}.items():
        print(f"{size:6.1f} MiB  {name}")
    return 0


def not_installed(folder: Path) -> list[Path]:
    """The wheels of packages that this Python lacks."""
    installed = _installed(sys.path)
    return [wheel for wheel in sorted(folder.glob("*.whl")) if _wheel_name(wheel) not in installed]


def unpacking(wheels: Sequence[Path], site: Path) -> list[object]:
    """The command, which needs no network and changes nothing outside `site`."""
    options = "--quiet", "--no-index", "--no-deps", "--no-cache-dir", "--disable-pip-version-check"
    return [sys.executable, "-m", "pip", "install", *options, f"--target={site}", *wheels]


def lacking(site: Path, rehearse: bool) -> Iterator[str]:
    installed = _installed([str(site), *sys.path])
    needed = [requirement for requirement in _requirements() if _name(requirement) not in installed]
    if not (rehearse or find_spec("cupy")):
        needed += project()["project"]["optional-dependencies"]["cuda13"]
    if needed:
        yield f"{' '.join(map(repr, needed))}; install them, or bring them with python -m benchmarks.gpu.wheels"
    yield from (f"{module}, so {effect}" for module, effect in _OPTIONAL.items() if not find_spec(module))


def _requirements() -> list[str]:
    return [*project()["project"]["dependencies"], "pytest", "hypothesis"]


def _installed(path: list[str]) -> set[str]:
    return {_name(distribution.name or "") for distribution in metadata.distributions(path=path)}


def _name(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement.strip())[0]).lower()


def _wheel_name(wheel: Path) -> str:
    return _name(wheel.name.partition("-")[0])


if __name__ == "__main__":
    sys.exit(main())
