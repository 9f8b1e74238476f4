"""The face example, on synthetic pictures in which the eyes are two spots."""

import numpy as np
import pytest
from PIL import Image

import napc
from examples.faces import bioid, blobs, localization, views

EYES = np.array([[[232, 110], [161, 114]], [[170, 150], [121, 147]], [[260, 99], [205, 100]]], float)


@pytest.fixture
def folder(tmp_path):
    """In BioID's published form."""
    rows, columns = np.mgrid[:286, :384]
    for number, eyes in enumerate(EYES):
        spots = sum(np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 128) for x, y in eyes)
        Image.fromarray(np.uint8(250 * spots)).save(tmp_path / f"BioID_{number:04}.pgm")
        marks = "\t".join(f"{value:.0f}" for value in eyes.ravel())
        (tmp_path / f"BioID_{number:04}.eye").write_bytes(f"#LX\tLY\tRX\tRY\r\n{marks}\r\n".encode())
    return tmp_path


def test_the_marks_stay_on_the_eyes_however_a_face_is_varied_or_moved(folder):
    faces, random = bioid.load(folder), np.random.default_rng(0)
    for seen in (*(views.varied(faces, random) for _ in range(10)), *views.moving(faces)):
        assert (seen.eyes[:, 0, 0] > seen.eyes[:, 1, 0]).all()
        for image, eyes in zip(*seen, strict=True):
            bright = (image - 0.2).clip(0)
            centre = [np.average(index, weights=bright) for index in np.indices(image.shape)[::-1]]
            np.testing.assert_allclose((np.array(centre) + 0.5) * 4 - 0.5, eyes.mean(axis=0), atol=0.9)


def test_both_forms_of_the_data_agree(folder):
    faces = bioid.load(folder)
    np.savez(folder / "packed.npz", images=np.uint8(np.rint(255 * faces.images)), eyes=EYES.reshape(-1, 4))
    packed = bioid.load(folder / "packed.npz")
    assert (packed.images == faces.images).all() and (packed.eyes == faces.eyes).all()


def test_settings_are_tried_without_the_test_faces():
    faces = bioid.Faces(np.arange(1521), np.arange(1521))
    training, test, kept, held = (set(part.eyes) for mode in (False, True) for part in bioid.split(faces, mode))
    assert list(map(len, (training, test, kept, held))) == [1000, 521, 800, 200]
    assert kept | held == training and not training & test


def test_a_blob_gives_back_its_eye():
    found = blobs.locate(blobs.targets(EYES)["eyes"])
    assert (blobs.eye_error(found.eyes, EYES) < 0.02).all()
    # Equation 10.3 is 1 for a blob that holds all the activity, which a Gaussian's tails deny it.
    compact = blobs.targets(EYES[:1])["eyes"] > 0.3
    assert blobs.locate(compact.astype(np.float32)).confidence == pytest.approx(1, abs=0.01)


def test_a_second_blob_or_a_faint_one_lowers_only_the_confidence():
    clean = blobs.targets(EYES)["eyes"]
    sure = blobs.locate(clean)
    for activities in (clean + 0.8 * np.roll(clean, 12, axis=2), clean / 10):
        found = blobs.locate(activities)
        np.testing.assert_allclose(found.eyes, sure.eyes, atol=1e-3)
        assert (found.confidence < sure.confidence / 2).all()
    assert not blobs.locate(0 * clean).confidence.any()


def test_the_error_is_the_worse_eye_over_the_distance_of_the_eyes():
    marked = np.array([[[50.0, 0], [0, 0]]])
    assert blobs.eye_error(marked + np.array([[1, 0], [3, 4]]), marked) == [0.1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("extra.pgm", b"", "extra.pgm has no .eye file"),
        ("BioID_0001.pgm", b"P5 1 1 255 x", "BioID_0001.pgm is not 384x286 pixels"),
        ("BioID_0001.eye", b"left right", "could not convert"),
    ],
)
def test_a_faulty_folder(folder, name, content, message):
    (folder / name).write_bytes(content)
    with pytest.raises(napc.ArgumentError, match=f"{message}.*; pass --data the folder"):
        bioid.load(folder)


def test_the_example_publishes_what_it_prints_and_no_weights(folder, published):
    rows = published(
        localization.localization, "face_localization", data=folder, updates=2, weights=None, validate=False
    )
    assert " of 150 " in rows[-1] and not (folder / "specs").exists()
