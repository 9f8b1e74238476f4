"""Runs that are killed, and runs under a real MPI on this machine."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from training import CLIPS, GROWING, NETWORK, TEXT, figures, pictures, train

import napc
from napc.learn.files import Files
from napc.learn.loop import Loop

MPIEXEC = Path(sys.executable).with_name("mpiexec")
RECIPES = {
    "plain": {"batch": 5},
    "general": {"batch": 7, "masks": pictures(seed=1), "activity": {"strength": 0.1}, "metric": "error_rate"},
    "idle_rank": {"batch": 1, "validation": 0, "optimizer": "momentum", "masks": pictures(seed=1)},
    "pool": GROWING | {"batch": 5, "validation": {"targets": GROWING["targets"]}, "metric": "psnr"},
    "clips": CLIPS | {"metric": "f_measure"},
}


def main(folder, recipes, fault=""):
    """What each process runs. At the sixth update, the last rank meets the fault."""
    move = Loop._move

    def faulty(loop, *arguments):
        if loop.state.update == 5 and loop.ranks.rank == loop.ranks.count - 1:
            signal.raise_signal(signal.Signals[fault])
        move(loop, *arguments)

    Files.write_plot = lambda *arguments: None  # slow; the command's tests draw it
    Loop._move = faulty if fault else move
    for name in recipes.split(","):
        result = train(out=Path(folder, f"{name}.safetensors"), resume=True, checkpoint_every=0, **RECIPES[name])
        np.save(Path(folder, f"{name}.{os.environ.get('PMI_RANK', 0)}.npy"), figures(result.history))


def launch(ranks, *arguments):
    launcher = [MPIEXEC, "-launcher", "fork", "-n", str(ranks)] if ranks > 1 else []
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [*launcher, sys.executable, __file__, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def assert_like_one_process(folder, name, ranks):
    expected, spec = train(**RECIPES[name]), RECIPES[name].get("spec", NETWORK)
    for rank in range(ranks):
        np.testing.assert_allclose(np.load(folder / f"{name}.{rank}.npy"), figures(expected.history), rtol=1e-4)
    found = napc.compile(spec, "cpu", weights=folder / f"{name}.safetensors").parameters.vector
    np.testing.assert_allclose(found, expected.net.parameters.vector, atol=1e-5)


needs_mpi = pytest.mark.skipif(not MPIEXEC.exists(), reason="needs the packages mpich and mpi4py")


@needs_mpi
@pytest.mark.parametrize("fault", ["SIGKILL", "SIGUSR1"])
def test_a_rank_that_dies_ends_the_job_and_the_checkpoint_resumes(tmp_path, fault):
    first = "pool" if fault == "SIGKILL" else "clips"
    died = launch(2, tmp_path, first, fault)
    assert died.returncode != 0 and not list(tmp_path.glob("*.npy"))
    assert ("ZeroDivisionError" in died.stderr) == (fault == "SIGUSR1")
    names = list(RECIPES) if fault == "SIGKILL" else [first]
    assert (tmp_path / f"{first}.checkpoint.safetensors").exists()
    resumed = launch(2, tmp_path, ",".join(names))
    assert resumed.returncode == 0, resumed.stderr
    for name in names:
        assert_like_one_process(tmp_path, name, 2)


def test_the_command_outlives_its_terminal(tmp_path):
    (tmp_path / "spec.yaml").write_text(TEXT)
    np.save(tmp_path / "clean.npy", pictures())
    script = """if True:
        import sys; from napc.cli import main; from napc.learn.loop import Loop
        def hang_up():
            print("@", flush=True)
            sys.stdin.read()
        move = Loop._move
        Loop._move = lambda loop, *rest: (loop.state.update == 2 and hang_up(), move(loop, *rest))
        sys.exit(main("train spec.yaml --target clean.npy --degrade noise=0.2 --updates 9 --backend cpu".split()))"""
    ours, theirs = pty.openpty()
    streams = {"stdin": subprocess.PIPE, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **streams) as run:
        os.close(theirs)
        while b"@" not in os.read(ours, 4096):
            pass
        os.close(ours)
        run.send_signal(signal.SIGHUP)
    assert run.returncode == 0
    assert (tmp_path / "tiny.log.csv").read_text().splitlines()[-1].startswith("9,")


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_saves_before_it_ends_the_process(tmp_path, name):
    assert launch(1, tmp_path, "plain", name).returncode == -signal.Signals[name]
    assert (tmp_path / "plain.log.csv").read_text().splitlines()[-1].startswith("6,30,")


def test_mpirun_without_mpi4py_is_refused(monkeypatch):
    monkeypatch.setenv("PMI_RANK", "0")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(napc.BackendError, match=r"needs mpi4py .*pip install 'napc\[mpi\]'"):
        train()


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, lambda *arguments: 1 / 0)  # stands for any exception on one rank alone
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    main(*sys.argv[1:])
