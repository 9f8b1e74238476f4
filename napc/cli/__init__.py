"""The command line. The command NAME is the function NAME in NAME.py, imported only when it is called."""

import gc
import keyword
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from typing import Annotated

import typer

import napc
from napc.cli.terminal import one_line, plain_output, showing_builds

# Each with its line in `napc --help`.
COMMANDS: dict[str, str] = {
    "check": "Report every fault in a spec.",
    "compile": "Write a spec's CUDA and C kernels as a bundle.",
    "run": "Run a network on pictures, scans or videos.",
    "train": "Learn a network's parameters from examples.",
    "show": "Draw a pyramid, its activities and its weights.",
    "explain": "Show the kernels that a call launches, or profile them.",
    "tune": "Search for a faster kernel layout on this machine.",
    "bench": "Time a network, beside PyTorch and JAX.",
    "import": "Turn an ONNX model into a spec and its weights.",
    "export": "Write a network as C or CUDA source, or as an ONNX model.",
    "doctor": "Say which backends work here, and how to get the others.",
}

BAD_INPUT = 2
# These show a spinner for a slow build. The others build nothing, or show their own progress.
_WITH_SPINNER = ("run", "show", "explain", "doctor", "import")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command. The exit status is 0, 2 after bad input, or 130 after Ctrl-C."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    gc.set_threshold(100_000)  # at the default, collecting among the imports takes a tenth of a short command
    called = next((word for word in words if not word.startswith("-")), None)
    with plain_output(), showing_builds() if called in _WITH_SPINNER else nullcontext():
        try:
            _application(called)(words, "napc")
        except SystemExit as done:  # Typer always ends this way
            return int(done.code or 0)
        except KeyboardInterrupt:
            return 130
        except (napc.SpecError, napc.BackendError) as error:  # these may take several lines
            print(error, file=sys.stderr)
            return BAD_INPUT
        except napc.NapcError as error:
            print(one_line(error), file=sys.stderr)
            return BAD_INPUT
    return 0


def _application(called: str | None) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # help and messages hold brackets, such as [N, C, H, W]
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_napc)
    for name, summary in COMMANDS.items():
        own = f"{name}_" if keyword.iskeyword(name) else name
        command = getattr(import_module(f"napc.cli.{own}"), own) if name == called else lambda: None
        app.command(name, short_help=summary)(command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"napc {version('napc')}")
        raise typer.Exit


def _napc(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compiles Neural Abstraction Pyramids from YAML specs into CUDA and SIMD C, and runs them."""
