"""Writes a graph's features as a spec, and its learned constants as that spec's parameters."""

from __future__ import annotations

import ast
import math
import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from napc.importer.features import Feature, features_of
from napc.importer.projections import is_backward, is_copy, is_parameter, keys_of
from napc.importer.terms import (
    Array,
    Channels,
    Constant,
    Graph,
    Part,
    Placeholder,
    Pointwise,
    Projection,
    Scale,
    State,
    Term,
    copy_of,
    parts_of,
    reachable,
)
from napc.importer.values import MAX_FIXED, identifier, local_name, number, numbers, unique

SIZE_LOCK = "size_lock"
_PARAMETER_NAMES = {"a * b": "scale", "a + b": "shift", "a - b": "shift", "leaky_relu(a, b)": "slope"}
_LAYERS = {1: "full", 2: "half", 4: "quarter", 8: "eighth", 16: "sixteenth"}


@dataclass(frozen=True)
class WrittenSpec:
    spec: dict[str, Any]
    weights: dict[str, Array]
    names: dict[str, str]  # the spec's, for ONNX's inputs and random values
    outputs: dict[str, str]  # and for its outputs
    copied: list[str]  # the model's parameters that have become several


def write_spec(graph: Graph, name: str) -> WrittenSpec:
    return _Writer(graph).write(name)


