"""Nothing is lost: NaNs, signals, resuming, and files that do not fit."""

import csv
import json
import os
import signal
import sys
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from training import NETWORK, SPEC, figures, interrupted, pictures, refusal, train

import napc
from napc.learn.files import Files
from napc.learn.loop import Loop, TrainingError
from napc_runtime.parameters import read_weights, write_weights


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.setattr(Files, "write_plot", lambda *arguments: None)  # slow; the command's tests draw it
    return tmp_path / "run.safetensors"


def stored(path):
    return napc.compile(NETWORK, "cpu", weights=path).parameters.vector


@pytest.mark.parametrize(
    "settings",
    [
        {"rate": 0.3},
        {"optimizer": "momentum", "patch": 4},
        {"optimizer": "rprop", "batch": 4, "renew": 0.3},
        {"optimizer": "muon"},
        {"batches": [(pictures(2, seed=seed), pictures(2)) for seed in range(3)], "degrade": [{"noise": 0.1}]},
    ],
)
def test_resuming_after_ctrl_c_equals_the_uninterrupted_run(out, monkeypatch, settings):
    settings = {"updates": 20, "validate_every": 4, **settings}
    whole, handler = train(**settings), signal.getsignal(signal.SIGINT)
    for after in (7, 12):
        part = interrupted(monkeypatch, after, out=out, resume=True, **settings)
        assert (part.stopped, part.history[-1].update) == ("interrupted", after)
        assert (stored(out) == part.net.parameters.vector).all()
    for _ in range(2):  # a finished run stays as it is
        resumed = train(out=out, resume=True, **settings)
        np.testing.assert_array_equal(figures(resumed.history), figures(whole.history))
        assert (stored(out) == whole.net.parameters.vector).all()
    with out.with_suffix(".log.csv").open() as log:
        assert [int(row["update"]) for row in csv.DictReader(log)] == [0, 4, 8, 12, 16, 20]
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_run_that_dies_while_saving_leaves_the_last_checkpoint(out, monkeypatch):
    replace, saved = Path.replace, []

    def dying(partial, path):
        if "checkpoint" in path.name:
            saved.append(path)
        if len(saved) == 6:
            partial.write_bytes(partial.read_bytes()[:100])
            raise SystemExit
        return replace(partial, path)

    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        patched.setattr(Path, "replace", dying)
        train(out=out, checkpoint_every=0)
    assert '"update": 4,' in read_weights(saved[0])[1]["state"]
    assert (train(out=out, resume=True).net.parameters.vector == train().net.parameters.vector).all()


def test_the_best_weights_reproduce_the_reported_loss(out):
    # The held-out task is another, so its loss turns upwards.
    images, targets = pictures(seed=1), 0.3 + 0.4 * pictures(seed=1)
    result = train(inputs=pictures(), validation=(images, targets), out=out, updates=60, rate=0.1)
    assert 0 < result.best.update < 60
    assert result.best.validation_loss == min(record.validation_loss for record in result.history)
    outputs = napc.compile(NETWORK, "cpu", weights=out).run({"image": images}, every_step=True)["clean"]
    by_step = ((outputs - targets[:, None]) ** 2).mean(axis=(0, 2, 3, 4))
    assert np.average(by_step, weights=[1, 2, 3]) == pytest.approx(result.best.validation_loss, rel=1e-5)
    assert [by_step[-1], *by_step] == pytest.approx([result.best.last_step_loss, *result.step_losses[:3]], rel=1e-5)
    assert float(read_weights(out)[1]["validation_loss"]) == result.best.validation_loss


def test_a_nan_in_the_data_stops_the_run_and_it_resumes_once_repaired(out):
    batches = [(pictures(2, seed=seed), pictures(2)) for seed in range(8)]
    batches[5][1][1, 0, 0, 0] = np.nan
    with pytest.raises(TrainingError, match=r'update 6: target "clean" holds a NaN.*weights are in .*run') as raised:
        train(batches=batches, out=out)
    assert raised.value.result.best.update == 5
    assert (stored(out) == train(batches=iter(batches[:5])).net.parameters.vector).all()
    batches[5] = batches[0]
    resumed = train(batches=batches, out=out, resume=True)
    assert (resumed.net.parameters.vector == train(batches=batches).net.parameters.vector).all()


@pytest.mark.parametrize("validation", [0, 4])
def test_a_run_that_diverges_keeps_weights_that_work(out, validation):
    settings = {"inputs": pictures(), "targets": {"kind": np.arange(24) % 3}, "validation": validation, "out": out}
    settings |= {"optimizer": "momentum", "clip": 0, "validate_every": 1}
    assert "training has diverged; lower `rate`" in refusal(TrainingError, **settings, rate=1e9)
    outputs = napc.compile(NETWORK, "cpu", weights=out).run({"image": pictures()})["kind"]
    assert np.isfinite(outputs**2).all()
    assert train(**settings, rate=0.1, resume=True).stopped == "updates"


