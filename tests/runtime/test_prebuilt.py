"""A prebuilt bundle runs without a compiler, and only with code that the processor has the instructions for."""

import ctypes
import functools
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cupy_stand_in import install

import napc
import napc_runtime
from cases import relative_error
from commands import ADDER, LEARNED, LEARNER, contents, refusal, succeed, write_spec
from napc_runtime import BackendError, BundleError, pool, prebuilt, toolchain
from napc_runtime.bundle import source_key
from napc_runtime.processors import PROCESSORS, this_machine, this_system

pytestmark = pytest.mark.skipif((this_system(), this_machine()) != ("linux", "x86_64"), reason="names x86 processors")

IMAGE = {"image": np.random.default_rng(0).random((3, 1, 5, 37), np.float32)}
ONE_PLAN = "layout: {cpu: {plan: columns}}\n"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prebuilt")
    spec = write_spec(folder / "learner.yaml", LEARNER + ONE_PLAN)
    printed = succeed("compile", spec, "--prebuild", "-o", folder / "bundle")
    assert "prebuilt/linux-avx2/" in printed and "2 plans, built" in printed
    return folder


@pytest.fixture
def bundle(made, tmp_path):
    return shutil.copytree(made / "bundle", tmp_path / "bundle")


@pytest.fixture
def remove_compilers(tmp_path, monkeypatch):
    def remove():
        monkeypatch.setenv("CC", "absent")
        monkeypatch.setenv("NAPC_CACHE_DIR", str(tmp_path / "empty"))
        monkeypatch.setattr(pool, "library", pool.library.__wrapped__)

    return remove


def pretend_level(monkeypatch, level):
    """Returns the list of the libraries that get loaded."""
    if pool.library().napc_processor_level() < level:
        pytest.skip("this processor lacks the instructions")
    load, loaded = prebuilt.load_library, []

    def load_and_pretend(content):
        loaded.append(content)
        library = ctypes.CDLL(load(content)._name)
        library.napc_processor_level = lambda: level
        return library

    monkeypatch.setattr(prebuilt, "load_library", load_and_pretend)
    return loaded


def check(net, spec):
    assert relative_error(net.run(IMAGE)["total"], napc.compile(spec, "reference").run(IMAGE)["total"]) < 1e-6


@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_the_fastest_kernels_that_fit_run_with_no_compiler_and_no_cache(
    made, bundle, name, remove_compilers, tmp_path, monkeypatch
):
    targets = {"total": IMAGE["image"]}
    expected = napc.compile(made / "learner.yaml", "cpu").loss_and_grad(IMAGE, targets)[1][LEARNED]
    own = set(contents(bundle / "prebuilt" / f"linux-{name}").values())
    loaded = pretend_level(monkeypatch, PROCESSORS[name].level)
    remove_compilers()
    net = pickle.loads(pickle.dumps(napc_runtime.load(bundle, "cpu", threads=2)))
    shutil.rmtree(bundle)
    check(net, made / "learner.yaml")
    assert relative_error(net.loss_and_grad(IMAGE, targets)[1][LEARNED], expected) < 1e-5
    assert set(loaded) == own
    assert not (tmp_path / "empty").exists()


def test_an_older_processor_gets_a_compilers_kernels_or_a_message(made, bundle, remove_compilers, monkeypatch):
    loaded = pretend_level(monkeypatch, 0)
    check(napc_runtime.load(bundle, "cpu"), made / "learner.yaml")
    assert set(loaded) == {(bundle / "prebuilt/linux-avx2/pool.so").read_bytes()}
    remove_compilers()
    message = "prebuilt for linux-avx2, linux-avx512, which this machine cannot run; .* linux-sse2 .* a C compiler"
    with pytest.raises(BackendError, match=message):
        napc_runtime.load(bundle, "cpu").run(IMAGE)


@pytest.mark.parametrize("other", [("this_machine", "aarch64"), ("this_system", "macos")])
def test_another_kind_of_machine_loads_nothing(made, bundle, other, monkeypatch):
    monkeypatch.setattr(prebuilt, other[0], lambda: other[1])
    monkeypatch.setattr(prebuilt, "load_library", pytest.fail)
    check(napc_runtime.load(bundle, "cpu"), made / "learner.yaml")


def test_a_library_that_does_not_load_gives_way_to_a_compiler_or_a_message(made, bundle, remove_compilers):
    read = napc_runtime.load(bundle, "cpu").bundle
    newer = read._replace(
        binaries={path: code.replace(b"GLIBC_2.", b"GLIBC_9.") for path, code in read.binaries.items()}
    )
    check(napc_runtime.Net(newer, "cpu", None, 1), made / "learner.yaml")
    remove_compilers()
    with pytest.raises(BackendError, match=r"do not load here \(.*GLIBC_9.*prebuild them with CC=ziglang"):
        napc_runtime.Net(newer, "cpu", None, 1).run(IMAGE)


def test_without_files_in_memory_the_cache_holds_the_libraries(made, bundle, remove_compilers, tmp_path, monkeypatch):
    remove_compilers()
    monkeypatch.delattr(os, "memfd_create")
    monkeypatch.setattr(prebuilt, "load_library", functools.cache(prebuilt.load_library.__wrapped__))
    check(napc_runtime.load(bundle, "cpu"), made / "learner.yaml")
    assert len(list(tmp_path.glob("empty/*/*.so"))) == 2