def with_one_size(spec: dict[str, Any], source: str) -> dict[str, Any]:
    """Adds a feature that nothing reads. Its window, from `source` to a global layer, ties the network to its size."""
    lock = {"name": "lock", "projections": {"corner": {"from": f"{source}[0]", "window": 1, "weights": 0}}}
    tied = spec | {"layers": [*spec["layers"], {"name": SIZE_LOCK, "scale": "global", "features": [lock]}]}
    return tied | {"order": [*spec["order"], SIZE_LOCK]} if "order" in spec else tied


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.states: dict[Term, State] = {}  # by the feature that holds each
        for state in graph.states:
            needs_copy = isinstance(state.new, Placeholder | Channels) or state.new in self.states
            self.states[copy_of(state.new) if needs_copy else state.new] = state
        self.holders: dict[Term, Term] = {state.previous: term for term, state in self.states.items()}
        copies = {state.new: term for term, state in self.states.items()}
        self.outputs = {name: self._output(term, copies) for name, term in graph.outputs.items()}
        self.features = features_of([*self.outputs.values(), *self.states])
        self.turns = {feature.root: n for n, feature in enumerate(self.features)}
        used = set(reachable(self.turns)) | set(self.outputs.values())
        self.placeholders = [*graph.inputs.values(), *(term for term in graph.random.values() if term in used)]
        self.unit = math.lcm(*(term.scale.denominator for term in [*self.placeholders, *self.turns] if term.scale))

        self.names: dict[Term, str] = {}
        self.taken: set[str] = set()
        self.weights: dict[str, Array] = {}
        self.owners: dict[Hashable, str] = {}  # the first projection with these weights
        self.uses: dict[str, set[str]] = defaultdict(set)  # the parameters that each initializer has gone into
        self.old_copies: dict[Term, Term] = {}

    @staticmethod
    def _output(term: Term, copies: dict[Term, Term]) -> Term:
        (first, *others) = parts_of(term)
        if others or (isinstance(first.term, Placeholder) and first.term.kind != "input"):
            return copies.get(term) or copy_of(term)
        return term

    def write(self, name: str) -> WrittenSpec:
        graph, taken = self.graph, self.taken
        names = {name: unique(identifier(name, "input"), taken) for name in graph.inputs}
        self.names |= {term: names[name] for name, term in graph.inputs.items()}
        outputs = {name: unique(identifier(name, "output"), taken) for name in self.outputs}
        for term, state in self.states.items():
            if isinstance(state.initial, Placeholder):
                self.names[term] = unique(f"{self.names[state.initial]}_t", taken)
        for output, term in self.outputs.items():
            self.names.setdefault(term, outputs[output])
        for term in self.placeholders:
            if term not in self.names:
                self.names[term] = unique(identifier(term.label, "noise"), taken)
        names |= {name: self.names[term] for name, term in graph.random.items() if term in self.names}
        for feature in self.features:
            if feature.root not in self.names:
                self.names[feature.root] = unique(identifier(self._label(feature), "module"), taken)

        entries: dict[Term, dict[str, Any]] = {term: self._placeholder(term) for term in self.placeholders}
        computed = {feature.root: _FeatureWriter(self, feature).write() for feature in self.features}
        for previous, copy in self.old_copies.items():  # before any state is replaced
            old = {"old": self.source(Part(self.holders[previous], 0, copy.count), copy)}
            entries[copy] = self.head(copy) | {"projections": old}
        entries |= computed

        scales = sorted({term.scale for term in entries}, key=lambda scale: scale or math.inf)
        listed = [term for scale in scales for term in entries if term.scale == scale]
        height, width = (side * self.unit for side in graph.size)
        spec = {
            "napc": 1,
            "name": name,
            "size": {"height": height, "width": width},
            "steps": graph.steps,
            "layers": [
                {
                    "name": self.layer(scale),
                    "scale": int(scale * self.unit) if scale else "global",
                    "features": [entries[term] for term in listed if term.scale == scale],
                }
                for scale in scales
            ],
        }
        order = [term for term in entries if not isinstance(term, Placeholder)]
        if order != [term for term in listed if not isinstance(term, Placeholder)]:
            spec["order"] = self._order(order)
        spec["outputs"] = {outputs[name]: self.source(parts_of(term)[0], None) for name, term in self.outputs.items()}
        copied = [origin for origin, uses in self.uses.items() if len(uses) > 1]
        return WrittenSpec(spec, self.weights, names, outputs, copied)

    def _label(self, feature: Feature) -> str:
        """After its module with weights, if it has one."""
        stack = [feature.combine]
        while stack:
            term = stack.pop(0)
            if term is feature.root or term not in self.turns:
                if isinstance(term, Projection) and isinstance(term.weights, Constant) and term.weights.learned:
                    return term.label
                if isinstance(term, Pointwise):
                    stack += term.operands
        if isinstance(feature.combine, Projection) and feature.combine not in self.turns and not feature.root.boolean:
            return feature.combine.label
        return (feature.normalize or feature.transfer).label

    def _order(self, terms: list[Term]) -> list[str]:
        order = []
        for scale, group in groupby(terms, lambda term: term.scale):
            run = list(group)
            is_layer = len(run) == sum(term.scale == scale for term in terms)
            order += [self.layer(scale)] if is_layer else [self.path(term) for term in run]
        return order

    def _placeholder(self, term: Placeholder) -> dict[str, Any]:
        role = {"input": True} if term.kind == "input" else {"random": term.kind}
        return {"name": self.names[term]} | role | self.head(term)

    def head(self, term: Term) -> dict[str, Any]:
        return {"name": self.names[term], "count": term.count} if term.count > 1 else {"name": self.names[term]}

    def layer(self, scale: Scale) -> str:
        if scale is None:
            return "whole"
        return _LAYERS.get(int(scale * self.unit), f"scale_{scale * self.unit}")

    def path(self, term: Term) -> str:
        return f"{self.layer(term.scale)}.{self.names[term]}"

    def source(self, part: Part, reader: Term | None) -> str:
        term = part.term
        text = self.names[term] if reader and reader.scale == term.scale else self.path(term)
        if part.stop - part.start == term.count:
            return text
        return f"{text}[{part.start}]" if part.stop == part.start + 1 else f"{text}[{part.start}:{part.stop}]"

    def sources(self, term: Term, reader: Term) -> dict[str, Any]:
        """`from` and `access`. By default, a state's old value is found only until its feature's turn."""
        parts = parts_of(term)
        replaced = [
            p for p in parts if p.term in self.holders and self.turns[self.holders[p.term]] < self.turns[reader]
        ]
        buffered = bool(replaced) and all(part.term in self.holders for part in parts)
        texts = []
        for part in parts:
            if part in replaced and not buffered:
                texts.append(self.source(part._replace(term=self._old_copy(part.term)), reader))
            else:
                texts.append(self.source(part._replace(term=self.holders.get(part.term, part.term)), reader))
        found = {"from": texts if len(texts) > 1 else texts[0]}
        return found | {"access": "buffered"} if buffered else found

    def mask(self, term: Term, reader: Term) -> str:
        (part,) = parts_of(term)
        return self.source(part._replace(term=self._old_copy(part.term)) if part.term in self.holders else part, reader)

    def _old_copy(self, previous: Term) -> Term:
        if previous not in self.old_copies:
            copy = self.old_copies[previous] = copy_of(previous)
            self.names[copy] = unique(f"old_{self.names[self.holders[previous]]}", self.taken)
        return self.old_copies[previous]

    def value(self, constant: Constant, name: str, shape: tuple[int, ...]) -> Any:
        """A learned constant becomes the parameter of this name."""
        if not constant.learned and constant.array.size <= MAX_FIXED:
            return numbers(constant.array)
        self.weights[name] = np.ascontiguousarray(np.broadcast_to(constant.array, shape), np.float32)
        if constant.origin:
            self.uses[constant.origin].add(name)
        return "learn"


