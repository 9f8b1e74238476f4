"""`napc export` writes its folder, and nothing of the user's is lost."""

import pytest
from motion import SPEC, WARNINGS, compiled

from commands import ADDER, succeed, write_spec
from napc.cli import main
from napc_runtime import toolchain


def export(*words):
    return main(["export", str(SPEC), *map(str, words)])


def test_the_default_folder_and_the_warning_about_weights(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert export("--format", "cuda", "--name", "gpu", "--no-gradient") == 0
    printed = capsys.readouterr()
    assert "build/gpu-cuda/napc_gpu.h" in printed.out
    assert "untrained; pass --weights, or call napc_gpu_load_weights" in printed.err
    compiled("cpu").save("w.safetensors")
    assert export("--weights", "w.safetensors", "--no-gradient") == 0
    assert capsys.readouterr().err == ""
    assert f"{compiled('cpu').parameters.vector[0]!s}f" in (tmp_path / "build/motion-c/napc-tables.inc").read_text()


def test_exporting_again_drops_stale_plans_and_keeps_the_user_s_files(tmp_path):
    assert export("-o", tmp_path) == 0
    (tmp_path / "gradient_mine.c").write_text("int steps;\n")
    plan = min(tmp_path.glob("run_*"))
    written = plan.stat().st_mtime_ns
    assert export("-o", tmp_path, "--no-gradient", "--no-step") == 0
    assert [path.name for path in tmp_path.glob("gradient_*")] == ["gradient_mine.c"]
    assert "napc_motion_step" not in (tmp_path / "napc_motion.h").read_text()
    assert plan.stat().st_mtime_ns == written


def test_edits_and_copies_survive_exporting_again(tmp_path, capsys):
    words = "-o", tmp_path, "--no-gradient", "--no-step"
    assert export(*words) == 0
    copy, cmake = tmp_path / "run_mine.c", tmp_path / "CMakeLists.txt"
    copy.write_bytes(min(tmp_path.glob("run_*")).read_bytes())
    cmake.write_bytes(cmake.read_bytes().replace(b"\n", b"\r\n"))  # as a checkout may
    assert export(*words) == 0 and copy.exists()
    cmake.write_text(edited := cmake.read_text() + "add_executable(app app.c)\n")
    assert export(*words) == 2 and cmake.read_text() == edited
    assert "or has been edited; pass --overwrite" in capsys.readouterr().err
    assert export(*words, "--overwrite") == 0 and cmake.read_text() != edited


def test_a_network_without_parameters_builds_without_warnings(tmp_path):
    spec = write_spec(tmp_path / "adder.yaml", ADDER)
    succeed("export", spec, "-o", tmp_path, "--no-gradient", "--no-step")
    assert toolchain.run(["gcc", "-O2", *WARNINGS, "-c", f"{tmp_path}/napc_adder.c", f"-o{tmp_path}/a.o"]) == ""


def test_a_file_of_the_user_s_is_not_overwritten(tmp_path, capsys):
    (tmp_path / "CMakeLists.txt").write_text("project(mine)\n")
    assert export("-o", tmp_path, "--no-gradient") == 2
    assert "CMakeLists.txt is not a file that napc wrote" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["project(mine)\n"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--name", "a*/b"], "takes only letters, digits and _"),
        (["--steps", "3"], "--steps does not apply to --format c, since each call brings its own steps"),
        (["--format", "onnx", "--no-step"], "--no-step does not apply to --format onnx"),
        (["--format", "onnx"], "run `napc train`, then pass --weights"),
        (["--weights", SPEC], "cannot read the weights in"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, capsys, words, message):
    assert export("-o", tmp_path / "out.onnx", *words) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out.onnx").exists()
