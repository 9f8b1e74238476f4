"""What users can choose about the kernels: a partial schedule. Whatever is left as None, the compiler chooses.

Each field is a key of the layout file, and has its type in `napc/spec/schema.json`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from napc.ir.program import Operation, Program
from napc.schedule.sites import Site, sites
from napc.spec.network import Network, Pair

# How a tensor is stored, from the slowest axis to the fastest.
ChannelOrder = Literal["chw", "hcw", "hwc"]


@dataclass(frozen=True)
class Settings:
    """Of an operation; or of all those of a pass, a feature, a layer or the network."""

    # What a thread sums at once. An update: channels, rows and columns. A weight gradient: channels, source channels,
    # and rows and columns of taps.
    registers: tuple[int, ...] | None = None
    winograd: bool | None = None  # CPU
    bfloat16: bool | None = None  # CPU
    tensor_cores: bool | None = None  # CUDA
    staged: bool | None = None  # CUDA: whether a block copies its sources to shared memory
    split: int | None = None  # CUDA: threads that share a sum

    # Updates alone:
    winograd_rows: bool | None = None  # CPU
    channels_per_vector: int | None = None  # CPU
    float4: bool | None = None  # CUDA
    pooled: bool | None = None  # CUDA: whether it stores the sums of 2x2 cells that the layer above reads
    tile: Pair | None = None  # CUDA: rows and columns of threads in a block
    channel_tiles: int | None = None  # CUDA: and its threads along the channels

    # Weight gradients alone:
    rows_at_once: int | None = None  # of cells. CPU: that stay in the cache. CUDA: that share their loads
    deferred: bool | None = None  # CPU: whether it runs once for all steps of a segment
    block_tiles: Pair | None = None  # CUDA: register tiles in a block, along channels and source channels
    patch: Pair | None = None  # CUDA: rows and columns that a block stages at once
    block_group: int | None = None  # CUDA: those with one number above 0 share their blocks, and what these stage
    slices: int | None = None  # CUDA: of the cells, each with partial sums of its own

    # Layers and the network alone:
    channel_order: ChannelOrder | None = None
    fuse: bool | None = None  # whether updates are inlined and merged

    # For one pass, in place of the above:
    forward: Settings | None = None
    backward: Settings | None = None
    weight_gradient: Settings | None = None

    @property
    def given(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    def __or__(self, other: Settings | None) -> Settings:
        """With what the other gives in place of its own."""
        return replace(self, **other.given) if other else self

    def in_pass(self, name: str) -> Settings:
        for_pass: Settings | None = getattr(self, name)
        if name == "weight_gradient":  # its tiles have other axes, so it shares only the choice of a method
            return Settings(**{key: getattr(self, key) for key in METHODS}, fuse=self.fuse) | for_pass
        return replace(self, forward=None, backward=None, weight_gradient=None) | for_pass

    def unmet(self, other: Settings) -> int:
        """How many of its keys the other has another value for."""
        return sum(getattr(other, key) not in (None, value) for key, value in self.given.items())

    def allows(self, method: bool | None) -> bool:
        """Whether its sums may take this method. Unless that is asked for, `registers` means a plain tile."""
        return self.registers is None and self.fuse is not False if method is None else method


METHODS = ("winograd", "bfloat16", "tensor_cores")
UPDATE_KEYS = ("winograd_rows", "channels_per_vector", "float4", "pooled", "tile", "channel_tiles")
GRADIENT_KEYS = ("rows_at_once", "deferred", "block_tiles", "patch", "block_group", "slices")
LAYER_KEYS = ("channel_order", "fuse")


@dataclass(frozen=True)
class Case:
    """A layout for some calls only."""

    gradient: bool | None
    ranges: Mapping[str, Pair]  # the least and the most of a call's batch, height, width, steps, threads or lanes
    layout: TargetLayout

    def holds(self, gradient: bool, sizes: Mapping[str, int]) -> bool:
        is_within = all(least <= sizes[name] <= most for name, (least, most) in self.ranges.items())
        return is_within and self.gradient in (None, gradient)


@dataclass(frozen=True)
class TargetLayout:
    plan: str | None = None  # CPU: examples, columns or sweep. CUDA: tiled, latency or resident
    threads: int | None = None  # CUDA: in a block. CPU: that share one group of examples
    default: Settings = Settings()
    layers: Mapping[str, Settings] = field(default_factory=dict)
    history: int | None = None  # in place of the whole layout's
    compact: bool | None = None  # whether the updates under a `where` may work on lists of the active cells
    list_cells: int | None = None  # that go through such updates together. CPU: active ones. CUDA: all of a block
    recompute: bool | None = None  # CUDA: whether a block may compute a pointwise update itself, in place of a launch
    unshuffle: bool | None = None  # CPU: whether a wide backward projection may be computed on its source's grid
    steps_in_tile: int | None = None  # that a part of the image goes through before the next part has its turn
    band: int | None = None  # CPU: rows by which a sweep advances
    strips: int | None = None  # CPU: into which a sweep cuts the columns
    slabs: int | None = None  # CPU: and the rows
    features: Mapping[str, Settings] = field(default_factory=dict)  # by layer.feature
    operations: Mapping[str, Settings] = field(default_factory=dict)  # by the name of their site
    calls: tuple[Case, ...] = ()  # the first that holds for a call takes the place of all the above

    def of(self, layer: str) -> Settings:
        return self.default | self.layers.get(layer)

    def at(self, site: Site) -> Settings:
        """The narrowest scope that has a key decides it."""
        found = Settings()
        for scope in (self.default, self.layers.get(site.layer), self.features.get(site.feature)):
            found |= scope and scope.in_pass(site.pass_name)
        if whole := self.operations.get(site.whole or ""):
            found |= Settings(winograd=whole.winograd)
        return found | self.operations.get(site.name)

    def settings(self, program: Program) -> dict[Operation, Settings]:
        return {operation: self.at(site) for operation, site in sites(program).items()}

    def unfused(self, network: Network) -> frozenset[str]:
        """The layers whose updates are kept apart."""
        return frozenset(layer.name for layer in network.layers if self.of(layer.name).fuse is False)


SCOPES = ("layers", "features", "operations")


@dataclass(frozen=True)
class Layout:
    cpu: TargetLayout = TargetLayout()
    cuda: TargetLayout = TargetLayout()
    history: int | None = None  # steps kept for the backward pass; earlier ones are computed again
    memory: int | None = None  # bytes of working memory to stay within, by keeping less history

    def of(self, target: str) -> TargetLayout:
        return self.cpu if target == "cpu" else self.cuda

    def on(self, target: str, section: TargetLayout) -> Layout:
        """With this section for the target."""
        return replace(self, cpu=section) if target == "cpu" else replace(self, cuda=section)

    def history_on(self, target: str) -> int | None:
        return self.of(target).history or self.history
