"""Cuts the terms into as few features as the spec language allows.

A feature is `where(transfer(normalize(combine(projections))))`. A term is stored, as a feature of its own, only if a
window, a slice, a mask or several features read it, or if it does not fit that form.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from napc.importer.terms import Channels, Masked, Normalized, Placeholder, Pointwise, Projection, Term, reachable

_MAX_WORDS = 40  # names and numbers in an expression


@dataclass(frozen=True)
class Feature:
    root: Term  # its activity
    mask: Term | None
    transfer: Term  # a function of `x`
    x: Term
    normalize: Normalized | None
    combine: Term


def features_of(roots: Collection[Term]) -> list[Feature]:
    """The computed features, each after those that it reads."""
    terms = reachable(roots)
    stored = set(roots) | {term for term in terms if isinstance(term, Placeholder | Masked | Channels)}
    for term in terms:
        if isinstance(term, Projection | Channels):
            stored.update(term.operands)
        elif isinstance(term, Masked):
            stored.add(term.mask)
    while True:
        _store_shared(terms, stored)
        features = [
            _feature(term, stored) for term in terms if term in stored and not isinstance(term, Placeholder | Channels)
        ]
        more = {inner for feature in features if (inner := _must_be_stored(feature, stored))}
        if not more:
            return features
        stored |= more


def _store_shared(terms: list[Term], stored: set[Term]) -> None:
    """Adds the terms that several features read, or one with another count."""
    readers: dict[Term, set[Term]] = defaultdict(set)
    for term in reversed(terms):
        if len(readers[term]) != 1 or any(reader.count != term.count for reader in readers[term]):
            stored.add(term)
        for operand in term.operands:
            readers[operand] |= {term} if term in stored else readers[term]


def _feature(root: Term, stored: set[Term]) -> Feature:
    top, mask = (root.source, root.mask) if isinstance(root, Masked) else (root, None)
    x = _argument_chain(top, stored - {root})[-1]
    if isinstance(x, Normalized) and (x is root or x not in stored):
        return Feature(root, mask, top, x, x, x.source)
    return Feature(root, mask, top, x, None, x)


def _argument_chain(top: Term, stored: set[Term]) -> list[Term]:
    """The terms of which `top` is a function alone, from itself down."""
    chain, frontier = [top], {top}
    while True:
        term = max(frontier, key=lambda term: term.serial)
        if term in stored or not isinstance(term, Pointwise):
            return chain
        frontier = frontier - {term} | set(term.operands)
        if len(frontier) == 1:
            chain += frontier


def _must_be_stored(feature: Feature, stored: set[Term]) -> Term | None:
    """A term inside the feature that has to be one itself."""
    others = stored - {feature.root}
    combined = reachable([feature.combine], others)
    for term in reversed(combined):
        if isinstance(term, Normalized) or (isinstance(term, Pointwise) and term.compares_channels):
            # It takes along all that can be its transfer.
            for above in reversed(combined):
                chain = _argument_chain(above, others)
                if above is term or chain[-1] is term or (isinstance(term, Pointwise) and term in chain):
                    return above
    return _too_long(combined) or _too_long(reachable([feature.transfer], others | {feature.x}))


def _too_long(terms: Iterable[Term]) -> Term | None:
    """Where to split an expression, if its text would be hard to read."""
    lengths: dict[object, int] = {}
    for term in terms:
        if isinstance(term, Pointwise):
            arguments = dict(zip("abc", term.arguments, strict=False))
            lengths[term] = sum(lengths.get(arguments.get(word), 1) for word in re.findall(r"[\w.]+", term.formula))
            inner = [operand for operand in term.operands if operand in lengths]
            if lengths[term] > _MAX_WORDS and inner:
                return max(inner, key=lengths.__getitem__)
    return None
