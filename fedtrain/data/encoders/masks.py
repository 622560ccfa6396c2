"""Image files that give each pixel's class, as targets."""

import dataclasses
import logging
import math
from collections.abc import Sequence

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data.encoders import image_files
from fedtrain.data.encoders.targets import ArrayTarget
from fedtrain.data.records import ImageFile, Records
from fedtrain.data.signature import Output

_log = logging.getLogger(__name__)

_MOST_CLASSES = 256
_LOSSY = "If the masks were smoothed or saved as JPEG, save exact ones as PNG."


@dataclasses.dataclass(frozen=True)
class Masks(ArrayTarget):
    """A pixel of `pixel_values[i]` gets the class `targets[i]`."""

    pixel_values: list[int] = dataclasses.field(default_factory=list)
    targets: list[int] = dataclasses.field(default_factory=list)

    @classmethod
    def fit(cls, parts: Sequence[Records], side: int | None, output: Output | None) -> "Masks":
        width, ignored = (output.width, output.ignored_class) if output else (0, None)
        most = min(max(width, 2), _MOST_CLASSES) if width else _MOST_CLASSES
        found: set[int] = set()
        for image in (image for part in parts for image in _images(part)):
            values = _values_of(image)
            found.update(np.unique(values).tolist())
            if len(classes := sorted(found - {ignored})) > most:
                raise UsageError(
                    f"With {image.mask and image.mask.path}, the masks have {len(classes):,} "
                    f"values ({_named(classes)}), and there is room for {most} classes. Give the "
                    "model's output a channel for each, or its sparse loss an ignore_class for a "
                    f"value that marks no class. {_LOSSY}"
                )
        if len(found) < 2:
            raise UsageError(
                f"{parts[0].name}: every pixel of every mask is {_named(classes)}, so there is "
                "nothing to learn. Check how the masks were saved."
            )
        are_numbers = classes[-1] < (most if width else 2 * len(classes))
        targets = {value: value if are_numbers else n for n, value in enumerate(classes)}
        if not are_numbers:
            _log.info("Mask values %s become classes from 0, in that order.", _named(classes))
        count = max(width or max(targets.values()) + 1, 2)
        targets |= {ignored: ignored} if ignored in found else {}
        is_one_hot = bool(output and width > 1 and output.loss not in ("sparse", "own"))
        is_yes_or_no = width == 1 or (not width and count == 2)
        shape = [*((side, side) if side else _values_of(_images(parts[0])[0]).shape)]
        return cls(
            "mask",
            "compiled",
            math.prod(shape),
            shape=shape + [1] * is_yes_or_no,
            dtype="float32" if is_yes_or_no else "int32",
            classes=count,
            ignored_class=ignored,
            is_one_hot=is_one_hot,
            pixel_values=sorted(targets),
            targets=[targets[value] for value in sorted(targets)],
        )

    def encode(self, records: Records) -> np.ndarray:
        """Returns bytes, which `finish` widens."""
        from PIL import Image

        known, targets = np.array(self.pixel_values), np.array(self.targets, np.uint8)
        y = np.empty((len(records), *self.shape), np.uint8)
        for index, image in enumerate(_images(records)):
            values = _values_of(image)
            places = known.searchsorted(values).clip(max=len(known) - 1)
            if len(unknown := values[known[places] != values]):
                raise UsageError(
                    f"{image.mask and image.mask.path} has the value {_named(unknown[:1])}, and "
                    f"the run's masks have {_named(known)}. Give masks like those. {_LOSSY}"
                )
            size = self.shape[1], self.shape[0]
            resized = Image.fromarray(targets[places]).resize(size, Image.Resampling.NEAREST)
            y[index] = np.asarray(resized).reshape(self.shape)
        return y

    def finish(self, y: np.ndarray) -> np.ndarray:
        return super().finish(y if self.is_one_hot else y.astype(self.dtype))


def has_masks(records: Records) -> bool:
    return records.kind == "images" and "mask" in records.columns


def _images(records: Records) -> Sequence[ImageFile]:
    if records.images is None or not has_masks(records):
        raise UsageError(
            f"{records.name} has no masks, and the model was trained on such. Give a folder that "
            "holds images/ and masks/."
        )
    return records.images.tolist()


def _values_of(image: ImageFile) -> np.ndarray:
    assert image.mask
    values, (width, height) = image_files.mask_values(image.mask), image_files.size_of(image.path)
    if values.shape != (height, width):
        raise UsageError(
            f"{image.mask.path} is {values.shape[1]}x{values.shape[0]} pixels, and its image "
            f"{image.path} is {width}x{height}. Give each mask the size of its image."
        )
    return values


def value_name(value: int) -> str:
    colour = value - image_files.FIRST_COLOUR
    return str(value) if colour < 0 else f"#{colour:06x}"


def _named(values: Sequence[int] | np.ndarray) -> str:
    return ", ".join([*map(value_name, values[:10]), *["..."] * (len(values) > 10)])