class _FeatureWriter:
    def __init__(self, writer: _Writer, feature: Feature) -> None:
        self.writer, self.feature, self.root = writer, feature, feature.root
        self.path = writer.path(feature.root)
        self.taken = {"bias"}
        self.names: dict[Hashable, str] = {}
        self.projections: dict[str, Any] = {}
        self.parameters: dict[str, Any] = {}
        self.with_bias: Term | None = None  # the projection whose bias is the feature's

    def write(self) -> dict[str, Any]:
        writer, feature, count = self.writer, self.feature, self.root.count
        entry = writer.head(self.root)
        if state := writer.states.get(self.root):
            if isinstance(state.initial, Placeholder):
                entry["initial"] = {"from": writer.names[state.initial]}
            elif not state.initial.is_fixed_at(0):
                entry["initial"] = writer.value(state.initial, f"{self.path}.initial", (count,))
        if feature.mask:
            entry["where"] = writer.mask(feature.mask, self.root)

        summands = self._summands(feature.combine)
        if bias := self._take_bias(summands):
            entry["bias"] = writer.value(bias, f"{self.path}.bias", (count,))
        trees = [self._tree(summand, None) for summand in summands]
        combine = trees[0]
        for tree in trees[1:]:
            combine = ast.BinOp(combine, ast.Add(), tree)
        if sorted(map(ast.unparse, trees)) != sorted(self.projections):
            entry["combine"] = ast.unparse(combine)
        if how := feature.normalize:
            options = {"groups": how.groups, "over": how.over, "epsilon": number(how.epsilon)}
            defaults = {"groups": 1, "over": "cells", "epsilon": 1e-5}
            entry["normalize"] = {key: value for key, value in options.items() if value != defaults[key]} or True
        if feature.transfer is not feature.x:
            transfer = ast.unparse(self._tree(feature.transfer, feature.x))
            if transfer != "x":
                entry["transfer"] = re.sub(r"^(\w+)\(x\)$", r"\1", transfer)
        if self.parameters:
            entry["parameters"] = self.parameters
        return entry | {"projections": self.projections}

    def _is_inlined(self, term: Term | Constant) -> bool:
        return term is self.root or (isinstance(term, Pointwise | Projection) and term not in self.writer.turns)

    def _summands(self, term: Term | Constant) -> list[Term | Constant]:
        if isinstance(term, Pointwise) and term.formula == "a + b" and self._is_inlined(term):
            return [summand for argument in term.arguments for summand in self._summands(argument)]
        return [term]

    def _take_bias(self, summands: list[Term | Constant]) -> Constant | None:
        """A constant among them, or else the bias of a projection that is added and has no other use."""
        for summand in summands:
            if isinstance(summand, Constant):
                summands.remove(summand)
                return summand
        for term in summands:
            if isinstance(term, Projection) and self._is_inlined(term) and term.bias and term.bias.array.ndim == 1:
                others = [other for other in summands if other is not term and isinstance(other, Term)]
                if len(others) == len(summands) - 1 and term not in reachable(others):
                    self.with_bias = term
                    return term.bias
        return None

    def _tree(self, term: Term | Constant, x: Term | None, word: str = "factor") -> ast.expr:
        if term is x:
            return ast.Name("x")
        if isinstance(term, Constant):
            if term.array.size == 1 and not term.learned:
                return ast.parse(str(numbers(term.array)), mode="eval").body
            return ast.Name(self._parameter(term, word))
        if isinstance(term, Projection) and self._is_inlined(term):
            return self._projection(term)
        if not (isinstance(term, Pointwise) and self._is_inlined(term)):
            return ast.Name(self._copy(term))
        word = _PARAMETER_NAMES.get(term.formula, word)
        arguments = dict(zip("abc", (self._tree(argument, x, word) for argument in term.arguments), strict=False))

        class Substitute(ast.NodeTransformer):
            def visit_Name(self, node: ast.Name) -> ast.expr:
                return arguments.get(node.id, node)

        tree: ast.expr = Substitute().visit(ast.parse(term.formula, mode="eval").body)
        return tree

    def _parameter(self, constant: Constant, word: str) -> str:
        if constant not in self.names:
            name = self.names[constant] = local_name(word, self.taken)
            self.parameters[name] = self.writer.value(constant, f"{self.path}.{name}", (self.root.count,))
        return self.names[constant]

    def _source_name(self, term: Term) -> str:
        first = parts_of(term)[0].term
        holder = self.writer.holders.get(first)
        return "old" if holder is self.root else self.writer.names[holder or first]

    def _copy(self, term: Term) -> str:
        key = parts_of(term)
        if key not in self.names:
            name = self.names[key] = local_name(self._source_name(term), self.taken)
            entry = self.writer.sources(term, self.root)
            if "access" not in entry:
                self.projections[name] = entry["from"]
            elif term.count > 1:
                self.projections[name] = entry | {"channelwise": True, "weights": 1}
            else:
                self.projections[name] = entry | {"weights": 1}
        return self.names[key]

    def _projection(self, p: Projection) -> ast.expr:
        if is_copy(p):
            return ast.Name(self._copy(p.source))
        bias = None if p is self.with_bias else p.bias
        # A backward projection's own bias has phases.
        apart = bias if bias and is_backward(p) and bias.array.ndim == 1 else None
        if p not in self.names:
            name = self.names[p] = local_name(self._word(p), self.taken)
            path, writer = f"{self.path}.{name}", self.writer
            entry = writer.sources(p.source, self.root) | keys_of(p, writer.graph.size, self._same_as(p, path))
            if bias and not apart:
                entry["bias"] = writer.value(bias, f"{path}.bias", bias.array.shape)
            self.projections[name] = entry
        tree = ast.Name(self.names[p])
        return ast.BinOp(tree, ast.Add(), ast.Name(self._parameter(apart, "shift"))) if apart else tree

    def _word(self, p: Projection) -> str:
        if isinstance(p.weights, str):
            return self._source_name(p.source) if p.weights == "copy" else f"{self._source_name(p.source)}_{p.weights}"
        if not p.weights.learned:
            return "filter"
        if identifier(p.label, "module") == self.writer.names[self.root]:
            return "linear" if p.scale is None else "conv"
        last = p.label.rpartition(".")[2]
        return identifier(p.label if last.isdigit() else last, "module")

    def _same_as(self, p: Projection, path: str) -> str | None:
        """An earlier projection with the same parameter. If there is none, this one gets its own."""
        if isinstance(p.weights, str) or not is_parameter(p.weights):
            return None
        array, origin = p.weights.array, p.weights.origin
        if origin and (array != array.flat[0]).any():  # exporters merge equal arrays, such as two that start at zero
            owner = self.writer.owners.setdefault((origin, p.groups, array.shape, array.tobytes()), path)
            if owner != path:
                return owner
        self.writer.value(Constant(array, True, origin), f"{path}.weights", array.shape)
        return None
