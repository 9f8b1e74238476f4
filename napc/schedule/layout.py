"""What users can choose about the kernels. Whatever is left as None, the compiler chooses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Literal

from napc.spec.network import Network, Pair

# How a tensor is stored, from the slowest axis to the fastest.
ChannelOrder = Literal["chw", "hcw", "hwc"]


@dataclass(frozen=True)
class LayerLayout:
    registers: tuple[int, int, int] | None = None  # channels, rows and columns that a thread sums at once
    tile: Pair | None = None  # CUDA, tiled: rows and columns of threads in a block
    channel_order: ChannelOrder | None = None
    fuse: bool | None = None  # whether updates are inlined and merged

    @property
    def is_automatic(self) -> bool:
        """Whether its sums may take another form than a plain register tile."""
        return self.registers is None and self.fuse is not False


@dataclass(frozen=True)
class TargetLayout:
    plan: str | None = None  # CPU: examples, columns or sweep. CUDA: tiled or resident
    threads: int | None = None  # CUDA: in a block. CPU: that share one group of examples
    default: LayerLayout = LayerLayout()
    layers: Mapping[str, LayerLayout] = field(default_factory=dict)
    history: int | None = None  # in place of the whole layout's

    def of(self, layer: str) -> LayerLayout:
        own = self.layers.get(layer, self.default)
        chosen = {f.name: getattr(own, f.name) for f in fields(own) if getattr(own, f.name) is not None}
        return replace(self.default, **chosen)

    def unfused(self, network: Network) -> frozenset[str]:
        """The layers whose updates are kept apart."""
        return frozenset(layer.name for layer in network.layers if self.of(layer.name).fuse is False)


@dataclass(frozen=True)
class Layout:
    cpu: TargetLayout = TargetLayout()
    cuda: TargetLayout = TargetLayout()
    history: int | None = None  # steps kept for the backward pass; earlier ones are computed again
    memory: int | None = None  # bytes of working memory to stay within, by keeping less history

    def of(self, target: str) -> TargetLayout:
        return self.cpu if target == "cpu" else self.cuda

    def history_on(self, target: str) -> int | None:
        return self.of(target).history or self.history
