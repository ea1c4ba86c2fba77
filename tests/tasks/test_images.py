"""Reading image files, and augmenting them."""

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tfga
from tfga.tasks.io.images import list_images, read_image
from tfga.tasks.pretrained.image_classifier import augment_hub_image, hub_image_corpus

GRAY = np.uint8([[0, 60, 120], [180, 240, 255]])


def save_rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was turned by 90 degrees.
    Image.fromarray(np.rot90(GRAY)).save(path, exif=exif)


def save_transparent(path):
    is_white = GRAY == 255
    channels = np.where(is_white, 0, GRAY), np.where(is_white, 0, 255)
    Image.fromarray(np.uint8(np.stack(channels, -1))).save(path)


@pytest.mark.parametrize(
    ("name", "save_image"),
    [
        ("gray.PNG", Image.fromarray(GRAY).save),
        ("rgb.bmp", Image.fromarray(GRAY).convert("RGB").save),
        ("palette.gif", Image.fromarray(GRAY).convert("P").save),
        ("cmyk.tif", Image.fromarray(GRAY).convert("CMYK").save),
        ("deep.png", Image.fromarray(np.uint16(GRAY) * 257).save),
        ("misnamed.jpg", lambda path: Image.fromarray(GRAY).save(path, "PNG")),
        ("rotated.png", save_rotated),
        ("transparent.png", save_transparent),
    ],
)
def test_an_image_reads_the_same_however_it_was_saved(tmp_path, name, save_image):
    save_image(tmp_path / name)
    assert list_images(str(tmp_path), []) == [name]
    np.testing.assert_array_equal(read_image(tmp_path / name), np.stack([GRAY] * 3, -1))


def write_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(GRAY).save(directory / name, "PNG")


def test_hidden_files_are_ignored_and_other_files_reported(tmp_path):
    hidden = ["a/._1.png", "__MACOSX/a/1.png", ".ipynb_checkpoints/1.png", "a/Thumbs.db"]
    write_files(tmp_path, ["b/x/2.png", "a/1.png", "README.txt", *hidden])
    log_lines = []
    assert list_images(str(tmp_path), log_lines) == ["a/1.png", "b/x/2.png"]
    assert log_lines == [f"{tmp_path}: left out 1 other files, such as README.txt."]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "has no files named"),
        (["a/1.png"], "two classes or more"),
        (["A/1.png", "a/1.png", "b/1.png"], "differ only in spelling, such as 'a'"),
        (["a/1.png", "b/1.png", "2.png"], r"2\.png has no class"),
        (["train/a/1.png", "test/a/1.png"], "a directory per split"),
        (["a/1.png", "b/1.HEIC"], r"Convert \.heic files"),
    ],
)
def test_a_wrong_layout_is_rejected_with_its_cause(tmp_path, names, message):
    write_files(tmp_path, names)
    with pytest.raises(tfga.InputError, match=message):
        hub_image_corpus(str(tmp_path), "unused")


def test_a_truncated_image_or_an_unknown_class_is_rejected_before_training(tmp_path):
    write_files(tmp_path, ["data/a/1.png", "data/b/1.png", "other/c/1.png"])
    with pytest.raises(tfga.InputError, match=r"other/c/1\.png.*'c'"):
        hub_image_corpus(f"{tmp_path}/data", "unused", validation_path=f"{tmp_path}/other")
    (tmp_path / "data/b/2.png").write_bytes((tmp_path / "data/b/1.png").read_bytes()[:45])
    with pytest.raises(tfga.InputError, match=r"Cannot read the image .*b/2\.png"):
        hub_image_corpus(f"{tmp_path}/data", "unused")


@pytest.mark.parametrize("flip", [False, True])
def test_augmentation_crops_within_the_image_and_flips_only_if_allowed(flip):
    ramp = tf.broadcast_to(tf.linspace(1.0, 2.0, 8)[None, :, None], [8, 8, 3])
    crops = [augment_hub_image((ramp, 0), [index, 0], flip=flip)[0] for index in range(20)]
    widths = np.array([crop[0, -1, 0] - crop[0, 0, 0] for crop in crops])
    assert np.min(crops) >= 1
    assert 0.8 <= np.abs(widths).min() < np.abs(widths).max() <= 1
    assert (widths < 0).any() == flip
