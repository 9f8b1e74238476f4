"""The reconstruction examples, for two updates on synthetic digits; and the download, from a local server."""

import gzip
import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from drawn import drawn_digits

import napc
from examples import mnist
from examples.reconstruction import classical, denoise, experiment, occlusion, sequences, super_resolution

DIGITS = np.random.default_rng(0).integers(0, 2, (10, 7, 7), np.uint8).repeat(4, 1).repeat(4, 2) * np.uint8(255)
IDX = bytes([0, 0, 8, 3]) + np.array(DIGITS.shape, ">u4").tobytes() + DIGITS.tobytes()
NAME = "t10k-images-idx3-ubyte"


@pytest.mark.parametrize(
    ("example", "name", "baseline"),
    [
        (occlusion.occlusion, "occlusion", "Biharmonic"),
        (denoise.denoise, "denoise", "Total variation"),
        (sequences.sequences, "sequence_low", "Single frame"),
        (super_resolution.super_resolution, "super_resolution", "Feed-forward"),
    ],
)
def test_an_example_publishes_what_it_prints(tmp_path, monkeypatch, published, example, name, baseline):
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(IDX))
    (tmp_path / NAME).write_bytes(IDX)
    monkeypatch.setattr(sequences, "LEVELS", {"low": sequences.LEVELS["low"]})
    assert any(baseline in row for row in published(example, name, data=tmp_path, updates=2))
    spec = name if name == "super_resolution" else "reconstruction"
    assert not napc.compile(spec, weights=tmp_path / f"specs/weights/{name}.safetensors").parameters.untrained


@pytest.mark.parametrize(
    ("name", "spec", "degradations"),
    [
        ("occlusion", "reconstruction", [occlusion.SQUARE]),
        ("denoise", "reconstruction", denoise.NOISE),
        *((f"sequence_{level}", "reconstruction", sequences.degradations(level)) for level in sequences.LEVELS),
        ("super_resolution", "super_resolution", super_resolution.SHRINK),
    ],
)
def test_the_shipped_weights_halve_the_error_of_drawn_digits(name, spec, degradations):
    digits = super_resolution.binarised(drawn_digits()) if spec == "super_resolution" else drawn_digits()
    degraded, clean = experiment.problem(digits, degradations)
    (found,) = napc.compile(spec, weights=name).run({"image": degraded}).values()
    given = degraded[:, -1] if degraded.ndim == 5 else classical.enlarged(degraded, clean.shape[-1])
    assert experiment.error(found, clean) < experiment.error(given, clean) / 2


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The file that a server on this machine offers in the mirror's place."""
    (tmp_path / "served").mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(mnist, "MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(mnist, "CHECKSUMS", {NAME: hashlib.sha256(IDX).hexdigest()})
        monkeypatch.setattr(mnist.platformdirs, "user_cache_path", lambda name: tmp_path / "cache")
        yield tmp_path / "served" / f"{NAME}.gz"
        server.shutdown()


def test_the_download_is_made_once(served):
    served.write_bytes(gzip.compress(IDX))
    assert (mnist.load("t10k", "images", None) == DIGITS).all()
    served.unlink()
    assert (mnist.load("t10k", "images", None) == DIGITS).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "404"), (gzip.compress(IDX[1:]), "its checksum is not MNIST's"), (gzip.compress(IDX)[:50], "ended before")],
    ids=["missing", "other", "cut"],
)
def test_a_bad_download_is_not_kept(served, tmp_path, content, message):
    if content:
        served.write_bytes(content)
    with pytest.raises(napc.ArgumentError, match=f"cannot download .*{message}.*pass --data"):
        mnist.load("t10k", "images", None)
    assert not (tmp_path / "cache").exists()


def test_a_folder_without_the_files(tmp_path):
    with pytest.raises(napc.ArgumentError, match="No such file or directory; pass --data a folder that holds"):
        mnist.load("train", "labels", tmp_path)
