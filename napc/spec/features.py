"""A feature, from its declaration to everything that its update needs."""

from __future__ import annotations

from typing import cast

from napc.spec import limits
from napc.spec.algebra import ZERO, Call, Const, Expr, Var, X, rewrite, walk
from napc.spec.document import Node
from napc.spec.errors import attempt, need
from napc.spec.network import Border, Feature, Projection, UpdateMode, Value
from napc.spec.projections import Context, read_projections
from napc.spec.scope import Scope
from napc.spec.stack import FeatureDraft
from napc.spec.values import read_per_channel


def read_feature(draft: FeatureDraft, outer_border: Border | None, context: Context) -> Feature:
    node, scope = draft.node, draft.layer.scope
    border = attempt(scope.border, node["border"]) if "border" in node else outer_border
    drawn_range = attempt(_range, node["range"], scope) if "range" in node else (0.0, 1.0)
    if draft.is_input:
        for key in ("projections", "combine", "bias", "transfer", "initial", "update"):
            if key in node and not node[key].faulty:
                node.report.add(node.key_place(key), f"an input is clamped, so it has no `{key}`; remove it")
    projections = () if draft.is_input else attempt(_projections, draft, context)
    combine = attempt(_combine, node, scope, projections)
    transfer = attempt(_transfer, node["transfer"], draft) if "transfer" in node else X
    update = attempt(_update, draft, projections)
    bias = attempt(_per_channel, draft, "bias", context)
    initial = _initial(draft, context)
    return Feature(
        name=draft.name,
        layer=need(draft.layer.name),
        scale=need(draft.layer.scale) or None,
        count=need(draft.count),
        border=need(border),
        input=node["name"].data if draft.is_input else None,
        projections=need(projections),
        combine=need(combine),
        bias=need(bias),
        transfer=need(transfer),
        initial=initial,
        range=need(drawn_range),
        update=need(update),
    )


def _range(node: Node, scope: Scope) -> tuple[float, float]:
    low, high = map(scope.number, node.value)
    if low >= high:
        node.fail(f"the range [{low:g}, {high:g}] is empty; write [low, high] with low < high")
    return low, high


def _projections(draft: FeatureDraft, context: Context) -> tuple[Projection, ...]:
    if "projections" not in draft.node:
        name = draft.node["name"]
        cause = f'feature "{name.data}" reads nothing'
        name.report.add(name.place, f"{cause}; add `projections`, or make it an input with `input: true`")
        return ()
    return tuple(map(need, read_projections(draft, context).values()))


def _transfer(node: Node, draft: FeatureDraft) -> Expr:
    transfer, count = draft.layer.scope.transfer(node, "activity"), need(draft.count)

    def fold(part: Expr) -> Expr:
        match part:
            case Call("channel_max", (Const() as each,)):
                return each
            case Call("channel_sum", (Const() as each,)):
                return each * count
        return part

    transfer = rewrite(transfer, fold)
    if count > limits.RIVALS and any(isinstance(part, Call) and part.op == "channel_max" for part in walk(transfer)):
        cause = f"this takes the maximum of {count:,} channels, which passes the limit of {limits.RIVALS:,}"
        node.fail(f"{cause}; use fewer, or normalise with channel_sum alone, as in exp(x) / channel_sum(exp(x))")
    return transfer


def _update(draft: FeatureDraft, projections: tuple[Projection, ...] | None) -> UpdateMode:
    mode: UpdateMode = draft.node.get("update", "parallel").value
    if mode != "parallel" and not draft.is_input and need(draft.count) != 1:
        cause = f"`update: {mode}` needs a count of 1, and {draft.name} has {draft.count}"
        draft.node["update"].fail(f"{cause}; write a feature for each channel, or use parallel")
    # If no cell reads another's new value, their order makes no difference.
    return mode if any(source.fresh for p in need(projections) for source in p.sources) else "parallel"


def _combine(node: Node, scope: Scope, projections: tuple[Projection, ...] | None) -> Expr:
    if "combine" not in node:
        return sum((Var(p.name) for p in need(projections)), start=cast(Expr, ZERO))
    written = need(node.get("projections").value)
    present = written if projections is None else {p.name for p in projections}
    names = {name: Var(name) if name in present else ZERO for name in written}
    return scope.with_names(names).expression(node["combine"])


def _per_channel(draft: FeatureDraft, key: str, context: Context) -> Value:
    node, scope = draft.node.get(key, 0), draft.layer.scope
    return read_per_channel(node, scope, 0.0, f"{draft.name}.{key}", draft.count, context.budget)


def _initial(draft: FeatureDraft, context: Context) -> Value | str:
    node = draft.node.get("initial", 0)
    if not (isinstance(node.value, dict) and "from" in node):
        return _per_channel(draft, "initial", context)
    source = context.stack.feature(node["from"], draft.layer, node["from"].value)
    if not source.is_input:
        node["from"].fail(f"{source.name} is not an input; a feature can start only from an input of its layer")
    if need(source.count) != need(draft.count):
        counts = f"{source.name} has a count of {source.count}, and {draft.name} of {draft.count}"
        node["from"].fail(f"{counts}; give them the same count")
    return source.name
