"""The compiler's own choices for a call, as a layout; and where a layout's settings were not followed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from napc.bundle.dry_run import DryRun
from napc.schedule.layout import LAYER_KEYS, Case, Layout, Settings, TargetLayout
from napc.schedule.sites import Site, sites
from napc.spec.network import Network

_ALIKE = 1.5  # times as large or as small: a batch, a side or a number of steps that is like a call's own


def like(run: DryRun, own: TargetLayout) -> Case:
    """A layout for the calls that are like this one."""
    sizes = {name: run.variables[name] for name in ("batch", "height", "width", "steps")}
    ranges = {name: (int(size / _ALIKE) + 1, int(size * _ALIKE)) for name, size in sizes.items()}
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
    if run.program.backward and run.plan.kind != "resident":
        found["history"] = run.variables["segment"]
    found |= {name: True for name in run.plan.optional if name in ("compact", "unshuffle")}
    return found


def own_layout(network: Network, layout: Layout, run: DryRun) -> Layout:
    """`layout`, which gave this call its plan, with all that the compiler added to it."""
    given = section_of(layout, run)

    def of_layer(settings: Settings) -> Settings:
        return Settings(**{key: getattr(settings, key) for key in LAYER_KEYS})

    layers = {name: of_layer(each) for name, each in given.layers.items() if of_layer(each).given}
    own = replace(given, default=of_layer(given.default), layers=layers, **plan_choices(run))
    # What decides the program's form shows in no operation's schedule.
    asked = {site: Settings(winograd=given.at(site).winograd) for site in sites(run.program).values()}
    made = choices_made(run)
    named = {site: own_part | made.get(site) for site, own_part in asked.items() if own_part.given or site in made}
    return with_case(layout, run.plan.target, like(run, by_feature(network, own, named)))


def by_feature(network: Network, own: TargetLayout, named: Mapping[Site, Settings]) -> TargetLayout:
    """With these settings: under a feature's name where all those of one pass agree, and else under their own."""
    groups = defaultdict(list)
    for site in named:
        groups[site.feature, site.pass_name].append(site)
    features, operations = defaultdict[str, Settings](Settings), dict[str, Settings]()
    for (feature, pass_name), group in groups.items():
        if feature in network.features and len({named[site] for site in group}) == 1:
            features[feature] = replace(features[feature], **{pass_name: named[group[0]]})  # type: ignore[arg-type]
        else:
            operations |= {site.name: named[site] for site in group}
    return replace(own, features=dict(features), operations=operations)


def not_followed(layout: Layout, run: DryRun) -> Iterator[str]:
    """Of the settings for single operations, those that this call goes without."""
    made = {site.name: own for site, own in choices_made(run).items()}
    for name, asked in section_of(layout, run).operations.items():
        if name not in made:
            if asked != Settings(winograd=asked.winograd):
                yield f'this call has no operation "{name}" with sums to lay out'
        elif keys := [key for key, value in asked.given.items() if not _is_met(value, getattr(made[name], key))]:
            yield f'"{name}" cannot have the {" or ".join(keys)} asked for'


def _is_met(asked: object, made: object) -> bool:
    """A schedule does not mention a form that it lacks, nor a count of 1."""
    return asked == made or (made is None and (asked is False or (asked == 1 and asked is not True)))
