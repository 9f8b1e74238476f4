"""The Data Matrix example, on a few synthetic codes."""

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import grey_dilation

import napc
from examples.data_matrix import binarization, camera, codes, threshold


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
    histogram[[58, 60, 62, 98, 100, 102]] = 50, 100, 50, 50, 100, 50
    assert threshold.modes(histogram)[::2] == (60, 100) and 62 < threshold.modes(histogram)[1] < 98


def test_the_threshold_copes_with_uneven_light_and_with_a_blank_picture(code):
    found = threshold.binarised(code.scan * np.linspace(0.7, 1, codes.SIDE, dtype=np.float32))
    assert codes.readable(found, code.content)
    for level in (0, 1):
        assert np.isfinite(threshold.binarised(np.full((8, 8), level, np.float32))).all()


def test_confidence_is_equation_8_4():
    assert [binarization.confidence(np.array(a)) for a in ([0, 1], [0.5], [0.25, 0.75])] == [1, 0, 0.75]


def test_the_shipped_weights_read_what_the_threshold_cannot():
    random = np.random.default_rng(0)
    fresh = [codes.scanned(random) for _ in range(16)]
    pictures = np.stack([codes.degraded(code, 0.5, random) for code in fresh])
    net = napc.compile("data_matrix", weights="data_matrix")

    def read(outputs):
        return sum(codes.readable(output, code.content) for output, code in zip(outputs, fresh, strict=True))

    assert read(net.run({"image": pictures[:, None]})["binary"][:, 0]) >= 15
    assert read(map(threshold.binarised, pictures)) <= 11


def test_the_shipped_weights_read_most_synthetic_photographs():
    random, net = np.random.default_rng(0), napc.compile("data_matrix", weights="data_matrix")
    taken = [camera.photographed(random) for _ in range(30)]
    assert sum(codes.readable(p.cells, p.content) for p in taken) >= 28
    assert sum(codes.readable(net.run({"image": p.picture})["binary"][0, 0], p.content) for p in taken) >= 20


def test_the_example_publishes_what_it_prints(tmp_path, monkeypatch, published, code):
    Image.fromarray(codes.grey_levels(code.scan[1:])).save(tmp_path / "label.png")
    (tmp_path / "label.txt").write_bytes(code.content)
    monkeypatch.setattr(binarization, "TRAINED_ON", 4)
    monkeypatch.setattr(binarization, "TESTED", 1)
    rows = published(binarization.binarization, "data_matrix", data=tmp_path, updates=2, weights=None, validate=False)
    assert "Real photographs, of 1" in rows[0] and rows[2].endswith("| 1 (100.0%) |")
    shipped = tmp_path / "specs/weights/data_matrix.safetensors"
    assert not napc.compile("data_matrix", weights=shipped).parameters.untrained


def test_a_folder_without_photographs(tmp_path):
    with pytest.raises(napc.ArgumentError, match="no picture has its content beside it"):
        binarization.photographs(tmp_path)
