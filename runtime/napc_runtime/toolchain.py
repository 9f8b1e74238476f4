"""Builds C and C++ with the system's compiler, or C with Zig's, and caches the results on disk.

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
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

from napc_runtime.errors import BackendError
from napc_runtime.processors import this_machine, this_system

Language = Literal["c", "c++"]

C_FLAGS = ("-O2", "-ffp-contract=fast", "-fno-math-errno")
# NEON is part of ARM's baseline, and Apple's compiler has not always known this flag there.
NATIVE = () if this_machine() == "aarch64" else ("-march=native",)
ZIG = "ziglang"  # the package of the extra "cc", and the value of CC that asks for its compiler
# These follow CC's own words. A strict standard hides POSIX functions, and calling an undeclared one cuts its pointer.
_C_DIALECT = ("-std=gnu11", "-Werror=implicit-function-declaration")
_STANDING_FLAGS = {"c": (*C_FLAGS, *_C_DIALECT), "c++": ()}
_VARIABLES = {"c": "CC", "c++": "CXX"}
# These drop the handling of NaN, and loading such a library changes the whole process's arithmetic.
_FAST_MATH = {"-Ofast", "-ffast-math", "-ffinite-math-only", "-funsafe-math-optimizations"}

_DEFAULT_CACHE_MB = 1000
_IN_USE_SECONDS = 60  # a process may have found such a file, and be about to load it
_ABANDONED_SECONDS = 24 * 3600  # no build takes this long
_SLOW_SECONDS = 2.0
_slow_build_displays: list[Callable[[], AbstractContextManager[object]]] = []


class _NoCompilerError(BackendError):
    pass


def build(source: str, *, language: Language = "c", flags: Iterable[str] = ()) -> ctypes.CDLL:
    """Load `source` as a shared library for this processor, compiling it unless the cache has it."""
    options = list(flags)
    if language == "c":
        options = [*NATIVE, *options, *_words("NAPC_CFLAGS")]
    try:
        path = shared_library(source, compiler(language), options, language)
    except _NoCompilerError:
        key = _library_key(source, _words(_VARIABLES[language]), options, language)
        if (earlier := _intact(_cache_folder(key, ".so"), "*.so")) is None:  # by any compiler
            raise
        path = earlier
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BackendError(f"cannot load {error}; NAPC_CACHE_DIR must allow execution") from None


def shared_library(source: str, command: Sequence[str], options: Sequence[str], language: Language = "c") -> Path:
    """The cached file that this compiler makes of `source`."""
    if unsafe := _FAST_MATH.intersection([*command, *options]):
        raise BackendError(f"{min(unsafe)} changes what the kernels compute; remove it from NAPC_CFLAGS or CC")

    def produce(library: Path) -> None:
        file = library.with_name("source.c" if language == "c" else "source.cpp")
        file.write_text(source, encoding="utf-8")
        words = ["-shared", "-fPIC", str(file), "-o", str(library), *_STANDING_FLAGS[language], *options, "-lm"]
        run([*command, *words], library.parent)

    maker = zlib.crc32(ascii([*map(_stamp, command)]).encode())
    return cached(_library_key(source, command, options, language), ".so", produce, f".{maker:08x}")


def _library_key(source: str, command: Sequence[str], options: Sequence[str], language: Language) -> list[str]:
    """All that decides a library but for the compiler itself, so that it is found once that has gone."""
    own = [word for word in command if word.startswith("-")]
    return [source, language, *own, *_STANDING_FLAGS[language], *options, _processor()]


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
    """The words that start the compiler: CC or CXX, else the system's own, else for C that of the extra "cc"."""
    import shutil

    variable, default = _VARIABLES[language], "cc" if language == "c" else "c++"
    value = os.environ.get(variable, "").strip()
    words = [value] if shutil.which(value) else _words(variable) or [default]
    if (program := shutil.which(words[0])) and not _is_apples_stub(program):
        return [program, *words[1:]]
    if language == "c" and (not value or words[0] == ZIG) and (zig := zig_compiler()):
        return [*zig, *words[1:]]
    package = "gcc, pip install ziglang" if language == "c" else "g++"
    raise _NoCompilerError(
        f'this backend needs a {language.upper()} compiler, and "{words[0]}" was not found; install one '
        f"(apt install {package}, or xcode-select --install) or name yours in {variable}"
    )


