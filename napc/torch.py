"""A compiled network as a PyTorch module, over two operators: `napc::run` and its pullback."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.utils.dlpack import from_dlpack

from napc_runtime import ArgumentError, BackendError, Net
from napc_runtime.arguments import sizes_of
from napc_runtime.bundle import checksum


class Module(nn.Module):
    """Takes and returns dictionaries of tensors, shaped as for `Net.run`.

    Its parameters start as a copy of the network's, and `state_dict` has their names. `to_net` takes them back.
    """

    def __init__(self, net: Net) -> None:
        super().__init__()
        if not isinstance(net, Net):
            raise ArgumentError(f"Module takes what napc.compile or napc_runtime.load returns; got {net!r}")
        if net.backend == "reference":
            raise BackendError("the reference backend has no gradients; compile with the backend cpu or cuda")
        self._kernels = _Kernels(net)
        self._paths: dict[str, str] = {}  # from napc's name of a parameter to its path of attributes
        self._register(net.parameters)
        self.register_state_dict_post_hook(_save_under_names)
        self.register_load_state_dict_pre_hook(_load_from_names)

    def forward(
        self, inputs: Mapping[str, Tensor], steps: int | None = None, every_step: bool = False
    ) -> dict[str, Tensor]:
        """The outputs in float32, after the last step or after every one."""
        kernels = self._kernels
        given = [_float32(x) for x in _in_order(inputs, kernels.inputs)]
        flat = [parameter.reshape(-1) for parameter in self._named().values()]
        vector = torch.cat(flat).float() if flat else given[0].new_empty(0)
        # An operator would give the tangent 0, and not an error.
        if any(unpack_dual(x).tangent is not None for x in (vector, *given)):
            raise BackendError("a napc module has no forward-mode derivatives; use backward() or torch.autograd.grad")
        return dict(zip(kernels.outputs, run(kernels.key, vector, given, steps, every_step), strict=True))

    def to_net(self) -> Net:
        """A new network with the parameters as they are now, to run without PyTorch or to `save`."""
        net = self._kernels.net
        weights = {name: parameter.float().numpy(force=True) for name, parameter in self._named().items()}
        return Net(net.bundle, net.backend, weights, net.threads)

    @torch.no_grad()
    def keep_signs(self) -> None:
        """Sets to 0 the weights that an optimiser has moved past their projection's `sign`."""
        named = self._named()
        for entry in self._kernels.net.bundle.manifest["parameters"]:
            if entry["sign"]:
                named[entry["name"]].clamp_(**{"min" if entry["sign"] == "positive" else "max": 0})

    def extra_repr(self) -> str:
        return repr(self._kernels.net)

    def _named(self) -> dict[str, Tensor]:
        """Looked up each time, as `load_state_dict` and `functional_call` may have replaced them."""
        named = {}
        for name, path in self._paths.items():
            found: Any = self
            for attribute in path.split("."):
                found = getattr(found, attribute)
            named[name] = found
        return named

    def _register(self, parameters: Mapping[str, Any]) -> None:
        """Nests them by layer, feature and projection. A name that is taken, such as `forward`, gains a "_"."""
        holders: dict[str, tuple[nn.Module, str]] = {"": (self, "")}

        def attach(name: str, member: nn.Module | nn.Parameter) -> str:
            parent, _, attribute = name.rpartition(".")
            if parent not in holders:
                holders[parent] = (new := nn.Module()), attach(parent, new) + "."
            holder, prefix = holders[parent]
            while hasattr(holder, attribute):
                attribute += "_"
            setattr(holder, attribute, member)
            return prefix + attribute

        for name, values in parameters.items():
            self._paths[name] = attach(name, nn.Parameter(torch.tensor(values)))


