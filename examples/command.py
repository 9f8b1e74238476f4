"""What the examples' commands share: their options, their errors, and the report of a table and a picture."""

from __future__ import annotations

import argparse
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

import napc
from benchmarks import pages


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--out", type=Path, default=Path("build/examples"), help="default: %(default)s")
    options.add_argument("--threads", type=int)
    options.add_argument("--publish", action="store_true", help="also write the results into the repository")
    return options


def run(example: Callable[[argparse.Namespace], None], options: argparse.ArgumentParser) -> None:
    try:
        example(options.parse_args())
    except (napc.NapcError, napc.SpecError, OSError) as error:
        sys.exit(str(error))


def report(options: argparse.Namespace, name: str, text: str, figure: Figure, caption: str) -> None:
    """Prints the text and saves the picture. If asked, puts both between the markers of docs/results.md."""
    print(f"\n{name}\n\n{text}\n")
    picture = options.out / f"{name}.png"
    options.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(picture)
    print(f"Wrote {picture}")
    if options.publish:
        (pages.DOCS / "images").mkdir(exist_ok=True)
        shutil.copy(picture, pages.DOCS / "images")
        pages.publish(pages.DOCS / "results.md", name, f"{text}\n\n![{caption}](images/{picture.name})")
