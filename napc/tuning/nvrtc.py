"""Compiles CUDA source as CuPy would, but with no GPU or driver, and reports what each kernel uses."""

import json
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from napc_runtime import toolchain
from napc_runtime.errors import BackendError

# What cupy.RawModule adds to a source's own options.
_CUPY_OPTIONS = ("--std=c++17", "-ftz=true", "--device-as-default-execution-space")
_REPORT_OPTIONS = ("--ptxas-options=-v", "--ptxas-options=--warn-on-double-precision-use")
_INSTALL = "pip install cupy-cuda13x 'cuda-toolkit[nvrtc,cudart]==13.*'"


@dataclass(frozen=True)
class Resources:
    """What one thread of a kernel uses. Spills are stores plus loads, the functions it calls included."""

    registers: int
    spill_bytes: int
    stack_bytes: int


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    kernels: Mapping[str, Resources]
    double_precision: tuple[str, ...]  # ptxas's warnings; the usual cause is 0.1 written for 0.1f


def compile_cuda(source: str, arch: str) -> Compiled:
    """Compile for an architecture such as "sm_90", unless the cache has the result."""
    try:
        from cupy.cuda import nvrtc

        version = nvrtc.getVersion()
    except (ImportError, RuntimeError) as error:
        raise BackendError(f"compiling CUDA needs CuPy and NVRTC, but no GPU: {_INSTALL}\n{error}") from None
    supported = [f"sm_{number}" for number in nvrtc.getSupportedArchs()]
    if arch not in supported:
        raise BackendError(f'NVRTC {version[0]}.{version[1]} has no "{arch}"; use {", ".join(supported)}')
    options = [*_CUPY_OPTIONS, *_REPORT_OPTIONS, f"-arch={arch}"]
    if version >= (12, 9):
        options.append("--no-cache")  # a hit in the driver's cache would skip ptxas, and so its report

    def produce(path: Path) -> None:
        program = nvrtc.createProgram(source, "kernels.cu", [], [])
        try:
            nvrtc.compileProgram(program, options)
            # CuPy drops the last byte, as if this were a string; the disassembler insists on it.
            cubin = nvrtc.getCUBIN(program) + b"\0"
            path.write_text(json.dumps({"cubin": cubin.hex(), "log": nvrtc.getProgramLog(program)}))
        except nvrtc.NVRTCError:
            raise BackendError(f"NVRTC failed for {arch}:\n{nvrtc.getProgramLog(program)}") from None
        finally:
            nvrtc.destroyProgram(program)

    result = json.loads(toolchain.cached([source, str(version), *options], ".json", produce).read_text())
    log = result["log"]
    warnings = dict.fromkeys(line for line in log.splitlines() if "double precision" in line)
    return Compiled(bytes.fromhex(result["cubin"]), _resources(log), tuple(warnings))


def _resources(log: str) -> dict[str, Resources]:
    """ptxas reports on each kernel, and then on each function that it calls without inlining."""

    def numbers(pattern: str, report: str) -> list[int]:
        return [int(number) for number in re.findall(pattern, report)]

    return {
        name: Resources(
            registers=numbers(r"Used (\d+) registers", report)[0],
            spill_bytes=sum(numbers(r"(\d+) bytes spill", report)),
            stack_bytes=max(numbers(r"(\d+) bytes (?:stack frame|cumulative stack)", report)),
        )
        for name, report in _sections(r"Compiling entry function '(\w+)'", log).items()
    }


def disassemble(cubin: bytes) -> dict[str, str]:
    """Each kernel's SASS: one label, or one instruction after its address, a line."""
    fix = "disassembling needs nvdisasm: pip install nvidia-cuda-nvdisasm"
    try:
        from cuda.pathfinder import find_nvidia_binary_utility
    except ImportError:
        raise BackendError(f"{fix} cuda-pathfinder") from None
    nvdisasm = find_nvidia_binary_utility("nvdisasm")
    if not nvdisasm:
        raise BackendError(fix)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "kernels.cubin")
        file.write_bytes(cubin)
        listing = toolchain.run([nvdisasm, "--print-code", str(file)])
    return {
        name: "".join(re.findall(r"(?m)(?:/\*[0-9a-f]{4,}\*/|^\.L_\w+:).*\n", code))
        for name, code in _sections(r"(?m)^\.text\.(\w+):", listing).items()
    }


def _sections(heading: str, text: str) -> dict[str, str]:
    """The text under each heading, by the name that the heading's one group captures."""
    parts = re.split(heading, text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))
