"""What the examples' commands share: their options, their errors, training, and the report of a table and a picture."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import napc
from benchmarks import pages
from napc.learn.loop import Result
from napc_runtime.files import replacing, write_file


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
    except KeyboardInterrupt:
        sys.exit(130)


def train(options: argparse.Namespace, name: str | None, spec: str | Path, *data: Any, **settings: Any) -> Result:
    """A run with a name shows its progress, and leaves its weights, log and plot in `--out`."""
    files: dict[str, Any] = {"progress": False}
    if name:
        print(f"Training {name}", file=sys.stderr)
        files = {"out": options.out / f"{name}.safetensors", "overwrite": True}
    result = napc.train(spec, *data, threads=options.threads, **files | settings)
    if result.stopped == "interrupted":
        raise KeyboardInterrupt
    return result


def effort(result: Result) -> str:
    last, net = result.history[-1], result.net
    return (
        f"Trained for {last.seconds:.0f} s ({last.update:,} updates, {last.examples:,} examples) "
        f"on {pages.machine(net.threads)}, backend `{net.backend}`."
    )


def length(result: Result) -> str:
    """For a run that its seed repeats, on any machine up to rounding."""
    last = result.history[-1]
    return f"Trained for {last.update:,} updates ({last.examples:,} examples), backend `{result.net.backend}`."


def ship(options: argparse.Namespace, name: str) -> None:
    """If asked to publish, puts the weights of that run among the shipped ones."""
    if options.publish:
        file = f"{name}.safetensors"
        write_file(pages.DOCS.parent / "specs/weights" / file, (options.out / file).read_bytes())


def report(options: argparse.Namespace, name: str, text: str, figure: Figure | None = None, caption: str = "") -> None:
    """Prints the text and saves the picture. If asked, puts both between the markers of docs/results.md."""
    print(f"\n{name}\n\n{text}\n")
    if figure:
        with replacing(picture := options.out / f"{name}.png") as file:
            figure.savefig(file, format="png", pil_kwargs={"optimize": True})
        print(f"Wrote {picture}")
        text += f"\n\n![{caption}](images/{picture.name})"
        if options.publish:
            write_file(pages.DOCS / "images" / picture.name, picture.read_bytes())
    if options.publish:
        pages.publish(pages.DOCS / "results.md", name, text)
