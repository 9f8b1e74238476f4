"""Imports a PyTorch module, by way of ONNX."""

from __future__ import annotations

import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from napc.importer import Imported, import_onnx
from napc_runtime import ArgumentError


def import_module(
    module: Any,
    example_inputs: Any,
    *,
    state: Mapping[str, str | int] | None = None,
    steps: int | None = None,
    outputs: Sequence[str] | None = None,
    keep: Sequence[str] = (),
    name: str | None = None,
) -> Imported:
    """`example_inputs` is a tensor, a tuple of them, or a dict by the names of `forward`'s arguments.

    Inputs take those names. Outputs take `outputs`, else the keys of a returned dict, else `output`, or `output0`,
    `output1` and so on. `state` maps an input to the output that replaces it after each step, by name or position.
    The module is imported as it computes in evaluation mode, and is left as it was.
    """
    if not isinstance(module, torch.nn.Module):
        raise ArgumentError(f"the module must be a torch.nn.Module; got {type(module).__name__}")
    if torch.is_tensor(example_inputs):
        example_inputs = (example_inputs,)
    if not isinstance(example_inputs, tuple | list | Mapping):
        found_type = type(example_inputs).__name__
        raise ArgumentError(f"the example inputs must be a tensor, or a tuple or a dict of them; got {found_type}")
    arguments, keywords = ((), example_inputs) if isinstance(example_inputs, Mapping) else (example_inputs, {})
    try:
        bound = inspect.signature(module.forward).bind(*arguments, **keywords)
    except TypeError as error:
        raise ArgumentError(f"the example inputs do not fit the module's forward: {error}") from None
    inputs = {name: x for key, value in bound.arguments.items() for name, x in _tensors(key, value)}

    def call(feed: Mapping[str, Any]) -> list[tuple[str, Any]]:
        given = (torch.as_tensor(feed[name], device=example.device) for name, example in inputs.items())
        positional, named = tree_map_only(torch.Tensor, lambda _: next(given), (bound.args, bound.kwargs))
        with torch.no_grad(), torch.random.fork_rng():
            result = module(*positional, **named)
        return _tensors("" if isinstance(result, Mapping) else "output", result)

    with _evaluating(module):
        found = [name for name, _ in call({name: x.clone() for name, x in inputs.items()})]
        if not found:
            raise ArgumentError("the module returns no tensor; return one, or a tuple or a dict of them")
        names = list(found if outputs is None else outputs)
        if len(set(names)) != len(found):
            raise ArgumentError(f"the module has {len(found)} outputs, and each needs a name; got {names}")
        if both := inputs.keys() & names:
            raise ArgumentError(f'"{min(both)}" names an input and an output; pass `outputs` with other names')
        pairs = {}
        for before, after in (state or {}).items():
            if isinstance(after, int) and not -len(names) <= after < len(names):
                raise ArgumentError(f'state "{before}": the module has no output {after}, only {len(names)}')
            pairs[before] = names[after] if isinstance(after, int) else after
        return import_onnx(
            _exported(module, bound, list(inputs), names),
            state=pairs,
            steps=steps,
            keep=keep,
            name=name or type(module).__name__,
            original=lambda feed: [x.numpy(force=True) for _, x in call(feed)],
        )


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = {each: each.training for each in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for each, training in modes.items():
            each.training = training


def _exported(module: Any, bound: inspect.BoundArguments, inputs: list[str], outputs: list[str]) -> Any:
    log = logging.getLogger("torch.onnx")  # it lists the optional packages that are missing
    level = log.level
    log.setLevel(logging.ERROR)
    # An input that is returned as it is would be given the output's name.
    hook = module.register_forward_hook(lambda _, __, result: tree_map_only(torch.Tensor, torch.clone, result))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            # Its optimiser would rename parameters, and merge those that are equal.
            options = {"input_names": inputs, "output_names": outputs, "optimize": False, "verbose": False}
            return torch.onnx.export(module, bound.args, kwargs=bound.kwargs, **options).model_proto
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise ArgumentError(f"PyTorch cannot export the module to ONNX: {cause}") from error
    finally:
        log.setLevel(level)
        hook.remove()


def _tensors(stem: str, value: Any) -> list[tuple[str, Any]]:
    """Each tensor in the value with a name for it, in the exporter's order."""
    if isinstance(value, Mapping):
        return [pair for key, item in value.items() for pair in _tensors(str(key), item)]
    if isinstance(value, tuple | list):
        return [pair for n, item in enumerate(value) for pair in _tensors(f"{stem}{n}", item)]
    return [(stem, value)] if torch.is_tensor(value) else []
