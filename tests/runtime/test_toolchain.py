"""Building libraries and cubins, and the cache that keeps them."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager

import pytest

from napc.tuning.nvrtc import compile_cuda, disassemble
from napc_runtime import toolchain
from napc_runtime.errors import BackendError

SOURCE = "#ifndef VALUE\n#define VALUE 1\n#endif\nint value(void) { return VALUE; }"
BUILD = f"from napc_runtime import toolchain; print(toolchain.build({SOURCE!r}).value())"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "the caché's folder"
    monkeypatch.setenv("NAPC_CACHE_DIR", str(folder))
    monkeypatch.delenv("NAPC_CFLAGS", raising=False)
    return folder


def start(script, **options):
    return subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, **options)


def output(process):
    return process.communicate(timeout=300)[0].strip()


def write_compiler(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def test_builds_into_a_folder_with_spaces_and_accents(cache):
    library = toolchain.build("#include <math.h>\n/* é */ double f(double x) { return cbrt(x); }")
    library.f.restype = ctypes.c_double
    assert library.f(ctypes.c_double(8)) == 2
    assert [file.suffix for file in cache.glob("*/*")] == [".so"]


def test_a_strict_standard_gives_a_result_or_a_message(monkeypatch):
    source = '#include <string.h>\nint first(void) { return *(char *)strdup("a"); }'
    monkeypatch.setenv("CC", "cc -std=c99")
    assert toolchain.build(source).first() == ord("a")
    monkeypatch.setenv("NAPC_CFLAGS", "-std=c99")
    with pytest.raises(BackendError, match="strdup"):
        toolchain.build(source)


def test_only_a_slow_build_is_shown(monkeypatch):
    events, shown = [], threading.Event()

    @contextmanager
    def display():
        events.append("shown")
        shown.set()
        yield
        events.append("hidden")

    with toolchain.showing_slow_builds(display):
        monkeypatch.setattr(toolchain, "_SLOW_SECONDS", 1000)
        toolchain.cached(["quick"], ".txt", lambda path: path.touch())
        assert events == []
        monkeypatch.setattr(toolchain, "_SLOW_SECONDS", 0)
        toolchain.cached(["slow"], ".txt", lambda path: shown.wait(300) and path.touch())
    assert events == ["shown", "hidden"]


def backdate(path, days):
    then = time.time() - days * 86400
    os.utime(path, (then, then))


def test_the_least_recently_used_results_go_first(cache, monkeypatch):
    def entry(name):
        return toolchain.cached([name], ".bin", lambda path: path.write_bytes(bytes(400_000)))

    files = {name: entry(name) for name in ("reused", "oldest", "old")}
    for days, file in zip((5, 4, 3), files.values(), strict=True):
        backdate(file.parent, days)
    users = [cache / "notes.bin", files["oldest"].with_name("notes.bin")]
    for file in users:
        file.write_bytes(bytes(2_000_000))
    backdate(files["oldest"].parent, 4)
    monkeypatch.setenv("NAPC_CACHE_MB", "1")
    entry("reused")
    entry("new")
    assert [name for name, file in files.items() if file.exists()] == ["reused", "old"]
    assert all(file.exists() for file in users)
    monkeypatch.setenv("NAPC_CACHE_MB", "1 GB")
    with pytest.raises(BackendError, match='NAPC_CACHE_MB is "1 GB"; set it to a whole number of megabytes'):
        entry("new")


def test_what_a_killed_build_left_is_cleared_and_a_running_one_is_not(cache):
    folder = toolchain.cached(["a"], ".txt", lambda path: path.touch()).parent
    for name, days in (("tmpkilled.partial", 2), ("tmprunning.partial", 0)):
        (folder / name).mkdir()
        (folder / name / "source.c").touch()
        backdate(folder / name, days)
    toolchain.cached(["b"], ".txt", lambda path: path.touch())
    assert [path.name for path in cache.glob("*/*.partial")] == ["tmprunning.partial"]


def test_a_warm_start_needs_no_subprocess():
    toolchain.build(SOURCE)
    assert output(start(f"import sys; sys.modules['subprocess'] = None; {BUILD}")) == "1"


def test_source_and_flags_are_in_the_key(monkeypatch):
    assert toolchain.build(SOURCE).value() == 1
    assert toolchain.build(SOURCE.replace("1", "2")).value() == 2
    assert toolchain.build(SOURCE, flags=["-DVALUE=3"]).value() == 3
    monkeypatch.setenv("NAPC_CFLAGS", "-UVALUE '-DVALUE=2 + 2'")
    assert toolchain.build(SOURCE, flags=["-DVALUE=3"]).value() == 4


def test_the_compiler_is_in_the_key(tmp_path, monkeypatch):
    for value in (5, 66):
        monkeypatch.setenv("CC", write_compiler(tmp_path / "my cc", f'exec cc -DVALUE={value} "$@"'))
        assert toolchain.build(SOURCE).value() == value
    monkeypatch.setenv("CC", "cc -DVALUE=7")
    assert toolchain.build(SOURCE).value() == 7


def test_a_subcommand_is_passed_as_typed(tmp_path, monkeypatch):
    wrapper = write_compiler(tmp_path / "zig", '[ "$1" = cc ] && exec "$@"')
    monkeypatch.setenv("CC", f"{wrapper} cc")
    assert toolchain.build(SOURCE).value() == 1


def test_the_processor_is_in_the_key(cache, monkeypatch):
    toolchain.build(SOURCE)
    monkeypatch.setattr(toolchain, "_processor", lambda: "another model")
    toolchain.build(SOURCE)
    assert len(list(cache.glob("*/*.so"))) == 2


def test_key_parts_do_not_run_together():
    first = toolchain.cached(["ab", "c"], ".txt", lambda path: path.write_text("first"))
    second = toolchain.cached(["a", "bc"], ".txt", lambda path: path.write_text("second"))
    assert (first.read_text(), second.read_text()) == ("first", "second")
    assert toolchain.cached(["ab", "c"], ".txt", pytest.fail) == first


def test_four_processes_share_an_empty_cache_and_one_is_killed(tmp_path, monkeypatch):
    # The victim's compiler leaves half a library, says so, and hangs.
    body = """cc "$@" || exit
        [ -z "$VICTIM" ] && exit
        while [ "$1" != -o ]; do shift; done
        echo half > "$2"; echo stuck > "$VICTIM"; sleep 300"""
    monkeypatch.setenv("CC", write_compiler(tmp_path / "compiler", body))
    os.mkfifo(pipe := tmp_path / "pipe")
    with start(BUILD, env={**os.environ, "VICTIM": str(pipe)}, start_new_session=True) as victim:
        assert pipe.read_text() == "stuck\n"
        others = [start(BUILD) for _ in range(3)]
        os.killpg(victim.pid, signal.SIGKILL)
    assert [output(process) for process in others] == ["1"] * 3
    assert toolchain.build(SOURCE).value() == 1


@pytest.mark.parametrize("damage", [lambda data: data[:5000], lambda data: b"", lambda data: bytes(len(data))])
def test_a_damaged_library_is_rebuilt(cache, damage):
    assert output(start(BUILD)) == "1"
    (library,) = cache.glob("*/*.so")
    library.write_bytes(damage(library.read_bytes()))
    assert toolchain.build(SOURCE).value() == 1


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.delenv("NAPC_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "home"


def test_the_default_cache_is_private_and_at_home(home):
    assert toolchain.cache_directory().is_relative_to(home)
    assert toolchain.cache_directory().stat().st_mode & 0o777 == 0o700


def test_a_user_without_a_home(home, monkeypatch):
    monkeypatch.delenv("HOME")
    monkeypatch.setattr("pwd.getpwuid", lambda uid: {}[uid])
    assert toolchain.cache_directory() == home.parent / f"napc-{os.getuid()}"
    monkeypatch.setenv("NAPC_CACHE_DIR", "~/cache")
    with pytest.raises(BackendError, match="NAPC_CACHE_DIR is ~/cache, and there is no such home"):
        toolchain.cache_directory()


def test_the_advice_names_the_open_folder_above_the_cache_and_works(tmp_path, monkeypatch):
    (volume := tmp_path / "volume").mkdir()
    volume.chmod(0o777)
    monkeypatch.setenv("NAPC_CACHE_DIR", str(volume / "mine"))
    with pytest.raises(BackendError, match=r"run chmod \+t \S*/volume, or set"):
        toolchain.cache_directory()
    volume.chmod(0o1777)
    assert toolchain.cache_directory() == volume / "mine"


def test_a_home_that_cannot_be_written(home):
    home.touch()  # permissions would not stop root
    assert toolchain.build(SOURCE).value() == 1
    assert toolchain.cache_directory() == home.parent / f"napc-{os.getuid()}"
    toolchain.cache_directory().chmod(0o777)
    with pytest.raises(BackendError, match="other users can change the cache folder"):
        toolchain.build(SOURCE)


@pytest.mark.parametrize(("inside", "mode"), [("", 0o777), ("", 0o1777), ("", 0o770), ("below", 0o777)])
def test_a_cache_that_others_can_change_is_refused(cache, monkeypatch, inside, mode):
    cache.mkdir()
    cache.chmod(mode)
    monkeypatch.setenv("NAPC_CACHE_DIR", str(cache / inside))
    with pytest.raises(BackendError, match=r"other users can change .*caché.*set NAPC_CACHE_DIR"):
        toolchain.build(SOURCE)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a folder away")
def test_another_users_cache_is_refused(cache):
    cache.mkdir(0o700)
    os.chown(cache, 12345, 12345)
    with pytest.raises(BackendError, match="other users can change"):
        toolchain.build(SOURCE)


def test_a_cache_that_cannot_be_made(cache):
    cache.touch()
    with pytest.raises(BackendError, match=r"cannot make the cache folder .*caché.*set NAPC_CACHE_DIR"):
        toolchain.build(SOURCE)


def test_no_compiler(tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(BackendError, match=r'needs a C compiler, and "cc" was not found.*gcc.*install ziglang.* CC'):
        toolchain.build(SOURCE)


def test_a_warm_cache_needs_no_compiler_and_serves_only_its_processor_and_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "cc -DVALUE=8")
    toolchain.build(SOURCE)
    monkeypatch.delenv("CC")
    toolchain.build(SOURCE)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    assert toolchain.build(SOURCE).value() == 1
    monkeypatch.setenv("CC", "cc -DVALUE=8")
    assert toolchain.build(SOURCE).value() == 8
    monkeypatch.setattr(toolchain, "_processor", lambda: "another model")
    with pytest.raises(BackendError, match="needs a C compiler"):
        toolchain.build(SOURCE)


def test_zig_stands_in_for_the_systems_compiler_but_not_for_a_named_one(tmp_path, monkeypatch):
    pytest.importorskip("ziglang")
    monkeypatch.setenv("CC", "ziglang -DVALUE=9")
    assert toolchain.compiler("c") == [*toolchain.zig_compiler(), "-DVALUE=9"]
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", "gcc")
    with pytest.raises(BackendError, match='"gcc" was not found'):
        toolchain.compiler("c")
    monkeypatch.delenv("CC")
    assert toolchain.compiler("c") == toolchain.zig_compiler()


def test_a_mac_without_the_developer_tools_has_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "this_system", lambda: "macos")
    monkeypatch.setattr("shutil.which", {"cc": "/usr/bin/cc"}.get)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    write_compiler(tmp_path / "xcode-select", "echo /")
    assert toolchain.compiler("c") == ["/usr/bin/cc"]
    write_compiler(tmp_path / "xcode-select", "exit 2")
    with pytest.raises(BackendError, match="xcode-select --install"):
        toolchain.compiler("c")


def test_a_failed_build_shows_the_compilers_words_and_caches_nothing(cache):
    with pytest.raises(BackendError, match=r"source\.c:1:.*misspelt"):
        toolchain.build("int f(void) { return misspelt; }")
    assert not list(cache.glob("*/*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-O3 -ffast-math", "-ffast-math changes what the kernels compute"),
        ("-Ofast", "-Ofast changes"),
        ("-DNAME='", "cannot read NAPC_CFLAGS: No closing quotation"),
    ],
)
def test_bad_flags(monkeypatch, flags, message):
    monkeypatch.setenv("NAPC_CFLAGS", flags)
    with pytest.raises(BackendError, match=message):
        toolchain.build(SOURCE)


KERNELS = r"""
struct Call { float *x; int n; };
extern "C" __global__ void lean(const Call call) { call.x[0] = call.x[1] * 0.1f + call.x[2]; }

