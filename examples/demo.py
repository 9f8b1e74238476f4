"""Runs a compiled network on a photograph, and writes the photograph and the result side by side.

    napc compile contrast_norm
    python examples/demo.py build/contrast_norm build/demo.png [PHOTOGRAPH]

Without a photograph it takes scikit-image's picture of a rocket at dusk (by SpaceX, in the public domain).
"""

import argparse
from importlib.resources import files

import numpy as np

import napc_runtime
from napc.images import read_picture, write_picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("picture")
    parser.add_argument("photograph", nargs="?")
    arguments = parser.parse_args()

    before = read_picture(arguments.photograph or str(files("skimage.data") / "rocket.jpg"), channels=1)
    net = napc_runtime.load(arguments.bundle)
    after = net.run({"image": before[None]})["result"][0]

    black, white = net.outputs["result"]["range"]
    write_picture(arguments.picture, np.concatenate([before, (after - black) / (white - black)], axis=2))
    print(f"\nRan {net.name} on the {net.backend} backend. Before and after: {arguments.picture}")


if __name__ == "__main__":
    main()
