"""Narrows masks to the cells that can matter.

A growing automaton updates half of all cells, and then zeroes those that were not alive. So only the updates near a
living cell reach its result. With that as part of their mask, the kernels skip the others, and nothing else changes.
"""

from __future__ import annotations

from dataclasses import replace

from napc.importer.terms import (
    Channels,
    Constant,
    Graph,
    Masked,
    Normalized,
    Pointwise,
    Projection,
    Term,
    pointwise,
    reachable,
)
from napc.spec import limits
from napc.spec.network import Border

Needs = dict[Term, int]  # a term matters only in cells that, for each condition, are this near to one where it holds


def narrow_masks(graph: Graph) -> Graph:
    roots = [*graph.outputs.values(), *(state.new for state in graph.states)]
    terms = reachable(roots)
    exact: set[Term] = set()  # no mask lies before them, so narrowing leaves all their cells as they are
    for term in terms:
        if not isinstance(term, Masked) and exact.issuperset(term.operands):
            exact.add(term)
    needs = _needs(terms, roots, exact)
    border: Border = "wrap" if any(isinstance(term, Projection) and term.border == "wrap" for term in terms) else 0.0

    new = {term: term for term in exact}
    for term in terms:
        if term in exact:
            continue
        new[term] = _with_operands(term, new)
        if isinstance(term, Masked) and _has_weights(term.source):
            mask = new[term.mask]
            for condition, reach in needs[term].items():
                if condition not in _factors(term.mask) and mask.boolean and 2 * reach < limits.POOL:
                    mask = pointwise("a * b", [mask, _dilated(condition, reach, border)], "mask", boolean=True)
            new[term] = replace(term, source=new[term.source], mask=mask)
    outputs = {name: new[term] for name, term in graph.outputs.items()}
    return replace(graph, outputs=outputs, states=[replace(state, new=new[state.new]) for state in graph.states])


def _dilated(condition: Term, reach: int, border: Border) -> Term:
    """Holds in the cells that are at most `reach` from one where the condition does."""
    if not reach:
        return condition
    window, offset = (2 * reach + 1, 2 * reach + 1), (-reach, -reach)
    return Projection(1, condition.scale, "near", condition, "max", None, window, offset, border=border, boolean=True)


def _needs(terms: list[Term], roots: list[Term], exact: set[Term]) -> dict[Term, Needs]:
    needs: dict[Term, Needs] = {root: {} for root in roots}
    for term in reversed(terms):
        for operand in term.operands:
            need = _passed_on(term, needs[term])
            if isinstance(term, Masked) and operand is not term.mask:
                need |= {factor: 0 for factor in _factors(term.mask) if factor in exact}
            elif _is_conjunction(term):
                need |= {factor: 0 for factor in _factors(term) if factor in exact}
            if operand in needs:  # it has other readers
                need = {c: max(reach, needs[operand][c]) for c, reach in need.items() if c in needs[operand]}
            needs[operand] = need
    return needs


def _passed_on(term: Term, need: Needs) -> Needs:
    """What a term's own need means for the cells that it reads."""
    if isinstance(term, Normalized):
        return {}
    if not isinstance(term, Projection):
        return dict(need)
    if term.source.scale != term.scale or term.window is None:
        return {}
    ends = [abs(term.offset[a] + tap * term.dilation[a]) for a in (0, 1) for tap in (0, term.window[a] - 1)]
    return {condition: reach + max(ends) for condition, reach in need.items()}


def _is_conjunction(term: Term) -> bool:
    return isinstance(term, Pointwise) and term.formula == "a * b" and term.boolean and term.count == 1


def _factors(mask: Term) -> list[Term]:
    """Conditions that hold wherever the mask does."""
    if _is_conjunction(mask):
        return [factor for operand in mask.operands for factor in _factors(operand)]
    return [mask] if mask.boolean else []


def _has_weights(term: Term) -> bool:
    """Whether skipping its cells saves products."""
    while isinstance(term, Pointwise) and len(term.operands) == 1:
        term = term.operands[0]
    return isinstance(term, Projection) and isinstance(term.weights, Constant) and term.weights.learned


def _with_operands(term: Term, new: dict[Term, Term]) -> Term:
    match term:
        case Channels():
            return replace(term, parts=tuple(part._replace(term=new[part.term]) for part in term.parts))
        case Pointwise():
            return replace(term, arguments=tuple(new[a] if isinstance(a, Term) else a for a in term.arguments))
        case Masked():
            return replace(term, source=new[term.source], mask=new[term.mask])
        case Projection() | Normalized():
            return replace(term, source=new[term.source])
    return term
