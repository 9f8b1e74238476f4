"""Imports run one way, and a command loads only what it uses."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from commands import ADDER, succeed, write_noise, write_spec

ROOT = Path(__file__).parents[1]
# Each package or module imports only those after it.
STAGES = ["cli", "tuning", "bench", "torch", "jax", "importer", "learn", "show", "export", "driver", "reference_net"]
STAGES += ["bundle", "emit", "kernel", "schedule", "ir", "reference", "spec", "images", "names"]


def imports(folder):
    """Each file with each dotted name that it imports, inside functions too."""
    files = sorted(folder.rglob("*.py")) if folder.is_dir() else [folder.with_suffix(".py")]
    assert files
    for path in files:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path.name, f"{node.module}.{alias.name}") for alias in node.names)


def test_every_package_has_its_place():
    assert {path.stem for path in (ROOT / "napc").glob("[!_]*") if path.name != "py.typed"} == set(STAGES)


@pytest.mark.parametrize("stage", STAGES[1:])
def test_a_stage_imports_none_before_it(stage):
    before = tuple(f"napc.{earlier}." for earlier in STAGES[: STAGES.index(stage)])
    assert [(file, name) for file, name in imports(ROOT / "napc" / stage) if f"{name}.".startswith(before)] == []


def test_the_runtime_imports_nothing_of_the_compiler():
    packages = {name.partition(".")[0] for _, name in imports(ROOT / "runtime")} - sys.stdlib_module_names
    assert packages <= {"napc_runtime", "numpy", "cupy", "cuda", "platformdirs", "safetensors"}


def loaded_by(*words):
    script = "import sys; from napc.cli import main; assert not main(sys.argv[1:]); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, *words], check=True, stdout=subprocess.PIPE, text=True)
    return set(done.stdout.splitlines()[-1].split())


def test_check_loads_the_front_end_alone():
    unused = {"napc_runtime", "napc.ir", "napc.learn", "jinja2", "jsonschema", "PIL", "rich"}
    assert not loaded_by("check", "contrast_norm") & unused


def test_running_a_bundle_loads_no_compiler(tmp_path):
    succeed("compile", write_spec(tmp_path / "adder.yaml", ADDER), "-o", tmp_path / "bundle")
    write_noise(tmp_path / "a.png")
    loaded = loaded_by("run", tmp_path / "bundle", tmp_path / "a.png", "-o", tmp_path / "b.png")
    assert "napc_runtime" in loaded and not loaded & {"napc.ir", "jinja2", "yaml", "rich"}