__device__ __noinline__ float pick(const float *x, int n) {
    float copy[100];
    for (int i = 0; i < 100; i++) copy[i] = x[i];
    return copy[n];
}
extern "C" __global__ void stacked(const Call call) { call.x[0] = pick(call.x, call.n); }

// 100 live values do not fit the 64 registers that a block of 1,024 threads leaves each.
extern "C" __global__ void __launch_bounds__(1024) spilling(const Call call) {
    float live[100];
    #pragma unroll
    for (int i = 0; i < 100; i++) live[i] = call.x[i * 1024 + threadIdx.x];
    for (int round = 0; round < call.n; round++) {
        #pragma unroll
        for (int i = 0; i < 100; i++) live[i] *= live[(i + 1) % 100];
    }
    #pragma unroll
    for (int i = 0; i < 100; i++) call.x[i * 1024 + threadIdx.x] = live[i];
}
"""


@pytest.fixture
def nvrtc():
    return pytest.importorskip("cupy.cuda", reason="needs CuPy and NVRTC, but no GPU").nvrtc


@pytest.mark.parametrize("arch", ["sm_75", "sm_120"])
def test_nvrtc_reports_each_kernel(nvrtc, arch):
    compiled = compile_cuda(KERNELS, arch)
    lean, stacked, spilling = (compiled.kernels[name] for name in ("lean", "stacked", "spilling"))
    assert (len(compiled.kernels), compiled.double_precision) == (3, ())
    assert 0 < lean.registers < spilling.registers <= 64
    assert lean.spill_bytes == lean.stack_bytes == stacked.spill_bytes == 0 < spilling.spill_bytes
    assert stacked.stack_bytes >= 400
    code = disassemble(compiled.cubin)
    assert code.keys() == compiled.kernels.keys()
    assert "FFMA.FTZ" in code["lean"]
    assert ("STL" in code["lean"], "STL" in code["spilling"]) == (False, True)


def test_nvrtc_results_are_cached_by_source_and_architecture(nvrtc, monkeypatch):
    first = compile_cuda(KERNELS, "sm_90")
    assert compile_cuda(KERNELS, "sm_80").cubin != first.cubin
    assert "double precision" in compile_cuda(KERNELS.replace("0.1f", "0.1"), "sm_90").double_precision[0]
    monkeypatch.setattr(nvrtc, "compileProgram", pytest.fail)
    assert compile_cuda(KERNELS, "sm_90") == first


def test_nvrtc_errors(nvrtc):
    with pytest.raises(BackendError, match=r"kernels\.cu\(1\).*misspelt"):
        compile_cuda("__global__ void k() { misspelt(); }", "sm_90")
    with pytest.raises(BackendError, match=r'has no "sm_35"; use .*sm_90'):
        compile_cuda(KERNELS, "sm_35")
    with pytest.raises(BackendError, match=r"nvdisasm .* failed"):
        disassemble(b"not a cubin")


def test_without_nvidias_tools(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    with pytest.raises(BackendError, match="needs CuPy and NVRTC, but no GPU: pip install cupy"):
        compile_cuda(KERNELS, "sm_90")
    with pytest.raises(BackendError, match="pip install nvidia-cuda-nvdisasm"):
        disassemble(b"")
