"""Weights from files and from other libraries' arrays."""

import json
import os
import struct
import sys
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

from napc_runtime import BundleError
from napc_runtime.parameters import Parameters, write_weights
from plans import NO_GPU

VALUES = np.array([1.5, -0.25, 3e20], np.float32)


def loaded(source):
    parameters = Parameters([{"name": "w", "shape": [3]}])
    parameters.load(source)
    return parameters["w"]


def stored(dtype="F32", data=VALUES.tobytes(), shape=(3,), name="w", **metadata):  # noqa: B008
    tensor = {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}
    header = json.dumps({name: tensor, "__metadata__": metadata}).encode()
    return struct.pack("<Q", len(header)) + header + data


@pytest.mark.parametrize(
    ("dtype", "data"),
    [
        ("BF16", bytes.fromhex("c03f 80be 0040")),
        ("F16", bytes.fromhex("003e 00b4 0040")),
        ("F64", struct.pack("<3d", 1.5, -0.25, 2)),
    ],
)
def test_floats_of_every_width_load(tmp_path, dtype, data):
    (tmp_path / "w").write_bytes(stored(dtype, data))
    assert loaded(tmp_path / "w").tolist() == [1.5, -0.25, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a whole safetensors file"),
        (b"PK\3\4 as PyTorch saves", "a zip archive, as torch.save writes"),
        (stored()[:-1], "not a whole safetensors file"),
        (stored(shape=[2**62, 2**62]), "not a whole safetensors file"),
        (stored(data=b"", shape=[0, 2**63]), "cannot read the weights"),
        (stored("F8_E4M3", bytes(3)), '"w" is F8_E4M3, whose scale is unknown'),
        (stored("I8", bytes(3)), '"w" is I8, whose scale is unknown'),
        (stored("F64", struct.pack("<3d", 0, 1e300, 0)), "a number that is too large"),
        (stored(shape=[1, 3]), r"has shape \[3\], but got \[1, 3\]"),
        (stored(name="v"), "they lack w and have the unknown v"),
        (stored(napc_weights="one"), "cannot read the weights"),
        (stored(napc_weights="2"), "weights format 2"),
        (stored(napc_checkpoint="1"), "is a checkpoint"),
    ],
    ids=range(13),
)
def test_odd_files(tmp_path, content, message):
    (tmp_path / "w").write_bytes(content)
    with pytest.raises(BundleError, match=message):
        loaded(tmp_path / "w")


def test_what_is_not_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in (("pipe", "not a regular file"), ("", "not a regular file"), ("absent", "No such file")):
        with pytest.raises(BundleError, match=message):
            loaded(tmp_path / name)


def test_a_name_that_is_not_unicode(tmp_path):
    write_weights(path := tmp_path / os.fsdecode(b"caf\xe9.safetensors"), {"w": VALUES}, {})
    assert (loaded(path) == VALUES).all()


@pytest.mark.filterwarnings("error")
def test_any_damaged_byte_gives_weights_or_a_message(tmp_path):
    whole, random = stored(napc_weights="1"), np.random.default_rng(0)
    for place in range(len(whole)):
        for byte in (*b'9"', int(random.integers(256))):
            (tmp_path / "w").write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
            with suppress(BundleError):
                assert loaded(tmp_path / "w").shape == (3,)


@pytest.mark.parametrize(
    ("weights", "message"), [({"w": [1, [2], 3]}, "not an array of numbers"), ({0: VALUES}, "have the unknown 0")]
)
def test_odd_mappings(weights, message):
    with pytest.raises(BundleError, match=message):
        loaded(weights)


def test_gpu_arrays_without_get(monkeypatch):
    class LikeJax:
        __cuda_array_interface__ = None

        def __array__(self, dtype=None, copy=None):
            return VALUES

    assert (loaded({"w": LikeJax()}) == VALUES).all()
    bare = SimpleNamespace(__cuda_array_interface__=None)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(asarray=lambda _: SimpleNamespace(get=lambda: VALUES)))
    assert (loaded({"w": bare}) == VALUES).all()


def test_bfloat16_arrays():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    assert loaded({"w": np.array([1.5, -0.25, 2], bfloat16)}).tolist() == [1.5, -0.25, 2]


@pytest.mark.gpu
@pytest.mark.skipif(NO_GPU is not None, reason=f"needs a GPU: {NO_GPU}")
def test_arrays_on_a_gpu():
    cupy = pytest.importorskip("cupy")
    array = cupy.asarray(VALUES)
    for weights in (array, SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__)):
        assert (loaded({"w": weights}) == VALUES).all()
    jax = pytest.importorskip("jax")
    if jax.default_backend() == "gpu":
        assert (loaded({"w": jax.numpy.asarray(VALUES)}) == VALUES).all()
