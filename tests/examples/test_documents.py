"""The document binariser, on synthetic pages."""

import numpy as np
import pytest
from PIL import Image

import napc
from commands import succeed
from examples.documents import a4, binarize, dibco, synthetic
from napc.images import write_picture


@pytest.fixture
def folder(tmp_path):
    """In the contests' published form."""
    for year in (2009, 2012):
        page = synthetic.sample((100, 130), 30, seed=year)
        (tmp_path / f"pages/DIBCO{year}").mkdir(parents=True)
        Image.fromarray(np.uint8(255 * page.image)).save(tmp_path / f"pages/DIBCO{year}/H01.bmp")
        Image.fromarray(~page.ink).save(tmp_path / f"pages/DIBCO{year}/H01_estGT.tiff")
    return tmp_path / "pages"


def test_the_f_measure():
    assert dibco.f_measure(np.array([1, 1, 0, 0], bool), np.array([1, 0, 1, 1], bool)) == pytest.approx(40)


def test_pages_pair_up_with_their_truth(folder):
    pages = dibco.read_pages(folder)
    assert [(page.year, page.name) for page in pages] == [(2009, "H01"), (2012, "H01")]
    assert (pages[1].ink == synthetic.sample((100, 130), 30, seed=2012).ink).all()
    with pytest.raises(napc.ArgumentError, match="no pages of 2014; pass --data"):
        dibco.of_years(pages, (2014,))


def test_the_shipped_weights_beat_otsu_on_a_stained_page(tmp_path):
    page = synthetic.sample((301, 423), 38, seed=1)
    write_picture(tmp_path / "scan.jpg", page.image[None])
    succeed("run", "document_binarization", tmp_path / "scan.jpg", "-o", tmp_path / "clean.png")
    found = dibco.f_measure(np.asarray(Image.open(tmp_path / "clean.png")) < 128, page.ink)
    assert found > max(90, dibco.f_measure(binarize.otsu(page.image), page.ink))


@pytest.mark.parametrize("level", [0.3, 1])
def test_blank_paper_stays_blank(level):
    net = napc.compile("document_binarization", weights="document_binarization")
    assert net.run({"image": np.full((70, 90), level, np.float32)})["page"].min() > 0.99


def test_the_example_publishes_what_it_prints(folder, published):
    rows = published(binarize.binarize, "document_binarization", data=folder, updates=2, validate=False)
    assert "2012 (1 page)" in rows[0] and (folder.parent / "specs/weights/document_binarization.safetensors").exists()


def test_the_page_is_timed(published, monkeypatch):
    monkeypatch.setattr(a4, "A4", (120, 90))
    monkeypatch.setattr(a4, "RUNS", 1)
    assert "90x120" in published(a4.a4, None)[0]
