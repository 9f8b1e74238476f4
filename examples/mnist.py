"""MNIST (LeCun, Cortes and Burges; CC BY-SA 3.0), read from a folder or downloaded once."""

from __future__ import annotations

import gzip
import hashlib
import http.client
import urllib.request
import zlib
from pathlib import Path
from typing import Any, Literal

import platformdirs
from numpy.typing import NDArray

from napc import ArgumentError
from napc.learn.data.array_files import read_idx
from napc_runtime.files import write_file

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist"
# SHA-256 of the content, so that it does not matter how a mirror's copy is compressed.
CHECKSUMS = {
    "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
}


def load(part: Literal["train", "t10k"], kind: Literal["images", "labels"], folder: Path | None) -> NDArray[Any]:
    """uint8 images [N, 28, 28] with ink at 255, or labels [N]. Without a folder, from the user's cache."""
    name = f"{part}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
    if folder is None:
        path = platformdirs.user_cache_path("napc") / "mnist" / f"{name}.gz"
        if not path.exists():
            _download(f"{MIRROR}/{path.name}", path, name)
    else:
        path = folder / name if (folder / name).is_file() else folder / f"{name}.gz"
    try:
        return read_idx(path)
    except (OSError, ValueError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise ArgumentError(f"{path}: {reason}; pass --data a folder that holds MNIST's files, whole") from None


def _download(url: str, path: Path, name: str) -> None:
    print(f"Downloading {url}")
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            content = response.read()
        if hashlib.sha256(gzip.decompress(content)).hexdigest() != CHECKSUMS[name]:
            raise OSError("its checksum is not MNIST's")
        write_file(path, content)
    except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
        raise ArgumentError(f"cannot download {url}: {error}; fetch MNIST yourself and pass --data FOLDER") from None
