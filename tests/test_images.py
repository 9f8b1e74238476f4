"""Reading and writing pictures, on synthetic files."""

import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from napc.images import read_picture, write_picture
from napc_runtime.errors import ArgumentError

DEEP = np.random.default_rng(0).integers(0, 65536, (4, 5, 7), dtype=np.uint16)
BYTES = (DEEP >> 8).astype(np.uint8)


def picture(planes):
    return Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0))


def on_white(planes):
    return planes[:-1] * planes[-1] + 1 - planes[-1]


def assert_reads(path, expected):
    array = read_picture(path, len(expected))
    assert (array.dtype, array.shape, array.flags.c_contiguous) == (np.float32, np.shape(expected), True)
    assert_allclose(array, expected, rtol=0, atol=2e-7)


def orientation(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif


def write_deep_png(path, planes, *extra_chunks):
    """Pillow cannot write 16-bit colour. Rows use the Sub filter, which depends on the pixel's size."""
    count, height, width = planes.shape
    rows = planes.transpose(1, 2, 0).astype(">u2", order="C").view(np.uint8)
    rows = np.diff(rows, axis=1, prepend=np.uint8(0))
    header = struct.pack(">IIBB3x", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[count])
    data = zlib.compress(b"".join(b"\1" + row.tobytes() for row in rows))
    chunks = [b"IHDR" + header, *extra_chunks, b"IDAT" + data, b"IEND"]
    framed = [struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_deep_tiff(path, planes, order="<", deflate=False, separate=False, white_is_zero=False):
    count, height, width = planes.shape
    data = planes.transpose(1, 2, 0).astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if deflate else data
    colours = 2 if count == 3 else 0 if white_is_zero else 1
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: colours}
    tags |= {273: 8 + 2 + 10 * 12 + 4, 277: count, 278: height, 279: len(data), 284: 2 if separate else 1}
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    path.write_bytes(header + entries + bytes(4) + data)


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_16_bit_png(tmp_path, count):
    write_deep_png(tmp_path / "a.png", DEEP[:count])
    planes = DEEP[:count] / 65535
    assert_reads(tmp_path / "a.png", planes if count % 2 else on_white(planes))


@pytest.mark.parametrize("count", [1, 3])
def test_16_bit_png_turned_and_with_a_transparent_colour(tmp_path, count):
    key = b"tRNS" + DEEP[:count, 1, 2].astype(">u2").tobytes()
    write_deep_png(tmp_path / "a.png", DEEP[:count], key, b"eXIf" + orientation(6).tobytes()[6:])
    expected = DEEP[:count] / 65535
    expected[:, 1, 2] = 1
    assert_reads(tmp_path / "a.png", np.rot90(expected, -1, (1, 2)))


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("count", [1, 3])
def test_16_bit_tiff(tmp_path, count, order, deflate):
    write_deep_tiff(tmp_path / "a.tif", DEEP[:count], order, deflate)
    assert_reads(tmp_path / "a.tif", DEEP[:count] / 65535)


@pytest.mark.parametrize(("white", "dtype"), [(15, "u1"), (255, "u1"), (65535, ">u2")])
def test_pgm(tmp_path, white, dtype):
    (tmp_path / "a.pgm").write_bytes(b"P5 3 1 %d\n" % white + np.array([0, 1, white], dtype).tobytes())
    assert_reads(tmp_path / "a.pgm", [[[0, 1 / white, 1]]])


def test_16_bit_tiff_where_zero_is_white(tmp_path):
    write_deep_tiff(tmp_path / "a.tif", DEEP[:1], white_is_zero=True)
    assert_reads(tmp_path / "a.tif", 1 - DEEP[:1] / 65535)


def test_float_tiff_keeps_its_values(tmp_path):
    Image.fromarray(np.float32([[-1, 0.125, 3]])).save(tmp_path / "a.tif")
    assert_reads(tmp_path / "a.tif", [[[-1, 0.125, 3]]])


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp"])
@pytest.mark.parametrize(("tag", "turns"), [(3, 2), (6, -1), (8, 1)])
@pytest.mark.parametrize("count", [1, 3])
def test_exif_rotation(tmp_path, suffix, tag, turns, count):
    picture(BYTES[:count]).save(tmp_path / f"plain{suffix}")
    picture(BYTES[:count]).save(tmp_path / f"turned{suffix}", exif=orientation(tag))
    plain = read_picture(tmp_path / f"plain{suffix}", count)
    assert_reads(tmp_path / f"turned{suffix}", np.rot90(plain, turns, (1, 2)))


@pytest.mark.parametrize("count", [2, 4])
def test_alpha_is_shown_on_white(tmp_path, count):
    picture(BYTES[:count]).save(tmp_path / "a.png")
    assert_reads(tmp_path / "a.png", on_white(BYTES[:count] / 255))


@pytest.mark.parametrize("suffix", [".png", ".gif"])
def test_palette_with_a_transparent_entry(tmp_path, suffix):
    image = Image.frombytes("P", (3, 1), bytes([2, 0, 1]))
    image.putpalette([255, 0, 0, 0, 0, 0, 0, 51, 255])
    image.save(tmp_path / f"a{suffix}", transparency=1)
    assert_reads(tmp_path / f"a{suffix}", [[[0, 1, 1]], [[0.2, 0, 1]], [[1, 0, 1]]])


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_cmyk(tmp_path, suffix):
    Image.new("CMYK", (1, 1), (255, 0, 0, 51)).save(tmp_path / f"a{suffix}")
    assert_reads(tmp_path / f"a{suffix}", [[[0]], [[0.8]], [[0.8]]])


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pbm", ".bmp"])
def test_one_bit(tmp_path, suffix):
    Image.fromarray(BYTES[0] > 127).save(tmp_path / f"a{suffix}")
    assert_reads(tmp_path / f"a{suffix}", BYTES[:1] > 127)


def test_colour_into_one_channel_is_unrounded_luma(tmp_path):
    picture(BYTES[:3]).save(tmp_path / "a.png")
    assert_reads(tmp_path / "a.png", np.tensordot([[0.299, 0.587, 0.114]], BYTES[:3] / 255, 1))


def test_grey_is_the_same_in_a_grey_and_a_colour_file(tmp_path):
    ramp = Image.linear_gradient("L")
    ramp.save(tmp_path / "grey.png")
    ramp.convert("RGB").save(tmp_path / "colour.png")
    for channels in (1, 3):
        assert_array_equal(*(read_picture(tmp_path / name, channels) for name in ("grey.png", "colour.png")))


@pytest.mark.parametrize(("shape", "channels"), [((2, 6), 1), ((2, 2, 3), 2), ((1, 3, 2, 2), 3)])
def test_npy_input(tmp_path, shape, channels):
    array = np.asfortranarray(np.arange(-6, 6, dtype=">f8").reshape(shape))
    np.save(tmp_path / "a.npy", array)
    assert_reads(tmp_path / "a.npy", array.reshape(channels, *shape[-2:]))


def truncated(path):
    picture(np.tile(BYTES[:3], (1, 20, 20))).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("absent.png", lambda path: None, "No such file"),
        ("folder.png", lambda path: path.mkdir(), "Is a directory"),
        ("text.png", lambda path: path.write_text("hello"), "not a picture in a known format"),
        ("half.png", truncated, "truncated"),
        ("half.jpg", truncated, "truncated"),
        ("huge.pgm", lambda path: path.write_bytes(b"P5 90000 90000 255\n"), "exceeds limit"),
        ("wide.tif", lambda path: Image.fromarray(np.int32([[70000]])).save(path), "do not fit 16 bits"),
        ("planes.tif", lambda path: write_deep_tiff(path, DEEP[:3], separate=True), "save them interleaved"),
        ("empty.npy", lambda path: path.touch(), "cannot be read"),
        ("objects.npy", lambda path: np.save(path, np.array([{}])), "Object arrays"),
        ("bytes.npy", lambda path: np.save(path, BYTES), "uint8 values is ambiguous; save floats"),
        ("batch.npy", lambda path: np.save(path, np.ones((2, 1, 3, 3))), r"\[2, 1, 3, 3\], not one picture"),
        ("four.npy", lambda path: np.save(path, DEEP / 1), r"has 4; pass a .npy array of shape \[1, H, W\]"),
    ],
)
def test_unreadable_files_are_named(tmp_path, name, make, message):
    make(tmp_path / name)
    with pytest.raises(ArgumentError, match=f"{name}: .*{message}"):
        read_picture(tmp_path / name, 1)


