"""Builds programs for aarch64 Linux, which QEMU then runs."""

import shutil

import pytest

from napc_runtime import toolchain

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
_FLAGS = (*toolchain.C_FLAGS, "-static", "-pthread", "-Wall", "-Wno-psabi")


def _can_build():
    """The compiler can be installed without the C library."""
    if not (shutil.which(COMPILER) and shutil.which(EMULATOR)):
        return False
    return toolchain.run([COMPILER, "-print-file-name=libc.a"]).startswith("/")


needs_arm = pytest.mark.skipif(not _can_build(), reason="needs qemu-user, gcc-aarch64-linux-gnu and its C library")


def arm_program(sources, *flags):
    """The words that run it. The cache keeps it under the text of `sources`, which may include headers."""

    def produce(program):
        files = [str(source) for source in sources if source.suffix == ".c"]
        toolchain.run([COMPILER, *_FLAGS, *flags, *files, "-lm", "-o", str(program)], program.parent)

    key = [COMPILER, *_FLAGS, *flags, *(source.read_text() for source in sources)]
    return [EMULATOR, str(toolchain.cached(key, ".elf", produce))]
