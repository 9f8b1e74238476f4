"""Training on small patches, with the context of whole sheets.

The network is cut in two. Its fixed features see far, and are computed once for each damaged sheet. Its learned
features take patches of those as their inputs. The parameters keep their names, so they fit the whole network.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import yaml

import napc
from examples.documents.damage import Damage
from examples.documents.dibco import Page
from examples.documents.sheets import ALIGN, Sheets
from examples.documents.synthetic import Plane, Random
from napc.spec import find_spec, load_network

SPEC = "document_binarization"
PATCH, BATCH = 128, 16
# The fixed features that learned ones read.
CUES = (
    "pixels.ink",
    *("strokes.light", "strokes.darkness", "strokes.depth", "strokes.strength"),
    "letters.local_levels",
    *("words.page_levels", "words.wide_levels"),
)
VARIETY = 24  # of each kind of synthetic writing and texture, about so many are made
_SHEETS_AT_HAND = 160
_UPDATES_PER_SHEET = 2

Arrays = dict[str, Plane]


def _name(feature: str) -> str:
    return feature.partition(".")[2]


def fixed_part() -> dict[str, Any]:
    """The spec, with the cues as its outputs."""
    spec: dict[str, Any] = yaml.safe_load(find_spec(SPEC).read_text())
    return spec | {"outputs": {_name(cue): cue for cue in CUES}}


def learned_part() -> dict[str, Any]:
    """The spec, with the cues as its inputs, and the probability of paper as its output."""
    spec, network = yaml.safe_load(find_spec(SPEC).read_text()), load_network(SPEC)
    learned = {name for name in network.features if any(p.startswith(f"{name}.") for p in network.parameters)}
    layers = []
    for layer in spec["layers"]:
        features = []
        for feature in layer["features"]:
            name = f"{layer['name']}.{feature['name']}"
            if name in CUES:
                features.append({"name": feature["name"], "count": feature.get("count", 1), "input": True})
            elif name in learned:
                features.append(feature)
        if features:
            layers.append(layer | {"features": features})
    return {key: spec[key] for key in ("napc", "name", "steps", "border", "outputs", "train")} | {
        "size": {"height": PATCH, "width": PATCH},
        "constants": {"sharpness": 1, "lean": 0},
        "layers": layers,
        "order": [name for name in spec["order"] if name in learned],
    }


def batches(pages: Sequence[Page]) -> Iterator[tuple[Arrays, Arrays]]:
    """Endless patches of the cues and of the clean page, the same in every run."""
    random = np.random.default_rng(0)
    sheets, damage = Sheets(pages, random, VARIETY), Damage(random, VARIETY)
    fixed = napc.compile(fixed_part(), threads=1)

    def prepared() -> Arrays:
        scan, ink = damage(sheets.draw())
        if random.random() < 0.2:  # seldom, as the slant tells the front's writing from the back's
            turns = random.integers(4)
            scan, ink = np.rot90(scan.T, turns), np.rot90(ink.T, turns)
        cues = fixed.run({"image": scan})
        return {name: cue[0] for name, cue in cues.items()} | {"page": 1 - ink[None]}

    at_hand = deque((prepared() for _ in range(2 * VARIETY)), _SHEETS_AT_HAND)
    for update in count():
        if update % _UPDATES_PER_SHEET == 0:
            at_hand.append(prepared())
        patches = [_patch(at_hand[index], random) for index in random.integers(len(at_hand), size=BATCH)]
        inputs = {name: np.stack([patch[name] for patch in patches]) for name in patches[0]}
        yield inputs, {"page": inputs.pop("page")}


def _patch(sheet: Arrays, random: Random) -> Arrays:
    sides = np.array(sheet["page"].shape[1:])
    # Places beyond the sheet are moved onto it, so that its borders are seen about as often as its middle.
    corner = (ALIGN * random.integers(-2, (sides - PATCH) // ALIGN + 3)).clip(0, sides - PATCH).tolist()
    patch = {}
    for name, planes in sheet.items():
        scale = int(sides[0]) // planes.shape[1]
        rows, columns = (slice(start // scale, (start + PATCH) // scale) for start in corner)
        patch[name] = planes[:, rows, columns]
    return patch
