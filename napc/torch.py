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

from napc_runtime import ArgumentError, BackendError, Net, State
from napc_runtime.arguments import seed_of, sizes_of, unknown
from napc_runtime.bundle import checksum
from napc_runtime.calls import SEEDS, steps_before


def convert(
    module: nn.Module,
    example_inputs: Any,
    *,
    state: Mapping[str, str | int] | None = None,
    steps: int | None = None,
    outputs: Sequence[str] | None = None,
    keep: Sequence[str] = (),
    name: str | None = None,
    **options: Any,
) -> Net:
    """A PyTorch module as a network with its weights, by way of ONNX.

    `state` maps an argument of `forward` to the output that replaces it after each step. `keep` names the outputs
    that calls return, if not all. `options` are those of `napc.compile`, such as `backend`.
    """
    from napc.driver import compile
    from napc.importer.pytorch import import_module  # needs an optional package

    imported = import_module(module, example_inputs, state=state, steps=steps, outputs=outputs, keep=keep, name=name)
    return compile(imported.spec, weights=imported.weights, **options)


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
        self,
        inputs: Mapping[str, Tensor],
        steps: int | None = None,
        every_step: bool = False,
        *,
        state: Mapping[str, Tensor] | None = None,
        return_state: bool = False,
        seed: int | None = None,
    ) -> Any:
        """The outputs in float32, after the last step or after every one; and on request the state after the last.

        Without a `seed`, random features follow PyTorch's generator, as dropout does.
        """
        kernels = self._kernels
        given = _by_number(inputs, "input", kernels.inputs, 0)
        given |= _by_number({} if state is None else state, "state", kernels.states, len(kernels.inputs))
        tensors = [_float32(x) for x in given.values()]
        flat = [parameter.reshape(-1) for parameter in self._named().values()]
        vector = torch.cat(flat).float() if flat else torch.empty(0, device=tensors[0].device if tensors else None)
        # An operator would give the tangent 0, and not an error.
        if any(unpack_dual(x).tangent is not None for x in (vector, *tensors)):
            raise BackendError("a napc module has no forward-mode derivatives; use backward() or torch.autograd.grad")
        drawn = kernels.seed(seed_of(seed), state)
        results = run(kernels.key, vector, tensors, list(given), steps, every_step, return_state, drawn)
        outputs = dict(zip(kernels.outputs, results, strict=False))
        if not return_state:
            return outputs
        after = dict(zip(kernels.states, results[len(outputs) :], strict=True))
        if seed is None:
            return outputs, after
        steps_run = next((x.shape[1] for x in tensors if x.ndim == 5), steps or kernels.net.steps)
        return outputs, State(after, steps_before(state) + steps_run)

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
            *parents, attribute = path.split(".")
            holder: Any = self
            for parent in parents:
                holder = getattr(holder, parent)
            if holder._forward_pre_hooks:  # `prune` and the older `weight_norm` renew a weight in one
                holder()
            named[name] = getattr(holder, attribute)
        return named

    def _register(self, parameters: Mapping[str, Any]) -> None:
        """Nests them by layer, feature and projection. A name that is steps_run, such as `forward`, gains a "_"."""
        holders: dict[str, tuple[nn.Module, str]] = {"": (self, "")}

        def attach(name: str, member: nn.Module | nn.Parameter) -> str:
            parent, _, attribute = name.rpartition(".")
            if parent not in holders:
                new = _Holder()
                holders[parent] = new, attach(parent, new) + "."
            holder, prefix = holders[parent]
            while hasattr(holder, attribute):
                attribute += "_"
            setattr(holder, attribute, member)
            return prefix + attribute

        for name, values in parameters.items():
            self._paths[name] = attach(name, nn.Parameter(torch.tensor(values)))


class _Holder(nn.Module):
    """A layer, a feature or a projection. Calling it only runs its hooks."""

    def forward(self) -> None:
        pass


