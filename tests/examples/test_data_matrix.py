"""The Data Matrix example, on a few synthetic codes."""

import shutil
from argparse import Namespace
from functools import partial

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import grey_dilation

import napc
from benchmarks import pages
from examples.data_matrix import binarization, codes, threshold
from napc.learn.files import Files

ONE_PLAN = {"layout": {"cpu": {"plan": "examples"}}, "backend": "cpu"}  # so that few kernels are built


@pytest.fixture
def code():
    return codes.scanned(np.random.default_rng(0))


def test_a_scan_reads_as_its_content_and_no_other(code):
    assert codes.readable(code.scan, code.content) and codes.readable(code.cells, code.content)
    assert not codes.readable(code.scan, code.content[:-1])


def test_the_background_is_equation_8_1():
    levels = np.random.default_rng(0).uniform(0, 30, (33, 40)).astype(np.float32)
    levels[20, 5] = 255
    distance = np.hypot(*np.mgrid[-15:16, -15:16])
    expected = grey_dilation(levels, footprint=distance <= 15, structure=-distance, mode="constant")
    np.testing.assert_allclose(threshold.background(levels), expected, rtol=1e-6)


def test_smoothing_leaves_the_valley_between_ink_and_paper():
    histogram = np.zeros(256, int)
    histogram[[58, 62, 98, 102]] = 100
    assert threshold.modes(histogram)[::2] == (60, 100) and 62 < threshold.modes(histogram)[1] < 98


def test_the_threshold_copes_with_uneven_light_and_with_a_blank_picture(code):
    found = threshold.binarised(code.scan * np.linspace(0.7, 1, codes.SIDE, dtype=np.float32))
    assert np.abs(found - code.cells).mean() < 0.05
    for level in (0, 1):
        assert np.isfinite(threshold.binarised(np.full((8, 8), level, np.float32))).all()


def test_confidence_is_equation_8_4():
    assert [binarization.confidence(np.array(a)) for a in ([0, 1], [0.5], [0.25, 0.75])] == [1, 0, 0.75]


def test_the_shipped_weights_read_what_the_threshold_cannot():
    random = np.random.default_rng(0)
    fresh = [codes.scanned(random) for _ in range(16)]
    pictures = np.stack([codes.degraded(code, 1, random) for code in fresh])
    net = napc.compile("data_matrix", weights="data_matrix", **ONE_PLAN)

    def read(outputs):
        return sum(codes.readable(output, code.content) for output, code in zip(outputs, fresh, strict=True))

    assert read(net.run({"image": pictures[:, None]})["binary"][:, 0]) >= 15
    assert read(map(threshold.binarised, pictures)) <= 11


def test_the_example_publishes_what_it_prints(tmp_path, monkeypatch, capsys, code):
    Image.fromarray(codes.grey_levels(code.scan[1:])).save(tmp_path / "label.png")
    (tmp_path / "label.txt").write_bytes(code.content)
    (tmp_path / "docs").mkdir()
    page = shutil.copy(pages.DOCS / "results.md", tmp_path / "docs/results.md")
    monkeypatch.setattr(pages, "DOCS", page.parent)
    monkeypatch.setattr(binarization, "TRAINED_ON", 4)
    monkeypatch.setattr(binarization, "TESTED", 1)
    monkeypatch.setattr(Files, "write_plot", lambda *arguments: None)  # slow; the trainer's tests draw it
    monkeypatch.setattr(napc, "train", partial(napc.train, **ONE_PLAN))
    options = Namespace(data=tmp_path, out=tmp_path / "out", updates=2, weights=None, threads=1, publish=True)
    binarization.binarization(options)
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    assert "Photographs, of 1" in rows[0] and rows[2].endswith("| 1 (100.0%) |")
    assert "\n".join(rows) in page.read_text()
    assert (tmp_path / "docs/images/data_matrix.png").stat().st_size > 10_000
    assert not napc.compile(
        "data_matrix", weights=tmp_path / "specs/weights/data_matrix.safetensors"
    ).parameters.untrained


def test_a_folder_without_photographs(tmp_path):
    with pytest.raises(napc.ArgumentError, match="no picture has its content beside it"):
        binarization.photographs(tmp_path)
