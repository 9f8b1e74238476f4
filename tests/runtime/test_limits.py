"""A container's limits, in made-up trees of /proc and /sys."""

import ctypes
import os

import jinja2
import pytest

from napc_runtime import limits, toolchain


def make_tree(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    if membership:
        files["proc/self/cgroup"] = membership
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


V1 = "3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n0::/"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (None, {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/a/b:c", {"a/cpu.max": "300000 100000", "a/b:c/cpu.max": "800000 100000"}, 3),
        (V1, {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "50000"}, 4),
        (V1, {"cpu/docker/abc/cpu.cfs_quota_us": "500", "cpu/docker/abc/cpu.cfs_period_us": "100"}, 5),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_usable_cores(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    assert limits.usable_cores(make_tree(tmp_path, membership, files)) == cores


@pytest.fixture(scope="module")
def exported():
    """The C export's function."""
    template = jinja2.Environment(loader=jinja2.PackageLoader("napc.templates", "")).get_template("export/limits.j2")
    source = "".join(f"#include <{name}.h>\n" for name in ("inttypes", "stdio", "string", "unistd"))
    source += template.render(cgroups=limits) + "int64_t memory(const char *root) { return usable_memory(root); }"
    function = toolchain.build(source).memory
    function.restype = ctypes.c_int64
    return function


INSTALLED = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(
    ("membership", "files", "memory"),
    [
        (None, {}, INSTALLED),
        ("0::/", {"memory.max": "max"}, INSTALLED),
        ("0::/", {"memory.max": "8000"}, 8000),
        ("0::/docker/abc", {"memory.max": "8000"}, 8000),
        ("0::/a/b:c", {"a/memory.max": "3000", "a/b:c/memory.max": "8000"}, 3000),
        ("0::/a/b:c", {"a/memory.max": "max", "a/b:c/memory.max": "8000", "other/memory.max": "1"}, 8000),
        ("5:cpu:/x\n4:blkio,memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": "7000"}, 7000),
        ("5:memoryless:/x\n4:memory:/", {"memory/x/memory.limit_in_bytes": "1"}, INSTALLED),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, INSTALLED),
    ],
)
def test_usable_memory_in_python_and_in_c(exported, tmp_path, membership, files, memory):
    assert limits.usable_memory(make_tree(tmp_path, membership, files)) == memory
    assert exported(bytes(tmp_path)) == memory
