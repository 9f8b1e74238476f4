"""Writing pictures, and the pages of a TIFF or a PDF, on synthetic arrays."""

import tracemalloc

import numpy as np
import pypdfium2
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from commands import read_pages
from napc.images import Encoding, read_picture, write_picture, writing_pages, written_by_napc
from napc_runtime.errors import ArgumentError
from test_images import BYTES, DEEP, assert_reads


@pytest.mark.parametrize("name", ["new folder/é.png", "a.TIF"])
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_written_channels(tmp_path, name, count):
    write_picture(tmp_path / name, BYTES[:count] / 255)
    expected = BYTES[:3].transpose(1, 2, 0) if count == 3 else np.concatenate(BYTES[:count], axis=1)
    with Image.open(tmp_path / name) as image:
        assert_array_equal(image, expected)


@pytest.mark.filterwarnings("error")
def test_range_is_black_to_white(tmp_path):
    write_picture(tmp_path / "a.png", [[[-np.inf, -3, -2, 0.5, 2, 3e38, np.nan]]], (-2, 2))
    assert_reads(tmp_path / "a.png", np.array([[[0, 0, 0, 159, 255, 255, 0]]]) / 255)


def test_npy_output_keeps_floats_and_has_ordinary_permissions(tmp_path):
    array = DEEP / np.float32(-7)
    write_picture(tmp_path / "a.NPY", array, (0, 1))
    assert_array_equal(np.load(tmp_path / "a.NPY"), array, strict=True)
    (tmp_path / "ordinary").touch()
    assert (tmp_path / "a.NPY").stat().st_mode == (tmp_path / "ordinary").stat().st_mode


@pytest.mark.parametrize(
    ("name", "shape", "limits", "message"),
    [
        ("a.txt", (1, 2, 2), (0, 1), 'cannot write ".txt" files; end the name in .png'),
        ("a.png", (2, 2), (0, 1), r"shape \[2, 2\]; a picture is \[C, H, W\]"),
        ("a.png", (1, 2, 2), (1, 1), "gives black and white the same value"),
        ("a.jpg", (1, 1, 70000), (0, 1), "when writing"),
    ],
)
def test_a_failed_write_leaves_the_old_file_alone(tmp_path, name, shape, limits, message):
    (tmp_path / name).write_text("old")
    with pytest.raises(ArgumentError, match=f"{name}: .*{message}"):
        write_picture(tmp_path / name, np.zeros(shape), limits)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("planes", [BYTES, DEEP])
@pytest.mark.parametrize("count", [1, 3, 4])
def test_depth_opacity_and_resolution_come_back(tmp_path, suffix, planes, count):
    path, values = tmp_path / f"a{suffix}", planes[:count] / np.iinfo(planes.dtype).max
    write_picture(path, values, dpi=(204, 98), encoding=Encoding(8 * planes.itemsize, rgba=True))
    assert_reads(path, values)
    with Image.open(path) as image:
        assert_allclose(np.float64(image.info["dpi"]), (204, 98), atol=0.02)
    assert written_by_napc(path)


@pytest.mark.parametrize("suffix", [".tif", ".pdf"])
def test_each_page_has_its_own_size_depth_and_resolution(tmp_path, suffix):
    random = np.random.default_rng(0)
    pages = [
        (random.random((1, *random.integers(9, 400, 2))) > 0.5, tuple(random.integers(50, 700, 2))) for _ in range(20)
    ]
    with writing_pages(path := tmp_path / f"a{suffix}", Encoding()) as add_page:
        for planes, dpi in pages:
            add_page(planes.astype(np.float32), (0, 1), tuple(map(float, dpi)))
        add_page(np.full((3, 8, 8), [[[0.8]], [[0.2]], [[0.4]]]), (0, 1), None)
    *found, last = read_pages(path, 3)
    for page, (planes, dpi) in zip(found, pages, strict=True):
        assert_array_equal(page.planes[:1], planes)
        assert_allclose(page.dpi, dpi, atol=0.01)
    assert_allclose(last.planes[:, 0, 0], [0.8, 0.2, 0.4], atol=2 / 255)
    assert written_by_napc(path)
    if suffix == ".pdf":
        assert path.read_bytes().count(b"CCITTFaxDecode") == 20
    else:
        with Image.open(path) as image:
            assert (image.mode, image.info["compression"]) == ("1", "group4")


def test_a_pdf_page_is_turned_and_one_without_a_scan_has_300_dpi(tmp_path):
    Image.fromarray(BYTES[0] > 127).save(tmp_path / "scan.pdf", dpi=(200, 100))
    with pypdfium2.PdfDocument(tmp_path / "scan.pdf") as document:
        document[0].set_rotation(90)
        document.new_page(72, 144)
        document.save(tmp_path / "a.pdf")
    turned, blank = read_pages(tmp_path / "a.pdf", 1)
    assert_array_equal(turned.planes[0], np.rot90(BYTES[0] > 127, -1))
    assert (turned.dpi, blank.dpi, blank.planes.shape, blank.planes.min()) == ((100, 200), (300, 300), (1, 600, 300), 1)


def test_one_bit_on_request_is_a_threshold_and_eight_stay_eight(tmp_path):
    write_picture(tmp_path / "a.png", [[[-1, 0.49, 0.51, np.nan]]], encoding=Encoding(1))
    write_picture(tmp_path / "a.tif", [[[0.0, 1]]], encoding=Encoding(8))
    assert_reads(tmp_path / "a.png", [[[0, 0, 1, 0]]])
    with Image.open(tmp_path / "a.png") as one, Image.open(tmp_path / "a.tif") as eight:
        assert (one.mode, eight.mode) == ("1", "L")


def test_a_large_picture_is_converted_without_a_second_copy(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (1500, 2000, 4), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    tracemalloc.start()
    try:
        planes = read_picture(tmp_path / "a.tif", 3)
        write_picture(tmp_path / "b.bmp", planes)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.8 * planes.nbytes
    assert_allclose(read_picture(tmp_path / "b.bmp", 3), planes, atol=0.501 / 255)


@pytest.mark.parametrize(("shape", "bits"), [((1, 20_000, 1), 8), ((1, 20_000, 1), 16), ((1, 1, 1_000_001), 8)])
def test_a_png_may_be_a_thin_strip_of_noise(tmp_path, shape, bits):
    planes = np.random.default_rng(0).random(shape, np.float32)
    write_picture(tmp_path / "a.png", planes, encoding=Encoding(bits))
    assert np.abs(read_picture(tmp_path / "a.png", 1) - planes).max() < 2.0**-bits