def test_a_daemon_that_closes_its_files_gets_the_right_library():
    script = """
import os
from pathlib import Path
from napc_runtime import prebuilt, toolchain
codes = [Path(toolchain.build(f"int value(void) {{ return {n}; }}")._name).read_bytes() for n in (1, 2)]
for code in codes:
    os.closerange(3, 100)
    print(prebuilt.load_library(code).value())
"""
    assert toolchain.run([sys.executable, "-c", script]).split() == ["1", "2"]


def test_changed_line_ends_are_damage_to_built_code(bundle):
    library = bundle / "prebuilt/linux-avx2/pool.so"
    library.write_bytes(library.read_bytes().replace(b"\n", b"\r\n"))
    with pytest.raises(BundleError, match=r"pool\.so is damaged"):
        napc_runtime.load(bundle)


def test_compiling_again_gives_the_same_bytes_or_drops_the_built_code(made, bundle):
    succeed("compile", made / "learner.yaml", "--prebuild-for", "AVX512, linux-avx2", "-o", bundle)
    assert contents(bundle) == contents(made / "bundle")
    succeed("compile", made / "learner.yaml", "-o", bundle)
    assert not (bundle / "prebuilt").exists()


def test_what_cannot_be_prebuilt_is_refused_and_nothing_is_written(made, tmp_path, monkeypatch):
    words = "compile", made / "learner.yaml", "-o", tmp_path / "new", "--prebuild-for"
    assert 'cannot prebuild for "windows-avx2"; name a card, such as sm_90' in refusal(*words, "windows-avx2")
    monkeypatch.setenv("CC", "cc -mavx512f")
    assert "-mavx512f in CC could let in instructions that a processor lacks" in refusal(*words, "avx2")
    monkeypatch.setitem(sys.modules, "ziglang", None)
    assert "needs a C compiler for linux on aarch64; pip install ziglang" in refusal(*words, "neon")
    assert not (tmp_path / "new").exists()


def test_zig_prebuilds_for_this_machine_and_for_a_mac(tmp_path, remove_compilers, monkeypatch):
    pytest.importorskip("ziglang")
    monkeypatch.setenv("CC", "ziglang")
    spec = write_spec(tmp_path / "adder.yaml", ADDER + ONE_PLAN)
    succeed("compile", spec, "--prebuild-for", "sse2", "--prebuild-for", "macos-neon", "-o", tmp_path / "bundle")
    mach_o_for_arm = bytes.fromhex("cffaedfe0c000001")
    assert (tmp_path / "bundle/prebuilt/macos-neon/run_columns_any_x4.so").read_bytes().startswith(mach_o_for_arm)
    remove_compilers()
    check(napc_runtime.load(tmp_path / "bundle", "cpu"), spec)


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
def test_emulated_processors_tell_their_level(tmp_path):
    source = Path(pool.__file__).with_name("processor.c").read_text()
    (tmp_path / "level.c").write_text(source + "int main(void) { return napc_processor_level(); }")
    toolchain.run([*toolchain.compiler("c"), f"{tmp_path}/level.c", "-o", f"{tmp_path}/level"])
    levels = {"qemu64": 0, "SandyBridge": 0, "Haswell": 1, "Haswell,-fma": 0, "Haswell,-xsave": 0, "Haswell,-avx2": 0}
    for model, level in levels.items():
        done = subprocess.run(["qemu-x86_64", "-cpu", model, tmp_path / "level"], capture_output=True)
        assert done.returncode == level, model


def test_this_processors_level_is_what_linux_says():
    flags = set(Path("/proc/cpuinfo").read_text().replace("avx512_bf16", "avx512bf16").replace("bmi1", "bmi").split())
    fitting = [p.level for p in PROCESSORS.values() if {flag.removeprefix("-m") for flag in p.flags} <= flags]
    assert pool.library().napc_processor_level() == max(fitting)


def test_a_card_gets_a_cubin_for_each_plan(tmp_path):
    pytest.importorskip("cupy.cuda", reason="needs CuPy and NVRTC, but no GPU")
    succeed("compile", write_spec(tmp_path / "adder.yaml", ADDER), "--prebuild-for", "sm_80", "-o", tmp_path / "bundle")
    read = napc_runtime.load(tmp_path / "bundle", "cpu").bundle
    sources = [read.code("cuda", plan["name"]).source for plan in read.manifest["plans"] if plan["target"] == "cuda"]
    assert sources
    for source in sources:
        assert prebuilt.cubin_for(read.prebuilt, source, 86).startswith(b"\x7fELF")
        assert [prebuilt.cubin_for(read.prebuilt, source, other) for other in (75, 90)] == [None, None]


def test_the_cuda_backend_loads_the_nearest_cubin_that_its_card_runs(monkeypatch):
    install(monkeypatch)  # of compute capability 8.6
    device, kernel = napc_runtime.devices.open_device("cuda", 1), "this is no CUDA"
    source = """struct Call { int *x; };
        extern "C" __global__ void __launch_bounds__(1) set(Call call) { call.x[threadIdx.x] = 86; }"""
    device.prebuilt = {card: {source_key(kernel): b"wrong"} for card in ("sm_80", "sm_89")}
    device.prebuilt["sm_86"] = {source_key(kernel): source.encode()}
    result = device.xp.zeros(1, np.int32)
    device.load(kernel, 0)("set", 1, 1, 0, np.uint64(device.address(result)).tobytes())
    assert result.get() == [86]
