"""Builds C and C++ with the system's compiler, and caches the results on disk.

Slow modules are imported where they are used, so that a warm start does not pay for them.
"""

import ctypes
import functools
import hashlib
import os
import re
import shlex
import stat
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

from napc_runtime.errors import BackendError

Language = Literal["c", "c++"]

C_FLAGS = ("-O2", "-march=native", "-ffp-contract=fast", "-fno-math-errno")
_LONG_SOURCE = 150_000  # characters
# These drop the handling of NaN, and loading such a library changes the whole process's arithmetic.
_FAST_MATH = {"-Ofast", "-ffast-math", "-ffinite-math-only", "-funsafe-math-optimizations"}


def build(source: str, *, language: Language = "c", flags: Iterable[str] = ()) -> ctypes.CDLL:
    """Load `source` as a shared library, compiling it unless the cache has it."""
    command, options = compiler(language), list(flags)
    if language == "c":
        options = [*C_FLAGS, *options, *_words("NAPC_CFLAGS")]
        if len(source) > _LONG_SOURCE and "gcc" in Path(command[-1]).resolve().name:
            options.insert(0, "-flto=auto")  # which spreads the functions over the cores
    if unsafe := _FAST_MATH.intersection(command + options):
        raise BackendError(f"{min(unsafe)} changes what the kernels compute; remove it from NAPC_CFLAGS or CC")

    def produce(library: Path) -> None:
        file = library.with_name("source.c" if language == "c" else "source.cpp")
        file.write_text(source, encoding="utf-8")
        run([*command, "-shared", "-fPIC", str(file), "-o", str(library), *options, "-lm"])

    path = cached([source, language, *map(_stamp, command), *options, _processor()], ".so", produce)
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BackendError(f"cannot load {error}; NAPC_CACHE_DIR must allow execution") from None


def compiler(language: Language) -> list[str]:
    """The words that start the compiler: CC or CXX, else the system's own."""
    import shutil

    variable, default, package = ("CC", "cc", "gcc") if language == "c" else ("CXX", "c++", "g++")
    value = os.environ.get(variable, "").strip() or default
    words = [value] if shutil.which(value) else _words(variable) or [default]
    if not shutil.which(words[0]):
        raise BackendError(
            f'this backend needs a {language.upper()} compiler, and "{words[0]}" was not found; install one '
            f"(apt install {package}, or xcode-select --install) or name yours in {variable}"
        )
    return [shutil.which(word) or word for word in words]


def run(command: list[str]) -> str:
    """What a build tool prints; its failure is a BackendError."""
    import subprocess

    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BackendError(f"cannot start {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise BackendError(f"{shlex.join(command)} failed ({done.returncode}):\n{done.stderr[:4000]}")
    return done.stdout


def cached(key_parts: Iterable[str], suffix: str, produce: Callable[[Path], object]) -> Path:
    """The cached file for a key. On a miss, `produce(path)` writes it at `path`, in a scratch folder.

    A file is named after its checksum and arrives by one rename. So a damaged file is never returned,
    and processes need no lock that a killed one could leave behind.
    """
    folder = cache_directory() / hashlib.sha256(ascii([*key_parts, suffix]).encode()).hexdigest()[:32]

    def proper_name(file: Path) -> Path:
        return folder / f"{zlib.crc32(file.read_bytes()):08x}{suffix}"

    try:
        for file in folder.glob("?" * 8 + suffix):
            if file == proper_name(file):
                return file
        import tempfile

        folder.mkdir(0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", dir=folder) as scratch:
            file = Path(scratch, f"result{suffix}")
            produce(file)
            return file.replace(proper_name(file))
    except OSError as error:
        raise BackendError(f"cannot use the cache: {error}; set NAPC_CACHE_DIR to a writable folder") from None


def cache_directory() -> Path:
    """NAPC_CACHE_DIR, else the user's cache folder, else (with a read-only home) a temporary one."""
    if chosen := os.environ.get("NAPC_CACHE_DIR"):
        return _private(Path(chosen).expanduser())
    import platformdirs

    try:
        if os.access(folder := _private(platformdirs.user_cache_path("napc")), os.W_OK):
            return folder
    except BackendError:
        pass
    import tempfile

    return _private(Path(tempfile.gettempdir(), f"napc-{os.getuid()}"))


def _private(folder: Path) -> Path:
    """Make the folder, and refuse it if another user could plant a library in it or swap it."""
    fix = "set NAPC_CACHE_DIR to a folder of your own, with mode 700"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise BackendError(f"cannot make the cache folder {folder}: {error.strerror}; {fix}") from None
    folder = folder.resolve()
    status = folder.stat()
    modes = (parent.stat().st_mode for parent in folder.parents)
    swappable = any(mode & stat.S_IWOTH and not mode & stat.S_ISVTX for mode in modes)
    if swappable or status.st_uid not in (0, os.getuid()) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise BackendError(f"other users can change the cache folder {folder}, which holds code; {fix}")
    return folder


def _words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise BackendError(f"cannot read {variable}: {error}") from None


def _stamp(word: str) -> str:
    """A word of the compiler's command. A program's size and date stand in for `--version`."""
    if not (path := Path(word)).is_file():
        return word
    return f"{word} {path.resolve()} {path.stat().st_size} {path.stat().st_mtime_ns}"


@functools.cache
def _processor() -> str:
    """What -march=native depends on. Without /proc, machines that share a cache differ by their names."""
    try:
        with Path("/proc/cpuinfo").open() as file:
            first = file.read(8192).split("\n\n")[0]
    except OSError:
        return str(os.uname())
    return str([os.uname().machine, *re.findall(r"(?mi)^(?:model|cpu [fip]|flags|features|isa).*", first)])
