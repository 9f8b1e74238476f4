"""The one small spec that the tests of layouts share, so that they share its kernels too."""

import copy

PYRAMID = {
    "napc": 1,
    "name": "pyramid",
    "size": {"height": 8, "width": 12},
    "steps": 4,
    "layers": [
        {"name": "camera", "features": [{"name": "image", "input": True}]},
        {
            "name": "level",
            "scale": 2,
            "repeat": 2,
            "features": [
                {
                    "name": "state",
                    "count": 4,
                    "transfer": "tanh",
                    "projections": {
                        "input": {"from": "camera.image", "when": "level == 0"},
                        "forward": {"from": "below.state", "when": "level > 0"},
                        "lateral": {"from": "state", "window": 3},
                    },
                }
            ],
        },
    ],
    "outputs": {"out": "level1.state"},
}


def pyramid(**top):
    return copy.deepcopy(PYRAMID) | top
