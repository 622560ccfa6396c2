"""Image files as arrays of bytes."""

import collections
import contextlib
import io
import math
import threading
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.core.retries import is_storage_failure
from fedtrain.data import limits
from fedtrain.data.failures import changed, unreadable
from fedtrain.data.fingerprints import digest_content
from fedtrain.data.records import ImageFile

_GREY_MODES = frozenset(("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F"))
_ORIENTATION_TAG = 0x0112
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
FIRST_COLOUR = 1 << 24  # Above every grey level and every index of a palette.
_FILTERS_LOCK = threading.Lock()  # Threads in `catch_warnings` would restore each other's filters.


def common_shape(files: Collection[str], side: int | None) -> tuple[int, int, int]:
    """Returns the height, width and channels that all images are decoded to.

    The size is `side` square if that is given, and otherwise the images' own. If any image is in
    colour, there are three channels.
    """
    by_size = collections.defaultdict(list)
    channels = 1
    for file in files:
        with _opened(file) as image:
            by_size[_upright_size(image)].append(file)
            if channels == 1 and not _is_grey(image):
                channels = 3
    usual, *others = sorted(by_size, key=lambda size: -len(by_size[size]))
    width, height = (side, side) if side else usual
    if max(height, width) > limits.MAX_INPUT_SIDE:
        raise UsageError(
            f"The images are {width}x{height} pixels; the limit for a model's input is "
            f"{limits.MAX_INPUT_SIDE} a side. Shrink them with a flag such as --image_size=128."
        )
    if others and not side:  # Fail now, because a large set is decoded only during training.
        raise _wrong_size(by_size[others[0]][0], others[0], usual)
    return height, width, channels


def decode(files: Collection[ImageFile], shape: tuple[int, ...], resizes: bool) -> np.ndarray:
    """Returns the images upright, as uint8 of `shape`: height, width and perhaps channels."""
    from PIL import Image, ImageOps

    channels = math.prod(shape[2:])
    if len(shape) < 2 or channels not in (1, 3):
        raise UsageError(
            f"The model takes arrays of shape {shape}, which is not that of a grey or colour "
            "image. Give an .npz file with 'x' in that shape."
        )
    size = shape[1], shape[0]
    pixels = np.empty((len(files), *shape), np.uint8)
    for index, file in enumerate(files):
        with _opened(file.path, _content_of(file)) as stored:
            image = _in_mode(ImageOps.exif_transpose(stored), "L" if channels == 1 else "RGB")
        if image.size != size and not resizes:
            raise _wrong_size(file.path, image.size, size)
        pixels[index] = np.asarray(image.resize(size, Image.Resampling.BILINEAR)).reshape(shape)
    return pixels


def size_of(file: str) -> tuple[int, int]:
    """Returns the width and height of an image once it is upright."""
    with _opened(file) as image:
        return _upright_size(image)


def mask_values(file: ImageFile) -> np.ndarray:
    """Returns each pixel's grey level, its index in a palette, or FIRST_COLOUR + 0xRRGGBB."""
    from PIL import ImageOps

    with _opened(file.path, _content_of(file)) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I") or (image.mode == "P" and not _is_grey(image)):
            return np.asarray(image, np.int32)
        if image.mode == "F":
            raise ValueError("its pixels are floats, not classes; use an .npz file")
        *colours, alpha = np.moveaxis(np.asarray(image.convert("RGBA"), np.int32), -1, 0)
    red, green, blue = (colour * (alpha > 0) for colour in colours)  # Clear pixels are background.
    packed = FIRST_COLOUR + (red << 16) + (green << 8) + blue
    return np.where((red == green) & (green == blue), red, packed)


def _upright_size(image: Any) -> tuple[int, int]:
    # `getexif` would decode a whole PNG in search of EXIF data, so it is called only where the
    # header has some.
    is_turned = "exif" in image.info and image.getexif().get(_ORIENTATION_TAG, 1) > 4
    return image.size[::-1] if is_turned else image.size


def _content_of(file: ImageFile) -> bytes:
    """Returns the bytes that the run's fingerprint covers, or raises an error."""
    try:
        content = Path(file.path).read_bytes()
    except FileNotFoundError as error:
        raise changed(file.path, "has been moved or deleted") from error
    except OSError as error:
        raise unreadable(file.path, error) from error
    if digest_content(content) != file.digest:
        raise changed(file.path)
    return content


def _wrong_size(file: str, found: tuple[int, int], wanted: tuple[int, int]) -> UsageError:
    return UsageError(
        f"{file} is {found[0]}x{found[1]} pixels, and the model takes {wanted[0]}x{wanted[1]}. "
        f"Resize it, or train with a flag such as --image_size={min(wanted)}, which resizes "
        "every image."
    )


@contextlib.contextmanager
def _opened(file: str, content: bytes | None = None) -> Iterator[Any]:
    from PIL import Image

    too_large = UsageError(
        f"{file} has over {limits.MAX_IMAGE_PIXELS:,} pixels, the limit. Shrink it or remove it."
    )
    try:
        bomb = Image.DecompressionBombWarning
        with _FILTERS_LOCK, warnings.catch_warnings(action="ignore", category=bomb):
            image = Image.open(file if content is None else io.BytesIO(content), formats=_FORMATS)
        with image:
            if image.width * image.height > limits.MAX_IMAGE_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError as error:
        raise too_large from error
    except UsageError:
        raise
    except (OSError, SyntaxError, ValueError) as error:
        if isinstance(error, OSError) and is_storage_failure(error):
            raise unreadable(file, error) from error
        cause = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UsageError(
            f"{file} cannot be read as an image ({cause}). Replace it or remove it."
        ) from error


def _is_grey(image: Any) -> bool:
    if image.mode != "P":
        return image.mode in _GREY_MODES
    palette = np.reshape(image.getpalette(), (-1, 3))
    return bool((palette == palette[:, :1]).all())


def _in_mode(image: Any, mode: str) -> Any:
    from PIL import Image

    # Pillow would clip 16-bit pixels at 255, which turns a scan white, so they are scaled here.
    if image.mode.startswith("I"):
        image = Image.fromarray(np.rint(np.clip(image, 0, 65535) / 257).astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown; use an .npz file")
    elif "A" in image.mode or "transparency" in image.info:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)
