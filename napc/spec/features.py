"""A feature, from its declaration to everything that its update needs."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from napc.spec import limits
from napc.spec.algebra import ZERO, Call, Const, Expr, Var, X, rewrite, walk
from napc.spec.document import Node
from napc.spec.errors import attempt, need
from napc.spec.network import Border, Feature, Normalize, Projection, Source, UpdateMode, Value
from napc.spec.projections import Context, read_projections, with_delay
from napc.spec.scope import Scope
from napc.spec.stack import FeatureDraft
from napc.spec.values import read_per_channel
from napc.spec.wiring import refuse

_COMPUTING_KEYS = "projections", "combine", "bias", "transfer", "initial", "update", "where", "normalize", "parameters"


def read_feature(draft: FeatureDraft, outer_border: Border | None, context: Context) -> Feature:
    node, scope = draft.node, draft.layer.scope
    border = attempt(scope.border, node["border"]) if "border" in node else outer_border
    drawn_range = attempt(_range, node["range"], scope) if "range" in node else (0.0, 1.0)
    if "random" in node:
        attempt(refuse, node, ("input",), "an input of its name may replace a random feature anyway")
    if draft.is_input:
        cause = "a random feature is drawn" if "random" in node else "an input is clamped"
        for key in _COMPUTING_KEYS:
            if key in node and not node[key].faulty:
                node.report.add(node.key_place(key), f"{cause}, so it has no `{key}`; remove it")
    projections = () if draft.is_input else attempt(_projections, draft, context)
    parameters = attempt(_parameters, draft, context)
    if "parameters" in node:
        scope = scope.with_names({name: Var(name) for name in node["parameters"].value})
    combine = attempt(_combine, node, scope, projections)
    transfer = attempt(_transfer, node["transfer"], scope, draft.count) if "transfer" in node else X
    is_masked, is_normalized = "where" in node and not draft.is_input, node.get("normalize", False).data is not False
    where = attempt(_where, draft, context) if is_masked else None
    normalize = attempt(_normalize, draft) if is_normalized else None
    update = attempt(_update, draft, projections)
    bias = attempt(_per_channel, draft, "bias", context)
    initial = _initial(draft, context)
    return Feature(
        name=draft.name,
        layer=need(draft.layer.name),
        scale=need(draft.layer.scale) or None,
        count=need(draft.count),
        border=need(border),
        input=draft.input,
        projections=need(projections),
        combine=need(combine),
        bias=need(bias),
        transfer=need(transfer),
        initial=initial,
        range=need(drawn_range),
        update=need(update),
        random=node.get("random").value,
        where=need(where) if is_masked else None,
        normalize=need(normalize) if is_normalized else None,
        parameters=need(parameters),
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
    return tuple(map(need, read_projections(draft, context)))


def _parameters(draft: FeatureDraft, context: Context) -> dict[str, Value]:
    node, scope = draft.node.get("parameters", {}), draft.layer.scope
    projections = draft.node.get("projections").data
    for name in node.value:
        if name in ("x", "bias", "initial") or (isinstance(projections, dict) and name in projections):
            node.report.add(node.key_place(name), f'"{name}" already means something in this feature; rename it')
    attempts = {
        name: attempt(read_per_channel, value, scope, 0.0, f"{draft.name}.{name}", draft.count, context.budget)
        for name, value in node.value.items()
    }
    return {name: need(value) for name, value in attempts.items()}


def _where(draft: FeatureDraft, context: Context) -> Source:
    node, home = draft.node["where"], draft.layer
    source = context.stack.source(node, home.scope, home)
    if source is None or need(context.stack.features[source.feature].layer.scale) != need(home.scale):
        node.fail(f'a mask has the scale of its feature; copy it into a feature of "{home.name}", and name that')
    if source.count != 1:
        cause = f"a mask is one channel, and this is {source.count}"
        node.fail(f'{cause}; pick one, as in "{source.feature}[{source.start}]"')
    return replace(with_delay(Node(None, node.place, node.report), source, draft, context), fresh=False)


def _normalize(draft: FeatureDraft) -> Normalize:
    node, scope = draft.node["normalize"], draft.layer.scope
    normalize = Normalize()
    if node.value is not True:
        groups = scope.integer(node.get("groups", normalize.groups), "groups", 1, limits.COUNT)
        if need(draft.count) % groups:
            node["groups"].fail(f"{groups} groups do not divide the feature's {draft.count} channels; use a divisor")
        epsilon = scope.number(node.get("epsilon", normalize.epsilon))
        if epsilon < 0:
            node["epsilon"].fail(f"epsilon is {epsilon:g}; use a small number above 0, such as 1e-5")
        normalize = Normalize(groups, node.get("over", normalize.over).value, epsilon)
    if draft.node.get("update", "parallel").value != "parallel":
        node.fail("cells that are updated one at a time cannot be normalised; remove `update` or `normalize`")
    return normalize


def _transfer(node: Node, scope: Scope, channels: int | None) -> Expr:
    transfer, count = scope.transfer(node, "activity"), need(channels)

    def fold(part: Expr) -> Expr:
        match part:
            case Call("channel_max", (Const() as each,)):
                return each
            case Call("channel_sum", (Const() as each,)):
                return each * count
        return part

    transfer = rewrite(transfer, fold)
    takes_maximum = any(isinstance(part, Call) and part.op == "channel_max" for part in walk(transfer))
    if takes_maximum and count > limits.CHANNEL_MAX:
        cause = f"this takes the maximum of {count:,} channels, which passes the limit of {limits.CHANNEL_MAX:,}"
        node.fail(f"{cause}; use fewer, or normalise with channel_sum alone, as in exp(x) / channel_sum(exp(x))")
    return transfer


def _update(draft: FeatureDraft, projections: tuple[Projection, ...] | None) -> UpdateMode:
    mode: UpdateMode = draft.node.get("update", "parallel").value
    if mode != "parallel" and not draft.is_input and need(draft.count) != 1:
        cause = f"`update: {mode}` needs a count of 1, and {draft.name} has {draft.count}"
        draft.node["update"].fail(f"{cause}; write a feature for each channel, or use parallel")
    recurrent = [p for p in need(projections) if any(source.fresh for source in p.sources)]
    if len({p.border for p in recurrent}) > 1:
        cause = f"with `update: {mode}`, the projections that read this feature's new cells share one border"
        draft.node["update"].fail(f"{cause}; write `border` on the feature, and not on them")
    return mode if recurrent else "parallel"  # if no cell reads another's new value, their order makes no difference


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
