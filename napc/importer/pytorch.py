"""Imports a PyTorch module, by way of ONNX."""

from __future__ import annotations

import inspect
import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from napc.importer import Imported, import_onnx
from napc_runtime import ArgumentError


def import_module(
    module: Any,
    example_inputs: Any,
    *,
    state: Mapping[str, str | int] | None = None,
    steps: int | None = None,
    outputs: Sequence[str] | None = None,
    name: str | None = None,
) -> Imported:
    """`example_inputs` is a tensor, a tuple of them, or a dict by the names of `forward`'s arguments.

    Inputs take those names. Outputs take `outputs`, else the keys of a returned dict, else `output`, or `output0`,
    `output1` and so on. `state` maps an input to the output that replaces it after each step, by name or position.
    The module is imported as it computes in evaluation mode, and is left as it was.
    """
    if isinstance(example_inputs, Mapping):
        arguments, keywords = (), dict(example_inputs)
    else:
        arguments, keywords = (example_inputs,) if torch.is_tensor(example_inputs) else tuple(example_inputs), {}
    modes = {each: each.training for each in module.modules()}
    module.eval()
    try:
        model, output_names = _exported(module, arguments, keywords, outputs)
    finally:
        for each, training in modes.items():
            each.training = training

    pairs = {}
    for before, after in (state or {}).items():
        if isinstance(after, int) and not -len(output_names) <= after < len(output_names):
            raise ArgumentError(f'state "{before}": the module has no output {after}, only {len(output_names)}')
        pairs[before] = output_names[after] if isinstance(after, int) else after
    return import_onnx(model, state=pairs, steps=steps, name=name or type(module).__name__)


def _exported(
    module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], outputs: Sequence[str] | None
) -> tuple[Any, list[str]]:
    try:
        bound = inspect.signature(module.forward).bind(*arguments, **keywords)
    except TypeError as error:
        raise ArgumentError(f"the example inputs do not fit the module's forward: {error}") from None
    input_names = [name for key, value in bound.arguments.items() for name in _names(key, value)]
    with torch.no_grad(), torch.random.fork_rng():
        result = module(*bound.args, **bound.kwargs)
    found = _names("" if isinstance(result, Mapping) else "output", result)
    output_names = list(found if outputs is None else outputs)
    if len(set(output_names)) != len(found):
        raise ArgumentError(f"the module has {len(found)} outputs, and each needs a name; got {output_names}")
    if both := set(input_names) & set(output_names):
        raise ArgumentError(f'"{min(both)}" names an input and an output; pass `outputs` with other names')

    log = logging.getLogger("torch.onnx")  # it lists the optional packages that are missing
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            # Its optimiser would rename parameters, and merge those that are equal.
            program = torch.onnx.export(
                module,
                bound.args,
                kwargs=bound.kwargs,
                input_names=input_names,
                output_names=output_names,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise ArgumentError(f"PyTorch cannot export the module to ONNX: {cause}") from error
    finally:
        log.setLevel(level)
    return program.model_proto, output_names


def _names(stem: str, value: Any) -> list[str]:
    """One for each tensor in the value, in the exporter's order."""
    if isinstance(value, Mapping):
        return [name for key, item in value.items() for name in _names(str(key), item)]
    if isinstance(value, tuple | list):
        return [name for n, item in enumerate(value) for name in _names(f"{stem}{n}", item)]
    return [stem] if torch.is_tensor(value) else []
