"""The manual's snippets run as they stand, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from commands import call
from napc.bundle.layout_file import load_layout
from napc.spec import load_network
from videos import colours, write_video

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SHORTER = {"--updates 2000": "--updates 100", "--budget 30": "--budget 1", "--prebuild": ""}


def snippets(page):
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("page", "spec"),
    [("README.md", "glow.yaml"), ("docs/tutorial.md", "cleaner.yaml"), ("docs/python.md", None), ("docs/jax.md", None)],
)
def test_a_page_can_be_followed(page, spec, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for number, name in enumerate(["photo.jpg", "photos/a.png", "photos/b.jpg", "photos/c.png", "scan.pdf"]):
        clouds = gaussian_filter(np.random.default_rng(number).normal(size=(60 + number, 80)), 4)
        Image.fromarray(np.uint8(np.clip(128 + 600 * clouds, 0, 255))).save(name)
    write_video("clip.mp4", colours())
    for language, text in snippets(page):
        if language == "yaml":
            Path(spec).write_text(text)
        elif language == "python":
            exec(text, {})
        else:
            for long, short in SHORTER.items():
                text = text.replace(long, short)
            for line in text.splitlines():
                program, *words = shlex.split(line, comments=True)
                if program in ("make", "pip"):
                    continue
                result = call(*words)
                assert (program, result.status) == ("napc", 0), result.err
                assert "-o" not in words or Path(words[words.index("-o") + 1]).exists()


def test_the_references_first_examples_are_sound(tmp_path):
    for page in ("spec-language", "layouts"):
        (tmp_path / f"{page}.yaml").write_text(snippets(f"docs/{page}.md")[0][1])
    assert list(load_network(tmp_path / "spec-language.yaml").outputs) == ["clean"]
    assert load_layout(load_network("reconstruction"), tmp_path / "layouts.yaml").cpu.plan == "examples"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