@pytest.mark.parametrize("name", ["new folder/é.png", "a.TIF"])
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_written_channels(tmp_path, name, count):
    write_picture(tmp_path / name, BYTES[:count] / 255)
    expected = BYTES[:3].transpose(1, 2, 0) if count == 3 else np.concatenate(BYTES[:count], axis=1)
    with Image.open(tmp_path / name) as image:
        assert_array_equal(image, expected)


@pytest.mark.filterwarnings("error")
def test_range_is_black_to_white(tmp_path):
    write_picture(tmp_path / "a.png", [[[-np.inf, -3, -2, 0.5, 2, 3e38, np.nan]]], (-2, 2))
    assert_reads(tmp_path / "a.png", np.array([[[0, 0, 0, 159, 255, 255, 0]]]) / 255)


def test_npy_output_keeps_floats_and_has_ordinary_permissions(tmp_path):
    array = DEEP / np.float32(-7)
    write_picture(tmp_path / "a.NPY", array, (0, 1))
    assert_array_equal(np.load(tmp_path / "a.NPY"), array, strict=True)
    (tmp_path / "ordinary").touch()
    assert (tmp_path / "a.NPY").stat().st_mode == (tmp_path / "ordinary").stat().st_mode


@pytest.mark.parametrize(
    ("name", "shape", "limits", "message"),
    [
        ("a.txt", (1, 2, 2), (0, 1), 'cannot write ".txt" files; end the name in .png'),
        ("a.png", (2, 2), (0, 1), r"shape \[2, 2\]; a picture is \[C, H, W\]"),
        ("a.png", (1, 2, 2), (1, 1), "gives black and white the same value"),
        ("a.jpg", (1, 1, 70000), (0, 1), "cannot be written"),
    ],
)
def test_a_failed_write_leaves_the_old_file_alone(tmp_path, name, shape, limits, message):
    (tmp_path / name).write_text("old")
    with pytest.raises(ArgumentError, match=f"{name}: .*{message}"):
        write_picture(tmp_path / name, np.zeros(shape), limits)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