def _save_under_names(module: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _rename(state, prefix, {path: name for name, path in module._paths.items()})


def _load_from_names(module: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _rename(state, prefix, module._paths)


def _rename(state: dict[str, Any], prefix: str, names: Mapping[str, str]) -> None:
    state.update({prefix + new: state.pop(prefix + old) for old, new in names.items() if prefix + old in state})


def _by_number(given: Mapping[str, Tensor], kind: str, names: Sequence[str], first: int) -> dict[int, Tensor]:
    """An operator takes no names, so the inputs are numbered, and then the features of the state."""
    if not isinstance(given, Mapping):
        found = type(given).__name__
    elif not all(isinstance(x, Tensor) for x in given.values()):
        found = "{" + ", ".join(f'"{name}": {type(x).__name__}' for name, x in given.items()) + "}"
    elif unknown_names := [name for name in given if name not in names]:
        raise ArgumentError(unknown(kind, unknown_names[0], names))
    else:
        return {number: given[name] for number, name in enumerate(names, first) if name in given}
    wanted = ", ".join(f'"{name}": Tensor' for name in names)
    raise ArgumentError(f"{kind}s are given by name, as {{{wanted}}}; got {found}")


def _float32(x: Tensor) -> Tensor:
    """Converts where autograd sees it. An integer's scale is ambiguous, so it is refused."""
    if not x.is_floating_point():
        raise ArgumentError(
            f"an input or a state has type {x.dtype}, and must be floating point; convert it with x.float()"
        )
    return x.float()


class _Kernels:
    """A network under a `key`, as an operator can take a string but no object. Copies of a module share it."""

    def __init__(self, net: Net) -> None:
        self.net, self.inputs, self.outputs, self.states = net, list(net.inputs), list(net.outputs), list(net.states)
        self._draws = any(entry["random"] for entry in net.inputs.values())
        self._seed_per_step: int = net.bundle.manifest["seed_per_step"]
        # torch.compile keeps graphs on disk by their arguments, so the key covers all that decides a shape.
        self.key = f"{checksum(net.bundle.manifest)[:16]}_{next(_numbers)}"
        _kernels_by_key[self.key] = self

    def seed(self, seed: int | None, state: Mapping[str, Tensor] | None) -> Tensor | None:
        """As a tensor, so that a compiled graph draws another in each call."""
        if not self._draws:
            return None
        if seed is None:
            return torch.randint(SEEDS, (), device="cpu")
        return torch.tensor((seed + self._seed_per_step * steps_before(state)) % SEEDS, device="cpu")

    def named(self, numbers: Sequence[int], values: Sequence[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The inputs and the state, from the numbers of `_by_number`."""
        given = dict(zip(numbers, values, strict=True))
        return (
            {name: given[n] for n, name in enumerate(self.inputs) if n in given},
            {name: given[n] for n, name in enumerate(self.states, len(self.inputs)) if n in given},
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> _Kernels:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Kernels, (self.net,)  # a key holds in one process


_kernels_by_key: weakref.WeakValueDictionary[str, _Kernels] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _find(key: str) -> _Kernels:
    if (kernels := _kernels_by_key.get(key)) is None:
        raise BackendError("this graph calls a napc module that this process no longer has; keep a reference to it")
    return kernels


@contextmanager
def _on_device_of(vector: Tensor, inputs: Sequence[Tensor]) -> Iterator[None]:
    """CuPy has a current device and stream of its own. With PyTorch's in their place, nothing has to wait."""
    device = inputs[0].device if inputs else vector.device
    if others := [x.device for x in (vector, *inputs) if x.device != device]:
        raise ArgumentError(f"the parameters and inputs are on both {device} and {others[0]}; move them with .to()")
    if device.type != "cuda":
        yield
        return
    if torch.cuda.is_current_stream_capturing():
        raise BackendError("a CUDA graph of PyTorch's would not keep a napc module's memory; capture around the module")
    from cupy import cuda

    with torch.cuda.device(device), cuda.Device(device.index), cuda.Stream.from_external(torch.cuda.current_stream()):
        yield


def _detached(tensors: Sequence[Tensor]) -> list[Tensor]:
    """DLPack takes no tensor that needs a gradient."""
    return [x.detach() for x in tensors]


def _tensors(*arrays: Any) -> list[Tensor]:
    """On a GPU they are copied into PyTorch's memory, as `Tensor.record_stream` cannot guard CuPy's."""
    return [x.clone() if x.is_cuda else x for x in map(from_dlpack, arrays)]


# CuPy allocates the working memory, so a CUDA graph of PyTorch's would not keep it.
_TAGS = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op("napc::run", mutates_args=(), tags=_TAGS)
def run(
    key: str,
    vector: Tensor,
    tensors: list[Tensor],
    numbers: list[int],
    steps: int | None,
    every_step: bool,
    return_state: bool,
    seed: Tensor | None,
) -> list[Tensor]:
    """The outputs, then the state if it is asked for."""
    kernels = _find(key)
    inputs, state = kernels.named(numbers, _detached(tensors))
    options: dict[str, Any] = {
        "state": state,
        "seed": None if seed is None else int(seed),
        "parameters": vector.detach(),
    }
    with _on_device_of(vector, tensors):
        if not return_state:
            return _tensors(*kernels.net.run(inputs, steps, every_step, **options).values())
        outputs, after = kernels.net.run(inputs, steps, every_step, return_state=True, **options)
        return _tensors(*outputs.values(), *after.values())


@torch.library.custom_op("napc::pullback", mutates_args=(), tags=_TAGS)
def pullback(
    key: str,
    vector: Tensor,
    tensors: list[Tensor],
    numbers: list[int],
    steps: int | None,
    seed: Tensor | None,
    gradients: list[Tensor],
) -> list[Tensor]:
    """From the gradients of what `run` returned, that of the vector, then those of the tensors."""
    kernels, gradients = _find(key), _detached(gradients)
    inputs, state = kernels.named(numbers, _detached(tensors))
    with _on_device_of(vector, tensors):
        of_parameters, of_inputs, of_state = kernels.net.pullback(
            inputs,
            dict(zip(kernels.outputs, gradients, strict=False)),
            steps,
            state=state,
            state_gradients=dict(zip(kernels.states, gradients[len(kernels.outputs) :], strict=False)),
            seed=None if seed is None else int(seed),
            parameters=vector.detach(),
        )
        return _tensors(of_parameters.vector, *of_inputs.values(), *of_state.values())


@run.register_fake
def _run_shapes(
    key: str,
    vector: Tensor,
    tensors: list[Tensor],
    numbers: list[int],
    steps: int | None,
    every_step: bool,
    return_state: bool,
    seed: Tensor | None,
) -> list[Tensor]:
    kernels = _find(key)
    net, (inputs, state) = kernels.net, kernels.named(numbers, [tuple(x.shape) for x in tensors])
    sizes = sizes_of(net.bundle.manifest, inputs, steps, state)
    time = (sizes.steps,) if every_step else ()
    shapes = [sizes.shape(entry, *time) for entry in net.outputs.values()]
    if return_state:
        shapes += [sizes.shape(entry) for entry in net.states.values()]
    return [vector.new_empty(shape) for shape in shapes]


@pullback.register_fake
def _pullback_shapes(key: str, vector: Tensor, tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (vector, *tensors)]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    """The pullback runs the network again, so a call leaves nothing behind that a later one could overwrite."""
    key, vector, tensors, ctx.numbers, ctx.steps, _, _, seed = inputs
    ctx.kernels = _find(key)
    ctx.save_for_backward(seed, vector, *tensors)


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    seed, vector, *tensors = ctx.saved_tensors
    of_vector, *of_tensors = pullback(ctx.kernels.key, vector, tensors, ctx.numbers, ctx.steps, seed, gradients)
    # PyTorch takes an empty list for one of tensors.
    return None, of_vector, of_tensors, None if ctx.numbers else [], None, None, None, None


def _double_backward(ctx: Any, gradients: list[Tensor]) -> NoReturn:
    raise BackendError("a napc module has first derivatives only, so its gradients cannot be differentiated again")


run.register_autograd(_backward, setup_context=_setup_context)
pullback.register_autograd(_double_backward)