def zig_compiler() -> list[str] | None:
    """Zig's clang, which brings the headers of each system's C library."""
    from importlib.util import find_spec

    package = find_spec(ZIG)
    return [str(Path(package.origin).with_name("zig")), "cc"] if package and package.origin else None


def _is_apples_stub(program: str) -> bool:
    """macOS has a /usr/bin/cc even without the developer tools, which then only offers to install them."""
    if this_system() != "macos" or not program.startswith("/usr/bin/"):
        return False
    try:
        return not Path(run(["xcode-select", "--print-path"]).strip()).is_dir()
    except BackendError:
        return True


def run(command: list[str], scratch: Path | None = None) -> str:
    """What a build tool prints; its failure is a BackendError. Its temporary files go into `scratch`."""
    import subprocess

    environment = dict(os.environ)
    if scratch is not None:
        environment |= {"TMPDIR": str(scratch), "ZIG_LOCAL_CACHE_DIR": str(scratch)}
        # Zig's own cache is in the home folder, which there may not be.
        environment.setdefault("ZIG_GLOBAL_CACHE_DIR", str(cache_directory() / "zig"))
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
    except OSError as error:
        raise BackendError(f"cannot start {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise BackendError(f"{shlex.join(command)} failed ({done.returncode}):\n{done.stderr[:4000]}")
    return done.stdout


def cached(key_parts: Iterable[str], suffix: str, produce: Callable[[Path], object], maker: str = "") -> Path:
    """The cached file for a key. On a miss, `produce(path)` writes it at `path`, in a scratch folder.
    `maker` is a further suffix, which tells apart the files that different tools made for one key.

    A file is named after its checksum and arrives by one rename. So a damaged file is never returned,
    and processes need no lock that a killed one could leave behind.
    """
    folder, limit = _cache_folder(key_parts, suffix), _cache_limit()
    if file := _intact(folder, maker + suffix):
        return file
    import tempfile

    try:
        _trim(folder.parent, limit)
        folder.mkdir(0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", dir=folder, ignore_cleanup_errors=True) as scratch:
            file = Path(scratch, f"result{suffix}")
            with _shown_if_slow():
                produce(file)
            return file.replace(folder / f"{_checksum(file)}{maker}{suffix}")
    except OSError as error:
        raise BackendError(f"cannot use the cache: {error}; set NAPC_CACHE_DIR to a writable folder") from None


def _cache_folder(key_parts: Iterable[str], suffix: str) -> Path:
    return cache_directory() / hashlib.sha256(ascii([*key_parts, suffix]).encode()).hexdigest()[:32]


def _intact(folder: Path, ending: str) -> Path | None:
    with suppress(OSError):  # not there yet, or read-only
        os.utime(folder)  # its date is that of its last use
    with suppress(OSError):
        for file in sorted(folder.glob("?" * 8 + ending)):
            if file.name.startswith(_checksum(file)):
                return file
    return None


def _checksum(file: Path) -> str:
    return f"{zlib.crc32(file.read_bytes()):08x}"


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
                if re.fullmatch(r"([0-9a-f]{8}\.){1,2}\w+", path.name):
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
    """A word of the compiler's command, as in `ccache gcc`. A program's size and date stand in for `--version`."""
    import shutil

    if not (path := Path(shutil.which(word) or word)).is_file():
        return word
    return f"{path} {path.resolve()} {path.stat().st_size} {path.stat().st_mtime_ns}"


@functools.cache
def _processor() -> str:
    """What -march=native depends on. Without /proc, machines that share a cache differ by their names."""
    try:
        with Path("/proc/cpuinfo").open() as file:
            first = file.read(8192).split("\n\n")[0]
    except OSError:
        return str(os.uname())
    return str([os.uname().machine, *re.findall(r"(?mi)^(?:model|cpu [fip]|flags|features|isa).*", first)])
