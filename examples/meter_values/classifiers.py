"""The flat, the block and the digit classifiers, and their combination (Behnke 2003, sections 7.4 and 7.5)."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from examples import command
from examples.meter_values.preprocessing import digit
from examples.meter_values.synthetic import Marks
from examples.rejection import lead
from napc_runtime import Net

Codes = NDArray[np.float32]  # [N, 2, 10]: for both digits, the activity of each class
Classifier = Callable[[Marks], Codes]

QUERIED_BELOW = 0.9  # the block classifier's confidence in a digit
_HERE = Path(__file__).parent


class Lessons(NamedTuple):
    training: Marks
    validation: Marks
    options: Namespace

    def teach(
        self, spec: str | Path, inputs: Callable[[Marks], Mapping[str, Any]], sides: list[int], **settings: Any
    ) -> Net:
        """The weights that substitute the fewest validation marks."""
        held_out, truth = inputs(self.validation), self.validation.digits[:, sides]
        result = command.train(
            self.options,
            None,
            spec,
            inputs(self.training),
            np.eye(10, dtype=np.float32)[self.training.digits[:, sides]].reshape(-1, 10 * len(sides)),
            validation=0,
            metric=lambda net: substituted(_codes(net, held_out), truth).mean(),
            loss="cross_entropy",
            updates=self.options.updates,
            **settings,
        )
        return result.net


def _codes(net: Net, inputs: Mapping[str, Any]) -> Codes:
    activities = net.run(inputs)["digits"]
    return np.asarray(activities.reshape(len(activities), -1, 10))


def flat_classifier(lessons: Lessons, hidden: int) -> Classifier:
    def inputs(marks: Marks) -> dict[str, Any]:
        return {"image": marks.blocks.reshape(len(marks.blocks), -1)}

    net = lessons.teach(_HERE / "flat.yaml", inputs, [0, 1], constants={"hidden": hidden})
    return lambda marks: _codes(net, inputs(marks))


def sparse_start(lessons: Lessons) -> Mapping[str, Any]:
    """The block classifier's weights after its three feature layers have learned without labels (section 7.4.1)."""
    settings = {"rule": "hebbian", "freeze": ["value"], "updates": max(lessons.options.updates // 4, 3)}
    return command.train(lessons.options, None, "meter_value", lessons.training.blocks, **settings).net.parameters


def block_network(lessons: Lessons, **settings: Any) -> Net:
    return lessons.teach("meter_value", lambda marks: {"image": marks.blocks}, [0, 1], **settings)


def block_codes(net: Net, marks: Marks) -> Codes:
    return _codes(net, {"image": marks.blocks})


def digit_classifier(lessons: Lessons, context: Classifier) -> Classifier:
    """A network for each side, which also sees what `context` makes of the other side."""

    def one_side(side: int) -> Classifier:
        def inputs(marks: Marks) -> dict[str, Any]:
            image = np.stack([digit(block[0], side).ravel() for block in marks.blocks])
            return {"image": image, "context": context(marks)[:, 1 - side]}

        net = lessons.teach(_HERE / "digit.yaml", inputs, [side])
        return lambda marks: _codes(net, inputs(marks))

    sides = [one_side(0), one_side(1)]
    return lambda marks: np.concatenate([classify(marks) for classify in sides], axis=1)


def combined(blocks: Codes, digits: Codes) -> Codes:
    return np.where(lead(blocks)[..., None] < QUERIED_BELOW, (blocks + digits) / 2, blocks)


def substituted(codes: Codes, truth: NDArray[np.int64]) -> NDArray[np.bool_]:
    return np.asarray((codes.argmax(axis=2) != truth).any(axis=1))
