"""Folders of images beside folders of their masks."""

import numpy as np
import pytest
from PIL import Image

from fedtrain.core.errors import UsageError
from fedtrain.data import inference
from fedtrain.data.signature import Output, Signature
from tests.data.test_signatures import load, one

CLASSES = np.random.default_rng(0).integers(0, 3, (4, 4, 6)).astype(np.uint8)
COLOURS = np.array([[0, 0, 0], [0, 128, 0], [128, 0, 0]], np.uint8)


def with_palette(classes):
    image = Image.fromarray(classes)
    image.putpalette(COLOURS[::-1].tobytes())
    return image


def write(root, mask_of=Image.fromarray, images="images/{}.png", masks="masks/{}.png"):
    for number, classes in enumerate(CLASSES):
        for name, image in ((images, Image.fromarray(classes * 100)), (masks, mask_of(classes))):
            path = root / name.format(number, "AB"[number // 2])
            path.parent.mkdir(parents=True, exist_ok=True)
            image.save(path)
    return str(root)


@pytest.mark.parametrize(
    "mask_of",
    [
        Image.fromarray,
        with_palette,
        lambda classes: Image.fromarray(classes * 127),
        lambda classes: Image.fromarray(classes + 1),
        lambda classes: Image.fromarray(COLOURS[classes]),
        lambda classes: Image.fromarray(classes.astype(np.uint16)),
    ],
)
def test_masks_of_any_mode_become_classes(tmp_path, mask_of):
    x, y = load(write(tmp_path, mask_of), one("sparse", 4, 6, 3)).train[0].load()
    np.testing.assert_array_equal(y, CLASSES)
    np.testing.assert_allclose(x[..., 0] * 255, CLASSES * 100, rtol=1e-6)


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("{1}/images/{0}.png", "{1}/masks/{0}.png"),
        ("Images/{1}/{0}.bmp", "Labels/{1}/{0}_mask.PNG"),
        ("train/{1}/img/{0}.png", "train/{1}/ground_truth/{0}.gif"),
    ],
)
def test_clients_and_masks_of_0_and_255(tmp_path, images, masks):
    folder = write(tmp_path, lambda c: Image.fromarray(np.uint8(c > 0) * 255), images, masks)
    data = load(folder, one("binary", 4, 6, 1), num_clients=None)
    assert [client.id for client in data.train] == ["A", "B"]
    np.testing.assert_array_equal(data.train[1].load()[1], CLASSES[2:, ..., None] > 0)


def test_masks_are_resized_without_new_values_and_a_void_class_stays(tmp_path):
    voided = np.where(CLASSES == 2, 255, CLASSES).astype(np.uint8)
    folder = write(tmp_path, lambda c: Image.fromarray(np.where(c == 2, np.uint8(255), c)))
    signature = Signature(outputs=(Output("", (), (12, 12, 2), "sparse", ignored_class=255),))
    y = load(folder, signature, image_size=12).train[0].load()[1]
    np.testing.assert_array_equal(y, voided.repeat(3, axis=1).repeat(2, axis=2))


def test_masks_are_one_hot_for_such_a_loss_and_predicting_needs_none(tmp_path):
    data = load(write(tmp_path), one("one_hot", 4, 6, 3))
    np.testing.assert_array_equal(data.train[0].load()[1], np.eye(3)[CLASSES])
    assert inference.load_inputs(tmp_path / "images", data.assets).x.shape == (4, 4, 6, 1)
    Image.fromarray(CLASSES[0]).save(tmp_path / "masks/1.png")
    assert load(str(tmp_path), one("one_hot", 4, 6, 3)).fingerprint != data.fingerprint


@pytest.mark.parametrize(
    ("name", "pixels", "message"),
    [
        ("images/9.png", CLASSES[0], "9.png has no mask of the same name"),
        ("masks/9.png", CLASSES[0], "9.png has no image of the same name"),
        ("masks/1.bmp", CLASSES[0], "have one name"),
        ("masks/1.png", CLASSES[0, :2], r"1.png is 6x2 pixels, and its image .*1.png is 6x4"),
        ("masks/1.png", CLASSES[0] + 7, "1.png, the masks have 6 values"),
    ],
)
def test_what_cannot_be_paired_is_named(tmp_path, name, pixels, message):
    folder = write(tmp_path)
    Image.fromarray(pixels).save(tmp_path / name)
    with pytest.raises(UsageError, match=message):
        load(folder, one("sparse", 4, 6, 3))