def test_a_run_that_fails_at_once_leaves_no_files(out):
    assert "update 1: input" in refusal(TrainingError, batches=[(np.nan * pictures(), pictures())], out=out)
    assert not list(out.parent.iterdir())


def test_earlier_files_are_replaced_only_when_asked(out):
    train(out=out)
    before = out.read_bytes()
    assert "exists; pass --resume to go on with that run, --overwrite" in refusal(out=out, seed=1)
    assert "was trained with seed: 0, not 1" in refusal(out=out, seed=1, resume=True)
    out.with_suffix(".checkpoint.safetensors").unlink()
    assert "run.safetensors exists; pass --overwrite" in refusal(out=out, resume=True)
    assert "cannot write" in refusal(out=out / "inside.safetensors")
    assert out.read_bytes() == before
    assert (train(out=out, seed=1, overwrite=True).net.parameters.vector == stored(out)).all()


@pytest.mark.parametrize("suffix", [".safetensors", ".log.csv", ".loss.png"])
def test_resuming_replaces_no_foreign_or_special_file(out, suffix):
    train(out=out)
    (path := out.with_suffix(suffix)).write_text("the user's own")
    assert f"cannot resume: {path} is write-protected, or not as training left it" in refusal(out=out, resume=True)
    assert path.read_text() == "the user's own"
    path.unlink()
    os.mkfifo(path)
    assert "it is a pipe" in refusal(out=out, overwrite=True)


def test_resuming_never_loses_the_weights_that_a_stop_kept(out, monkeypatch):
    settings = {"out": out, "validate_every": 50, "resume": True}
    for stop in (train, partial(interrupted, monkeypatch, 7)):
        kept = stop(**settings)
        assert kept.best.update > 0
        assert train(**settings, updates=20, rate=1000).best.update == kept.best.update
        assert (stored(out) == kept.net.parameters.vector).all()
        for path in out.parent.iterdir():
            path.unlink()
    kept = interrupted(monkeypatch, 7, **settings)
    monkeypatch.setattr(Loop, "_move", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        train(**settings)
    assert (stored(out) == kept.net.parameters.vector).all()


def test_resuming_with_other_data_or_another_network_is_refused(out):
    train(out=out)
    before, other = {path: path.read_bytes() for path in out.parent.iterdir()}, deepcopy(SPEC)
    other["layers"][0]["features"][1]["transfer"] = "tanh"
    for change in ({"targets": pictures() / 2}, {"spec": other}):
        assert "its constants or the data have changed" in refusal(out=out, resume=True, updates=20, **change)
    assert {path: path.read_bytes() for path in out.parent.iterdir()} == before


def test_checkpoints_and_weights_that_do_not_fit(out):
    def resuming(**settings):
        return refusal(napc.BundleError, out=out, resume=True, **settings)

    train(out=out)
    other, checkpoint = deepcopy(SPEC), out.with_suffix(".checkpoint.safetensors")
    other["layers"][0]["features"][1]["projections"]["input"]["window"] = 5
    mismatch = 'another network: parameter "pixels.state.input.weights" has shape [2, 1, 5, 5], but got [2, 1, 3, 3]'
    assert mismatch in resuming(spec=other) and mismatch in refusal(napc.BundleError, spec=other, weights=out)
    assert "is a checkpoint, for --resume" in refusal(napc.BundleError, weights=checkpoint)
    arrays, metadata = read_weights(checkpoint)
    write_weights(checkpoint, arrays, metadata | {"napc_checkpoint": "2"})
    assert "has checkpoint format 2, and this napc reads up to 1; upgrade napc" in resuming()
    write_weights(checkpoint, arrays, metadata | {"state": "{"})
    assert "is damaged" in resuming()
    for change in ({"best": 99}, {"update": "3"}, {"span": [1]}, {"seconds": None}, {"span": [9, 2]}):
        write_weights(checkpoint, arrays, metadata | {"state": json.dumps(json.loads(metadata["state"]) | change)})
        assert "is damaged" in resuming()
    for history in (np.zeros((0, 8)), np.zeros((1, 1)), np.full((1, 8), np.inf), np.zeros(())):
        write_weights(checkpoint, arrays | {"history": history}, metadata)
        assert "is damaged" in resuming()
    checkpoint.write_bytes(out.read_bytes())
    assert "is not a checkpoint" in resuming()
    checkpoint.write_bytes(out.read_bytes()[:50])
    assert "cannot read the weights" in resuming()
