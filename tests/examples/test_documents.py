"""The document binariser, on synthetic pages."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

import napc
from commands import succeed
from examples.documents import a4, binarize, dibco, patches, reading, synthetic
from napc.images import write_picture

RELEASED = Path(__file__).parents[1] / "stored/document_binarization.safetensors"


@pytest.fixture(scope="module")
def ink_of():
    net = napc.compile("document_binarization")
    return lambda scan: net.run({"image": np.float32(scan).clip(0, 1)})["page"][0, 0] < 0.5


def noise(shape, deviation=0.012):
    return np.random.default_rng(0).normal(0, deviation, shape)


@pytest.fixture
def folder(tmp_path):
    """In the contests' published form."""
    for year in (2009, 2014):
        page = synthetic.sample((100, 130), 30, seed=year)
        (tmp_path / f"pages/DIBCO{year}").mkdir(parents=True)
        Image.fromarray(np.uint8(255 * page.image)).save(tmp_path / f"pages/DIBCO{year}/H01.bmp")
        Image.fromarray(~page.ink).save(tmp_path / f"pages/DIBCO{year}/H01_estGT.tiff")
    return tmp_path / "pages"


def test_the_f_measure():
    assert dibco.f_measure(np.array([1, 1, 0, 0], bool), np.array([1, 0, 1, 1], bool)) == pytest.approx(40)


def test_pages_pair_up_with_their_truth(folder):
    pages = dibco.read_pages(folder)
    assert [(page.collection, page.name) for page in pages] == [("2009", "H01"), ("2014", "H01")]
    assert (pages[1].ink == synthetic.sample((100, 130), 30, seed=2014).ink).all()
    assert [[page.collection for page in part] for part in dibco.split(pages, ["2014"])] == [["2009"], ["2014"]]
    with pytest.raises(napc.ArgumentError, match="no pages of mcs; pass --data"):
        dibco.split(pages, ["mcs"])
    with pytest.raises(napc.ArgumentError, match="all pages are of 2009 or 2014"):
        dibco.split(pages, ["2009", "2014"])


def test_the_shipped_weights_beat_otsu_on_a_stained_page(tmp_path):
    page = synthetic.sample((301, 423), 38, seed=1)
    write_picture(tmp_path / "scan.jpg", page.image[None])
    succeed("run", "document_binarization", tmp_path / "scan.jpg", "-o", tmp_path / "clean.png")
    found = dibco.f_measure(np.asarray(Image.open(tmp_path / "clean.png")) < 128, page.ink)
    assert found > max(90, dibco.f_measure(binarize.otsu(page.image), page.ink))


@pytest.mark.parametrize("level", [0.3, 1])
@pytest.mark.parametrize("deviation", [0, 0.012])
def test_blank_paper_stays_blank(ink_of, level, deviation):
    assert not ink_of(level + noise((500, 700), deviation)).any()


@pytest.mark.parametrize(
    ("paper", "ink", "width", "deviation"), [(0.9, 0.24, 50, 0.012), (0.9, 0.1, 400, 0.012), (1, 0, 400, 0)]
)
def test_solid_black_stays_black(ink_of, paper, ink, width, deviation):
    solid = np.zeros((500, 700), bool)
    solid[50:450, 100 : 100 + width] = True
    assert dibco.f_measure(ink_of(np.where(solid, ink, paper) + noise(solid.shape, deviation)), solid) > 97.5


@pytest.fixture
def bordered(ink_of):
    """The ink that is found on a page with show-through and a dark surround at its left, and the true ink."""
    random = np.random.default_rng(0)
    front, back = (synthetic.printed((500, 700), 40, random) for _ in range(2))
    front[120:] = front[:, :100] = 0
    scan = 0.8 * (1 - 0.8 * gaussian_filter(front, 0.7)) * (1 - 0.3 * gaussian_filter(back[:, ::-1], 1.5))
    scan[:, :80] = 0.12
    return ink_of(scan + noise(scan.shape)), front


@pytest.mark.xfail(strict=True, reason="the shipped weights leave 1% of it black, in specks beside the text")
def test_a_dark_surround_is_left_out(bordered):
    assert bordered[0][:, :60].mean() < 0.005  # a rim may stay along the paper's edge


def test_show_through_far_from_ink_is_left_out(bordered):
    found, front = bordered
    assert found[150:, 80:].mean() < 0.005 and dibco.f_measure(found[:, 80:], front[:, 80:] > 0.5) > 85


def test_weights_of_the_released_spec_give_the_same_pages():
    scan = {"image": synthetic.sample((75, 101), 30, seed=1).image}
    now, then = (
        napc.compile(spec, "reference", RELEASED, {"sharpness": 1}).run(scan)["page"]
        for spec in ("document_binarization", "document_binarization_recurrent")
    )
    assert then.min() < 0.1 and then.max() > 0.9
    np.testing.assert_allclose(now, then, atol=1e-6)


def test_the_two_parts_that_train_make_the_whole_network():
    scan = {"image": synthetic.sample((48, 80), 30, seed=1).image}
    whole = napc.compile("document_binarization", "reference", constants={"sharpness": 1, "lean": 0})
    cues = napc.compile(patches.fixed_part(), "reference").run(scan)
    found = napc.compile(patches.learned_part(), "reference", whole.parameters).run(cues)
    np.testing.assert_allclose(found["page"], whole.run(scan)["page"], atol=1e-4)


def test_the_example_publishes_what_it_prints(folder, published, monkeypatch):
    monkeypatch.setattr(patches, "VARIETY", 1)
    rows = published(binarize.binarize, "document_binarization", data=folder, updates=2, validate=False, resume=False)
    assert "2014, mean of 1" in rows[0] and (folder.parent / "specs/weights/document_binarization.safetensors").exists()


def test_wrong_characters_are_counted():
    assert reading.wrong_characters("0n the\n\n tble,", "On the table") == 3


@pytest.mark.skipif(not shutil.which("tesseract"), reason="needs Tesseract")
def test_tesseract_reads_a_binarised_page(published, monkeypatch):
    monkeypatch.setattr(reading, "RESOLUTIONS", (200,))
    monkeypatch.setattr(reading, "STYLES", reading.STYLES[:1])
    for row in published(reading.reading, None, weights=None)[2:5]:
        assert int(row.split()[-2]) <= 3


def test_the_page_is_timed(published, monkeypatch):
    monkeypatch.setattr(a4, "A4", (120, 90))
    monkeypatch.setattr(a4, "RUNS", 1)
    assert "90x120" in published(a4.a4, None)[0]
