"""Reading pictures, on synthetic files."""

import struct
import zlib
from functools import partial

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from commands import read_pages
from napc.images import open_picture, read_picture
from napc_runtime.errors import ArgumentError

DEEP = np.random.default_rng(0).integers(0, 65536, (4, 5, 7), dtype=np.uint16)
BYTES = (DEEP >> 8).astype(np.uint8)
SRGB_GAMUT = {"whitepoint": (0.3127, 0.329, 1), "primaries": (0.64, 0.33, 1, 0.3, 0.6, 1, 0.15, 0.06, 1)}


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
    write_png(path, header, b"".join(b"\1" + row.tobytes() for row in rows), *extra_chunks)


def write_png(path, header, rows, *extra_chunks):
    chunks = [b"IHDR" + header, *extra_chunks, b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = [struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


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


@pytest.mark.parametrize("compression", [None, "zlib", "lzw"])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("dtype", ["u1", "u2", "f2", "f4", "f8"])
def test_tiff_of_any_type_order_and_layout(tmp_path, dtype, order, compression):
    planes = {"u1": BYTES, "u2": DEEP}.get(dtype, DEEP / 16384 - 1).astype(dtype)
    expected = planes / {"u1": 255, "u2": 65535}.get(dtype, 1)
    write = partial(tifffile.imwrite, tmp_path / "a.tif", byteorder=order, compression=compression)
    write(planes[0], tile=(16, 16))
    assert_reads(tmp_path / "a.tif", expected[:1])
    write(planes[:3].transpose(1, 2, 0), photometric="rgb")
    assert_reads(tmp_path / "a.tif", expected[:3])
    write(planes[:3], photometric="rgb", planarconfig="separate")
    assert_reads(tmp_path / "a.tif", expected[:3])
    write(planes[:2], photometric="minisblack", planarconfig="separate")
    assert_reads(tmp_path / "a.tif", expected[:2])


def test_tiff_with_alpha(tmp_path):
    path, planes = tmp_path / "a.tif", DEEP / 65535
    tifffile.imwrite(path, DEEP[:2].transpose(1, 2, 0), photometric="minisblack", extrasamples=["unassalpha"])
    assert_reads(path, on_white(planes[:2]))
    tifffile.imwrite(path, np.uint8([[[51, 0, 0, 102], [0] * 4]]), photometric="rgb", extrasamples=["assocalpha"])
    assert_reads(path, [[[0.8, 1]], [[0.6, 1]], [[0.6, 1]]])
    assert_reads(path, [[[0.5, 0]], [[0, 0]], [[0, 0]], [[0.4, 0]]])
    cmyk = {"photometric": "separated", "planarconfig": "contig", "extrasamples": ["unassalpha"]}
    tifffile.imwrite(path, np.uint8([[[255, 0, 0, 0, 51]]]), **cmyk)
    assert_reads(path, [[[0.8]], [[1]], [[1]]])


@pytest.mark.parametrize("compression", ["group3", "group4", "packbits"])
def test_a_turned_fax(tmp_path, compression):
    tags = {262: 0, 274: 6}  # zero is white; turned
    Image.fromarray(BYTES[0] > 127).save(tmp_path / "a.tif", compression=compression, dpi=(204, 98), tiffinfo=tags)
    (page,) = read_pages(tmp_path / "a.tif", 1)
    assert_array_equal(page.planes[0], np.rot90(BYTES[0] > 127, -1))
    assert page.dpi == (98, 204)


@pytest.mark.parametrize("mode", ["YCbCr", "LAB"])
def test_tiff_in_another_colour_space(tmp_path, mode):
    Image.new("RGB", (8, 8), (204, 51, 102)).convert(mode).save(tmp_path / "a.tif", compression="tiff_lzw")
    assert_allclose(read_picture(tmp_path / "a.tif", 3)[:, 0, 0], [0.8, 0.2, 0.4], atol=3 / 255)


def test_a_tiffs_previews_are_no_pages(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.dng") as file:
        file.write(BYTES[1, :2, :2], subfiletype=1, subifds=1)
        file.write(BYTES[0])
        file.write(BYTES[2, :2, :2], subfiletype=1)
    assert_reads(tmp_path / "a.dng", BYTES[:1] / 255)


def test_a_tiff_that_lost_its_last_pages(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        for plane in BYTES:
            file.write(plane)
    with pytest.raises(ArgumentError, match="it has 4 pages, and one is needed"):
        read_picture(path, 1)
    with tifffile.TiffFile(path) as file:
        end = file.pages[2].offset
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(ArgumentError, match="truncated or damaged where page 3 should start"):
        read_pages(path, 1)


def test_48_bit_ppm(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P6 7 5 65535\n" + DEEP[:3].transpose(1, 2, 0).astype(">u2").tobytes())
    assert_reads(tmp_path / "a.ppm", DEEP[:3] / 65535)


def test_the_transparent_shade_of_a_4_bit_png(tmp_path):
    write_png(tmp_path / "a.png", struct.pack(">IIBB3x", 3, 1, 4, 0), b"\0\x53\0", b"tRNS\0\5")
    assert_reads(tmp_path / "a.png", [[[1, 0.2, 0]]])


@pytest.mark.parametrize(("white", "dtype"), [(15, "u1"), (255, "u1"), (65535, ">u2")])
def test_pgm(tmp_path, white, dtype):
    (tmp_path / "a.pgm").write_bytes(b"P5 3 1 %d\n" % white + np.array([0, 1, white], dtype).tobytes())
    assert_reads(tmp_path / "a.pgm", [[[0, 1 / white, 1]]])


def test_16_bit_tiff_where_zero_is_white(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", DEEP[0], photometric="miniswhite")
    assert_reads(tmp_path / "a.tif", 1 - DEEP[:1] / 65535)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp"])
@pytest.mark.parametrize("count", [1, 3])
def test_exif_orientation(tmp_path, suffix, count):
    picture(BYTES[:count]).save(tmp_path / f"plain{suffix}")
    plain = read_picture(tmp_path / f"plain{suffix}", count)
    mirrored = plain[..., ::-1]
    turns = {2: (mirrored, 0), 3: (plain, 2), 4: (mirrored, 2), 5: (mirrored, 1), 6: (plain, 3), 7: (mirrored, 3)}
    for tag, (planes, quarters) in (turns | {8: (plain, 1)}).items():
        picture(BYTES[:count]).save(tmp_path / f"turned{suffix}", exif=orientation(tag))
        assert_reads(tmp_path / f"turned{suffix}", np.rot90(planes, quarters, (1, 2)))


@pytest.mark.parametrize(("kind", "value"), [(2, b"300\0"), (3, bytes(4))])
def test_an_odd_exif_resolution_does_no_harm(tmp_path, kind, value):
    fields = struct.pack("<HHIIHHI", 274, 3, 1, 6, 282, kind, 4 if kind == 2 else 1) + value
    picture(BYTES[:1]).save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + fields + bytes(4))
    assert read_picture(tmp_path / "a.jpg", 1).shape == (1, 7, 5)


@pytest.mark.parametrize("planes", [BYTES, DEEP])
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_a_linear_profile_is_applied(tmp_path, planes, count):
    profile = imagecodecs.cms_profile("gray" if count < 3 else "rgb", gamma=1.0, **(SRGB_GAMUT if count > 2 else {}))
    if planes is DEEP:
        write_deep_png(tmp_path / "a.png", DEEP[:count], b"iCCPlinear\0\0" + zlib.compress(profile))
    else:
        picture(BYTES[:count]).save(tmp_path / "a.png", icc_profile=profile)
    light = planes[:count] / np.iinfo(planes.dtype).max
    shown = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    if count % 2 == 0:
        shown = on_white(np.concatenate([shown[:-1], light[-1:]]))
    assert_allclose(read_picture(tmp_path / "a.png", len(shown)), shown, atol=1e-3 if planes is DEEP else 1.5 / 255)


@pytest.mark.parametrize("profile", [imagecodecs.cms_profile("srgb"), b"damaged" * 2 + b"  RGB ", b"?"], ids=len)
def test_an_srgb_or_unusable_profile_changes_nothing(tmp_path, profile):
    for count in (1, 3):
        picture(BYTES[:count]).save(tmp_path / "a.png", icc_profile=profile)
        assert_reads(tmp_path / "a.png", BYTES[:count] / 255)


def test_four_channels_are_rgba(tmp_path):
    picture(BYTES).save(tmp_path / "a.png")
    assert_reads(tmp_path / "a.png", BYTES / 255)
    picture(BYTES[:3]).save(tmp_path / "a.png")
    assert_reads(tmp_path / "a.png", [*BYTES[:3] / 255, np.ones((5, 7))])


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_a_raster_holds_the_stored_numbers(tmp_path, suffix):
    def stored(image, **options):
        image.save(path := tmp_path / f"a{suffix}", **options)
        with open_picture(path) as opened:
            raster = opened.decode(0)
        return raster.samples[..., 0].tolist(), raster.palette is not None

    numbers = np.uint8([[0, 1, 2, 255]])
    indexed = Image.frombytes("P", (4, 1), numbers.tobytes())
    indexed.putpalette(list(range(256))[::-1] * 3)
    linear = imagecodecs.cms_profile("gray", gamma=1.0)
    assert stored(Image.fromarray(numbers), icc_profile=linear) == (numbers.tolist(), False)
    assert stored(indexed) == (numbers.tolist(), True)
    assert stored(Image.fromarray(numbers > 1)) == ([[0, 0, 1, 1]], False)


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
        (
            "huge.pgm",
            lambda path: path.write_bytes(b"P5 90000 90000 255\n"),
            "napc reads up to 600,000,000 pixels a page; cut",
        ),
        ("large.pgm", lambda path: path.write_bytes(b"P5 30000 20001 255\n"), "30000x20001, and napc reads up to"),
        ("photo.nef", lambda path: picture(BYTES[:1]).save(path, "TIFF"), "a camera's raw data; develop it"),
        ("half.tif", truncated, "truncated"),
        ("half.pdf", truncated, "cannot be read"),
        ("wide.tif", lambda path: Image.fromarray(np.int32([[70000]])).save(path), "do not fit 0 to 65535"),
        ("empty.npy", lambda path: path.touch(), "it is empty"),
        ("objects.npy", lambda path: np.save(path, np.array([{}])), "Python objects"),
        ("bytes.npy", lambda path: np.save(path, BYTES), "uint8 values is ambiguous; save floats"),
        ("batch.npy", lambda path: np.save(path, np.ones((2, 1, 3, 3))), r"\[2, 1, 3, 3\], not one picture"),
        ("four.npy", lambda path: np.save(path, DEEP / 1), r"has 4; pass a .npy array of shape \[1, H, W\]"),
    ],
)
@pytest.mark.filterwarnings("ignore:Image size")
def test_unreadable_files_are_named(tmp_path, name, make, message):
    make(tmp_path / name)
    with pytest.raises(ArgumentError, match=f"{name}: .*{message}"):
        read_picture(tmp_path / name, 1)
