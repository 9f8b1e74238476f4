"""The compiler's own choices for a call, as a layout; and where a layout's settings were not followed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from napc.bundle.dry_run import DryRun
from napc.schedule.layout import LAYER_KEYS, Case, Layout, Settings, TargetLayout
from napc.schedule.sites import PASSES, Site, sites
from napc.spec.network import Network

_ALIKE = 1.5  # times as large or as small: a batch, a side or a number of steps that is like a call's own


def case_for(run: DryRun, own: TargetLayout) -> Case:
    """A layout for the calls that are like this one."""
    sizes = {name: run.variables[name] for name in ("batch", "height", "width", "steps")}
    ranges = {name: (int(size / _ALIKE) + 1, int(size * _ALIKE)) for name, size in sizes.items()}
    if own.steps_in_tile or own.strips or own.slabs:  # what these cost grows with the steps
        ranges["steps"] = sizes["steps"], sizes["steps"]
    if run.plan.target == "cpu":
        ranges |= {name: (run.variables[name],) * 2 for name in ("threads", "lanes")}
    return Case(run.plan.entry == "gradient", ranges, own)


def with_case(layout: Layout, target: str, case: Case) -> Layout:
    """It goes before the other cases, and replaces one for the same calls."""
    section = layout.of(target)
    others = (other for other in section.calls if (other.gradient, other.ranges) != (case.gradient, case.ranges))
    return layout.on(target, replace(section, calls=(case, *others)))


def section_of(layout: Layout, run: DryRun) -> TargetLayout:
    """The settings that hold for this call."""
    section = layout.of(run.plan.target)
    holding = (case.layout for case in section.calls if case.holds(run.plan.entry == "gradient", run.variables))
    return next(holding, replace(section, calls=()))


def choices_made(run: DryRun) -> dict[Site, Settings]:
    """For each operation that has any."""
    found = {site: run.plan.schedule.settings(operation) for operation, site in sites(run.program).items()}
    return {site: own for site, own in found.items() if own.given}


def plan_choices(run: DryRun) -> dict[str, Any]:
    found: dict[str, Any] = {"plan": run.plan.kind, **run.plan.schedule.plan_settings(run.value)}
    if run.variables.get("segment", run.variables["steps"]) < run.variables["steps"]:
        found["history"] = run.variables["segment"]
    found |= {name: True for name in run.plan.optional if name in ("compact", "unshuffle")}
    return found


def _without_sums(settings: Settings) -> Settings:
    """What bears on an update that sums nothing: its loads, and that fast convolution has taken its windows."""
    return Settings(winograd=settings.winograd, float4=settings.float4)


def by_operation(own: TargetLayout, run: DryRun) -> TargetLayout:
    """The same for this call, with all that it says of an operation under that one's name."""

    def of_layer(settings: Settings) -> Settings:
        return Settings(**{key: getattr(settings, key) for key in LAYER_KEYS})

    layers = {name: of_layer(each) for name, each in own.layers.items() if of_layer(each).given}
    asked = {site: replace(own.at(site), **dict.fromkeys(LAYER_KEYS)) for site in sites(run.program).values()}
    made = choices_made(run)
    asked = {site: each if site in made else _without_sums(each) for site, each in asked.items()}
    operations = {site.name: each for site, each in asked.items() if each.given}
    return replace(own, default=of_layer(own.default), layers=layers, features={}, operations=operations)


def own_layout(network: Network, layout: Layout, run: DryRun) -> Layout:
    """`layout`, which gave this call its plan, with all that the compiler added to it."""
    own, made = replace(by_operation(section_of(layout, run), run), **plan_choices(run)), choices_made(run)
    groups = defaultdict[tuple[str, str], dict[str, Settings]](dict)
    places = sites(run.program).values()
    split = {site.whole for site in places}
    for site in places:
        asked = _without_sums(own.operations.get(site.name, Settings()))
        if site.name not in split:  # which does not show in an update's own schedule
            asked = replace(asked, winograd=False if asked.winograd is False else None)
        if site in made:
            asked = replace(asked, float4=None)
        if (settings := asked | made.get(site)).given:
            groups[site.feature, site.pass_name][site.name] = settings
    # Under a feature's name where all operations of one pass agree, and else under their own.
    features, operations = defaultdict[str, Settings](Settings), dict[str, Settings]()
    for (feature, pass_name), named in groups.items():
        do_agree = len(set(named.values())) == 1 and all(each.registers for each in named.values())
        if feature in network.features and do_agree:
            features[feature] = replace(features[feature], **{pass_name: named.popitem()[1]})  # type: ignore[arg-type]
        else:
            operations |= named
    own = replace(own, features=dict(features), operations=operations)
    return with_case(layout, run.plan.target, case_for(run, own))


def not_followed(layout: Layout, run: DryRun) -> Iterator[str]:
    """The settings for features and operations that this call goes without, or has only cut to size."""
    own, made = section_of(layout, run), choices_made(run)

    def unmet(asked: Settings, found: list[Settings]) -> str:
        keys = (key for key, value in asked.given.items() if not any(_is_met(value, getattr(f, key)) for f in found))
        return " or ".join(keys)

    for name, asked in own.operations.items():
        if not (found := [each for site, each in made.items() if name in (site.name, site.whole)]):
            if asked != _without_sums(asked):
                yield f'this call has no operation "{name}" with sums to lay out'
        elif keys := unmet(asked, found):
            yield f'"{name}" cannot have the {keys} asked for'
    for name, scope in own.features.items():
        for pass_name in PASSES:
            found = [each for site, each in made.items() if (site.feature, site.pass_name) == (name, pass_name)]
            asked = getattr(scope, pass_name) or (scope.in_pass(pass_name) if pass_name == "forward" else Settings())
            if found and (keys := unmet(asked, found)):
                yield f"no {pass_name.replace('_', ' ')} operation of {name} has the {keys} asked for"


def _is_met(asked: object, made: object) -> bool:
    """A schedule does not mention a form that it lacks, nor a count of 1."""
    return asked == made or (made is None and (asked is False or (asked == 1 and asked is not True)))
