"""napc import"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer
from safetensors.numpy import save

from napc.cli import BAD_INPUT, options
from napc.cli.terminal import one_line
from napc_runtime import ArgumentError
from napc_runtime.files import check_replaceable, is_sealed, sealed, write_files
from napc_runtime.parameters import FORMAT, read_weights

MARK = "Written by napc import."

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx file.")]
Out = Annotated[
    Path | None,
    typer.Option("-o", "--out", metavar="FILE", help="The spec; by default the model's name, ending in .yaml."),
]
States = Annotated[
    list[str] | None,
    typer.Option("--state", metavar="IN=OUT", help="Each step reads output OUT of the last as input IN. Repeatable."),
]
Steps = Annotated[int | None, typer.Option("--steps", metavar="T", min=1, help="The spec's steps, with --state.")]
Sizes = Annotated[
    list[str] | None,
    typer.Option("--size", metavar="[INPUT=]WxH", help="The usual size, where the model leaves it open. Repeatable."),
]
Keep = Annotated[
    list[str] | None,
    typer.Option("--keep", metavar="OUT", help="An output that the spec is to have; by default, all. Repeatable."),
]


def import_(
    model: Model,
    out: Out = None,
    states: States = None,
    steps: Steps = None,
    sizes: Sizes = None,
    keep: Keep = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Turns an ONNX model into a spec, NAME.yaml, and its weights, NAME.safetensors.

    The result is compared with ONNX Runtime before anything is written.
    """
    spec = out or Path(f"{model.stem}.yaml")
    if spec.suffix.lower() not in (".yaml", ".yml"):
        raise ArgumentError(f"{spec}: the spec is a .yaml file; end the name in that")
    weights = spec.with_suffix(".safetensors")
    state: dict[str, str] = {}
    for pair in states or ():
        before, _, after = (part.strip() for part in pair.partition("="))
        if not (before and after) or before in state:
            raise typer.BadParameter(
                f"{pair!r} is not INPUT=OUTPUT with a new input, as in h=h_new", param_hint="--state"
            )
        state[before] = after
    given = {}  # a size without a name has the key ""
    for word in sizes or ():
        name, _, text = word.rpartition("=")
        if size := options.parse_size(text):
            given[name] = size
    check_replaceable(spec, lambda path: is_sealed(path, MARK), overwrite)
    check_replaceable(weights, lambda path: "napc_imported" in read_weights(path)[1], overwrite)

    from napc.importer import Refusal, import_onnx  # needs optional packages

    try:
        size = given.pop("", None)
        imported = import_onnx(model, state=state, steps=steps, size=size, sizes=given, keep=keep or (), name=spec.stem)
    except Refusal as refusal:
        print(one_line(f"{model}: napc cannot express this model:"), file=sys.stderr)
        for reason in refusal.reasons:
            print(f"  {one_line(reason)}", file=sys.stderr)
        raise typer.Exit(BAD_INPUT) from None
    write_files(
        {
            spec: sealed(spec.name, f"# {MARK}\n{imported.text}", MARK),
            weights: save(imported.weights, {"napc_weights": str(FORMAT), "napc_imported": "1"}),
        }
    )
    print(options.summarise(imported.network))
    print(f"On random inputs, it differs from ONNX Runtime by at most {imported.difference:.1e}.")
    if imported.other_sizes:
        print(imported.other_sizes)
    print(f"Wrote {spec} and {weights}. Other commands take the weights as --weights {weights}.")