def _save_under_names(module: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _rename(state, prefix, {path: name for name, path in module._paths.items()})


def _load_from_names(module: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _rename(state, prefix, module._paths)


def _rename(state: dict[str, Any], prefix: str, names: Mapping[str, str]) -> None:
    state.update({prefix + new: state.pop(prefix + old) for old, new in names.items() if prefix + old in state})


def _in_order(inputs: Mapping[str, Tensor], names: Sequence[str]) -> list[Tensor]:
    if not isinstance(inputs, Mapping):
        found = type(inputs).__name__
    elif set(inputs) != set(names) or not all(isinstance(x, Tensor) for x in inputs.values()):
        found = "{" + ", ".join(f'"{name}": {type(x).__name__}' for name, x in inputs.items()) + "}"
    else:
        return [inputs[name] for name in names]
    wanted = ", ".join(f'"{name}": Tensor' for name in names)
    raise ArgumentError(f"inputs are given by name, as {{{wanted}}}; got {found}")


def _float32(x: Tensor) -> Tensor:
    """Converts where autograd sees it. An integer's scale is ambiguous, so it is refused."""
    if not x.is_floating_point():
        raise ArgumentError(f"an input has type {x.dtype}, and must be floating point; convert it with x.float()")
    return x.float()


class _Kernels:
    """A network under a `key`, as an operator can take a string but no object. Copies of a module share it."""

    def __init__(self, net: Net) -> None:
        self.net, self.inputs, self.outputs = net, list(net.inputs), list(net.outputs)
        # torch.compile keeps graphs on disk by their arguments, so the key covers all that decides a shape.
        self.key = f"{checksum(net.bundle.manifest)[:16]}_{next(_numbers)}"
        _living[self.key] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> _Kernels:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a napc module cannot be pickled, as its kernels are built for this process; "
            "save its state_dict(), and load that into a new Module(napc.compile(spec))"
        )


_living: weakref.WeakValueDictionary[str, _Kernels] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _find(key: str) -> _Kernels:
    if (kernels := _living.get(key)) is None:
        raise BackendError("this graph calls a napc module that this process no longer has; keep a reference to it")
    return kernels


@contextmanager
def _on_device_of(vector: Tensor, inputs: Sequence[Tensor]) -> Iterator[None]:
    """CuPy has a current device and stream of its own. With PyTorch's in their place, nothing has to wait."""
    device = inputs[0].device
    if strays := [x.device for x in (vector, *inputs) if x.device != device]:
        raise ArgumentError(f"the parameters and inputs are on both {device} and {strays[0]}; move them with .to()")
    if device.type != "cuda":
        yield
        return
    from cupy import cuda

    with torch.cuda.device(device), cuda.Device(device.index), cuda.Stream.from_external(torch.cuda.current_stream()):
        yield


def _detached(names: Sequence[str], tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    """DLPack takes no tensor that needs a gradient."""
    return {name: x.detach() for name, x in zip(names, tensors, strict=True)}


# CuPy allocates the results, outside the memory that a CUDA graph of PyTorch's holds on to.
_TAGS = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op("napc::run", mutates_args=(), tags=_TAGS)
def run(key: str, vector: Tensor, inputs: list[Tensor], steps: int | None, every_step: bool) -> list[Tensor]:
    kernels = _find(key)
    with _on_device_of(vector, inputs):
        outputs = kernels.net.run(_detached(kernels.inputs, inputs), steps, every_step, parameters=vector.detach())
        return [from_dlpack(output) for output in outputs.values()]


@torch.library.custom_op("napc::pullback", mutates_args=(), tags=_TAGS)
def pullback(
    key: str, vector: Tensor, inputs: list[Tensor], steps: int | None, output_gradients: list[Tensor]
) -> list[Tensor]:
    """The gradient of the vector, then those of the inputs."""
    kernels = _find(key)
    with _on_device_of(vector, inputs):
        of_parameters, of_inputs = kernels.net.pullback(
            _detached(kernels.inputs, inputs),
            _detached(kernels.outputs, output_gradients),
            steps,
            parameters=vector.detach(),
        )
        return [from_dlpack(gradient) for gradient in (of_parameters.vector, *of_inputs.values())]


@run.register_fake
def _run_shapes(key: str, vector: Tensor, inputs: list[Tensor], steps: int | None, every_step: bool) -> list[Tensor]:
    net = _find(key).net
    shapes = {name: tuple(x.shape) for name, x in zip(net.inputs, inputs, strict=True)}
    sizes = sizes_of(net.bundle.manifest, shapes, {}, steps, "target")
    return [vector.new_empty(sizes.shape(entry, *[sizes.steps] * every_step)) for entry in net.outputs.values()]


@pullback.register_fake
def _pullback_shapes(key: str, vector: Tensor, inputs: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (vector, *inputs)]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    """The pullback runs the network again, so a call leaves nothing behind that a later one could overwrite."""
    key, vector, tensors, ctx.steps, _ = inputs
    ctx.kernels = _find(key)
    ctx.save_for_backward(vector, *tensors)


def _backward(ctx: Any, output_gradients: list[Tensor]) -> tuple[Any, ...]:
    vector, *inputs = ctx.saved_tensors
    of_vector, *of_inputs = pullback(ctx.kernels.key, vector, inputs, ctx.steps, output_gradients)
    return None, of_vector, of_inputs, None, None


def _double_backward(ctx: Any, gradients: list[Tensor]) -> NoReturn:
    raise BackendError("a napc module has first derivatives only, so its gradients cannot be differentiated again")


run.register_autograd(_backward, setup_context=_remember)
pullback.register_autograd(_double_backward)
