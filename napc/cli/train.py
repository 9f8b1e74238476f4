"""napc train"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Annotated, Any, TextIO, cast

import typer

import napc
from napc.cli import options
from napc.cli.terminal import one_line
from napc.learn.progress import Lasting, describe
from napc.learn.ranks import joined
from napc.spec.errors import Report
from napc.spec.schema import check_schema
from napc.spec.yaml_reader import parse_yaml

_STOPS = {
    "updates": "Finished",
    "minutes": "Reached the time limit",
    "patience": "Stopped improving",
    "interrupted": "Interrupted (the same command with --resume goes on)",
}


def _data_option(flag: str, help: str) -> Any:
    return typer.Option(flag, metavar="[NAME=]PATH", help=help)


def train(
    spec: options.Spec,
    inputs: Annotated[
        list[str] | None, _data_option("--input", "What the network is shown: a folder of pictures, .npy, .npz or IDX.")
    ] = None,
    targets: Annotated[list[str] | None, _data_option("--target", "What an output should become.")] = None,
    masks: Annotated[list[str] | None, _data_option("--mask", "How much each cell of a target counts.")] = None,
    out: Annotated[
        Path | None, typer.Option("-o", "--out", metavar="FILE", help="The weights; by default NAME.safetensors.")
    ] = None,
    degrade: Annotated[
        list[str] | None,
        typer.Option(metavar="KIND=VALUE", help="Degrade the input, as in noise=0.25. Repeatable, in order."),
    ] = None,
    updates: Annotated[int | None, typer.Option(metavar="N", help="Stop after this many updates.")] = None,
    epochs: Annotated[
        float | None, typer.Option(metavar="N", help="Stop after this many passes over the data.")
    ] = None,
    minutes: Annotated[float | None, typer.Option(metavar="M", help="Stop after this time.")] = None,
    optimizer: Annotated[str | None, typer.Option(metavar="NAME", help="adam, muon, rprop or momentum.")] = None,
    rule: Annotated[
        str | None, typer.Option(metavar="NAME", help="Learn without targets, by a rule such as hebbian.")
    ] = None,
    rate: Annotated[float | None, typer.Option(metavar="R", help="The learning rate.")] = None,
    batch: Annotated[int | None, typer.Option(metavar="N", help="Examples in an update.")] = None,
    validation: Annotated[
        float | None, typer.Option(metavar="SHARE", help="What to hold out: a share, a number of examples, or 0.")
    ] = None,
    others: Annotated[
        list[str] | None,
        typer.Option("--with", metavar="KEY=VALUE", help="Any key of the train section, in YAML. Repeatable."),
    ] = None,
    weights: options.Weights = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the checkpoint, if there is one.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the files of an earlier run.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="Show no progress.")] = False,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Seeds the weights and the data.")] = None,
    steps: options.Steps = None,
    constants: options.Constants = None,
    precision: options.Precision = None,
    layout: options.LayoutFile = None,
    backend: options.Backend = "auto",
    threads: options.Threads = None,
) -> None:
    """Trains a spec's parameters. Flags override its train section.

    Writes the best weights, and beside them a checkpoint, a CSV log and a plot. Under mpirun, the ranks share
    each batch.
    """
    with _outliving_the_terminal(), joined() as ranks:
        network = options.read_network(spec, constants, precision)
        out = out or Path(f"{network.name}.safetensors")
        flags = {
            "inputs": _paths(inputs, "--input"),
            "targets": _paths(targets, "--target"),
            "masks": _paths(masks, "--mask"),
            "degrade": [_setting(text, "--degrade", "degradation") for text in degrade] if degrade else None,
            "updates": updates,
            "epochs": epochs,
            "minutes": minutes,
            "optimizer": optimizer,
            "rule": rule,
            "rate": rate,
            "batch": batch,
            "validation": validation,
            "weights": weights,
            "seed": seed,
            "steps": steps,
        }
        settings = {key: value for text in others or () for key, value in _setting(text, "--with", "train").items()}
        settings |= {key: value for key, value in flags.items() if value is not None}
        result = napc.train(
            network,
            out=out,
            resume=resume,
            overwrite=overwrite,
            progress=not quiet,
            backend=backend,
            layout=layout,
            threads=threads,
            **settings,
        )
        if ranks.rank == 0:
            last = result.history[-1]
            print(f"{_STOPS[result.stopped]} after {options.counted(last.update, 'update')} in {last.seconds:.1f} s.")
            print(f"Kept {describe(result.best)}")
            print(f"Wrote {one_line(out)}, and beside it the checkpoint, the log and the plot.")
            if last.update and not result.best.update:
                print("warning: no update did better than the starting weights; try a lower --rate", file=sys.stderr)
    if result.stopped == "interrupted":
        raise KeyboardInterrupt


@contextmanager
def _outliving_the_terminal() -> Iterator[None]:
    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    out, err = (cast(TextIO, Lasting(stream)) for stream in (sys.stdout, sys.stderr))
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    finally:
        signal.signal(signal.SIGHUP, handler)


def _paths(texts: list[str] | None, flag: str) -> str | dict[str, str] | None:
    named = {}
    for text in texts or ():
        name, path = options.split_name(text)
        if not name:
            if len(texts or ()) > 1:
                raise typer.BadParameter(f"with several, each needs its name, as in NAME={text}", param_hint=flag)
            return text
        if name in named:
            raise typer.BadParameter(f"{name} is given twice", param_hint=flag)
        named[name] = path
    return named or None


def _setting(text: str, flag: str, kind: str) -> dict[str, Any]:
    """KEY=VALUE as a mapping of one entry, checked against that definition of the schema."""
    key, equals, value = text.partition("=")
    if not equals or not key.isidentifier():
        raise typer.BadParameter(f"{text!r} is not KEY=VALUE, as in clip=[0,1]", param_hint=flag)
    report = Report()
    root = parse_yaml(os.fsencode(f"{key}: {value}"), f"{flag} {key}", report, "")
    check_schema(root, kind)
    if report.errors:
        raise report.error()
    return dict(root.plain())
