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
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

from napc_runtime.errors import BackendError

Language = Literal["c", "c++"]

C_FLAGS = ("-O2", "-march=native", "-ffp-contract=fast", "-fno-math-errno")
# These follow CC's own words. A strict standard hides POSIX functions, and calling an undeclared one cuts its pointer.
_C_DIALECT = ("-std=gnu11", "-Werror=implicit-function-declaration")
# These drop the handling of NaN, and loading such a library changes the whole process's arithmetic.
_FAST_MATH = {"-Ofast", "-ffast-math", "-ffinite-math-only", "-funsafe-math-optimizations"}

_DEFAULT_CACHE_MB = 1000
_IN_USE_SECONDS = 60  # a process may have found such a file, and be about to load it
_ABANDONED_SECONDS = 24 * 3600  # no build takes this long
_SLOW_SECONDS = 2.0
_slow_build_displays: list[Callable[[], AbstractContextManager[object]]] = []


def build(source: str, *, language: Language = "c", flags: Iterable[str] = ()) -> ctypes.CDLL:
    """Load `source` as a shared library, compiling it unless the cache has it."""
    command, options = compiler(language), list(flags)
    if language == "c":
        options = [*C_FLAGS, *_C_DIALECT, *options, *_words("NAPC_CFLAGS")]
    if unsafe := _FAST_MATH.intersection(command + options):
        raise BackendError(f"{min(unsafe)} changes what the kernels compute; remove it from NAPC_CFLAGS or CC")

    def produce(library: Path) -> None:
        file = library.with_name("source.c" if language == "c" else "source.cpp")
        file.write_text(source, encoding="utf-8")
        run([*command, "-shared", "-fPIC", str(file), "-o", str(library), *options, "-lm"], library.parent)

    path = cached([source, language, *map(_stamp, command), *options, _processor()], ".so", produce)
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BackendError(f"cannot load {error}; NAPC_CACHE_DIR must allow execution") from None


@contextmanager
def showing_slow_builds(display: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """Within this, a build that passes two seconds enters `display()`, on another thread, and leaves it when done."""
    _slow_build_displays.append(display)
    try:
        yield
    finally:
        _slow_build_displays.remove(display)


@contextmanager
def _shown_if_slow() -> Iterator[None]:
    import threading

    if not _slow_build_displays:
        yield
        return
    display = _slow_build_displays[-1]
    with ExitStack() as shown:
        timer = threading.Timer(_SLOW_SECONDS, lambda: shown.enter_context(display()))
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()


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


def run(command: list[str], scratch: Path | None = None) -> str:
    """What a build tool prints; its failure is a BackendError. Its temporary files go into `scratch`."""
    import subprocess

    environment = None if scratch is None else os.environ | {"TMPDIR": str(scratch)}
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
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

    limit = _cache_limit()
    with suppress(OSError):  # not there yet, or read-only
        os.utime(folder)  # its date is that of its last use
    try:
        for file in folder.glob("?" * 8 + suffix):
            if file == proper_name(file):
                return file
        import tempfile

        _trim(folder.parent, limit)
        folder.mkdir(0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", dir=folder, ignore_cleanup_errors=True) as scratch:
            file = Path(scratch, f"result{suffix}")
            with _shown_if_slow():
                produce(file)
            return file.replace(proper_name(file))
    except OSError as error:
        raise BackendError(f"cannot use the cache: {error}; set NAPC_CACHE_DIR to a writable folder") from None


def _trim(cache: Path, limit: int) -> None:
    """Removes what killed builds left, and the least recently used results beyond `limit` bytes.

    NAPC_CACHE_DIR may hold a user's files too, so only names that `cached` gives are touched.
    """
    import shutil

    now, results = time.time(), []
    for folder in cache.glob("[0-9a-f]" * 32):
        with suppress(OSError):  # another process may be trimming too
            used, contents = folder.stat().st_mtime, list(folder.iterdir())
            for path in contents:
                if re.fullmatch(r"[0-9a-f]{8}\.\w+", path.name):
                    results.append((used, path.stat().st_size, path))
                elif re.fullmatch(r"tmp\w+\.partial", path.name) and now - path.stat().st_mtime > _ABANDONED_SECONDS:
                    shutil.rmtree(path)
            if not contents and now - used > _ABANDONED_SECONDS:
                folder.rmdir()
    total = 0
    for used, size, path in sorted(results, reverse=True):
        total += size
        if total > limit and now - used > _IN_USE_SECONDS:
            with suppress(OSError):
                path.unlink()
                path.parent.rmdir()


def _cache_limit() -> int:
    """In bytes."""
    text = os.environ.get("NAPC_CACHE_MB", "").strip() or str(_DEFAULT_CACHE_MB)
    if not text.isdecimal():
        raise BackendError(f'NAPC_CACHE_MB is "{text}"; set it to a whole number of megabytes, such as 500')
    return int(text) * 10**6


def cache_directory() -> Path:
    """NAPC_CACHE_DIR, else the user's cache folder, else (with a read-only home, or none) a temporary one."""
    if chosen := os.environ.get("NAPC_CACHE_DIR"):
        try:
            folder = Path(chosen).expanduser()
        except RuntimeError:
            raise BackendError(f"NAPC_CACHE_DIR is {chosen}, and there is no such home; give a full path") from None
        return _private(folder)
    import platformdirs

    # Without a home, platformdirs raises a RuntimeError; its older versions leave a "~" in the path.
    with suppress(BackendError, RuntimeError):
        folder = platformdirs.user_cache_path("napc")
        if folder.is_absolute() and os.access(folder := _private(folder), os.W_OK):
            return folder
    import tempfile

    try:
        temporary = tempfile.gettempdir()
    except OSError:
        raise BackendError("there is no home or temporary folder for the cache; set NAPC_CACHE_DIR") from None
    return _private(Path(temporary, f"napc-{os.getuid()}"))


def _private(folder: Path) -> Path:
    """Make the folder, and refuse it if another user could plant a library in it or swap it."""
    fix = "set NAPC_CACHE_DIR to a folder of your own, with mode 700"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise BackendError(f"cannot make the cache folder {folder}: {error.strerror}; {fix}") from None
    folder = folder.resolve()
    for parent in folder.parents:
        mode = parent.stat().st_mode
        if mode & stat.S_IWOTH and not mode & stat.S_ISVTX:
            raise BackendError(
                f"other users can change the cache folder {folder}, which holds code, because anyone can rename what "
                f"is in {parent}; run chmod +t {shlex.quote(str(parent))}, or set NAPC_CACHE_DIR to a place outside it"
            )
    status = folder.stat()
    if status.st_uid not in (0, os.getuid()) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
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
