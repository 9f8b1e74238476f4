import shutil
from argparse import Namespace
from functools import partial

import pytest

import napc
from benchmarks import pages
from napc.learn.files import Files


@pytest.fixture
def published(tmp_path, monkeypatch, capsys):
    """Runs an example with --publish on a copy of the docs, checks the page and the picture, and gives the rows."""
    (tmp_path / "docs").mkdir()
    page = shutil.copy(pages.DOCS / "results.md", tmp_path / "docs/results.md")
    monkeypatch.setattr(pages, "DOCS", page.parent)
    monkeypatch.setattr(Files, "write_plot", lambda *arguments: None)  # slow; the trainer's tests draw it
    # One plan for every batch size, so that few kernels are built.
    monkeypatch.setattr(napc, "train", partial(napc.train, layout={"cpu": {"plan": "examples"}}, backend="cpu"))

    def run(example, picture, **options):
        example(Namespace(out=tmp_path / "out", threads=1, publish=True, **options))
        rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
        assert rows and set(rows) <= set(page.read_text().splitlines())
        assert picture is None or (page.parent / f"images/{picture}.png").stat().st_size > 5000
        return rows

    return run
