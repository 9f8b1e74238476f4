"""An ONNX node as the operators see it: with its inputs' values, its attributes' defaults and its result's shape."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from onnx import NodeProto, defs, helper

from napc.importer.images import Image
from napc.importer.tensors import Tensor, nchw
from napc.importer.terms import Constant, Shape, Unsupported

Value = Tensor | Constant


@dataclass(frozen=True)
class Node:
    proto: NodeProto
    schema: defs.OpSchema
    inputs: list[Any]  # each a Value, a list of them, or None where it is left out
    inferred: list[Shape | None]  # the shapes of the outputs

    @property
    def kind(self) -> str:
        return str(self.proto.op_type)

    @property
    def shape(self) -> Shape:
        if self.inferred[0] is None:
            raise Unsupported("the shape of its result depends on the data")
        return self.inferred[0]

    @property
    def x(self) -> Tensor:
        """The first input."""
        if not isinstance(self.inputs[0], Tensor):
            raise Unsupported("its first input is a constant, and another is computed from the model's inputs")
        return self.inputs[0]

    @property
    def image(self) -> Image:
        return self.x.as_image

    def result(self, image: Image) -> Tensor:
        return nchw(image, self.x.batch)

    def constant(self, name: str) -> Constant | None:
        """The input of this name in the operator's schema."""
        for formal, value in zip(self.schema.inputs, self.inputs, strict=False):
            if formal.name == name and value is not None:
                if not isinstance(value, Constant):
                    raise Unsupported(f'its input "{name}" is computed from the model\'s inputs, and must be constant')
                return value
        return None

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute, or the input that it is in other opsets, as plain Python."""
        attributes = [attribute for attribute in self.proto.attribute if attribute.name == name]
        if name in self.schema.attributes:
            attributes.append(self.schema.attributes[name].default_value)
        if attributes and attributes[0].type:
            value = helper.get_attribute_value(attributes[0])
            return value.decode() if isinstance(value, bytes) else value
        constant = self.constant(name)
        return default if constant is None else constant.array.tolist()

    def label(self, word: str) -> str:
        """A name for the result, after the module that the node comes from."""
        module = module_of(self.proto)
        return module if module.endswith(word) else f"{module}.{word}".lstrip(".")

    def owner(self, weights: Constant | None, word: str) -> str:
        """A name for the result of a module with these weights."""
        if weights is not None and weights.origin.endswith(".weight"):
            return weights.origin.removesuffix(".weight")
        return module_of(self.proto) or word


Operator = Callable[[Node], Value | list[Tensor]]


def module_of(proto: NodeProto) -> str:
    """The path of a node's PyTorch module, such as `body.0.conv`, as either exporter records it."""
    for entry in proto.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            scopes = re.findall(r"'([^']*)'", entry.value)
            return scopes[-2] if len(scopes) > 1 else ""
    path: list[str] = []
    for scope in proto.name.split("/")[1:-1]:
        if path and scope.startswith(f"{path[-1]}."):  # /body/body.0/Conv
            path.pop()
        path.append(scope)
    return ".".join(path)
