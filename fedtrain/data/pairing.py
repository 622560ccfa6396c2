"""Folders of images and of their masks, in which files of one name belong together."""

import re
from collections.abc import Sequence
from pathlib import Path

from fedtrain.core.errors import UsageError
from fedtrain.data.names import column_key, fold

Names = tuple[str, ...]  # Of the folders above a file, then its stem.

_IMAGES = re.compile(r"(jpeg)?images?|imgs?|frames?|inputs?")
_MASKS = re.compile(
    r"masks?|labels?|annotations?|segmentations?|segmentationclass|seg|gt|groundtruths?|targets?"
)
_MARK = re.compile(r"^(image|img|mask)[-_ .]|[-_ .](image|img|mask|label|gt|seg|segmentation)$")


def pairs_in(files: Sequence[tuple[Path, Names]]) -> list[tuple[Path, Path, Names]] | None:
    """Returns each image with its mask and its other names, or None if there are no such folders.

    The two folders may be at any depth, so long as no folder of another name is beside them.
    """
    for level in range(len(files[0][1]) - 1):
        keys = [column_key(names[level]) for _, names in files]
        images = [file for file, key in zip(files, keys, strict=True) if _IMAGES.fullmatch(key)]
        masks = [file for file, key in zip(files, keys, strict=True) if _MASKS.fullmatch(key)]
        if images and masks and len(images) + len(masks) == len(files):
            return _paired(_by_name(images, level), _by_name(masks, level))
    return None


def _by_name(files: list[tuple[Path, Names]], level: int) -> dict[Names, tuple[Path, Names]]:
    found: dict[Names, tuple[Path, Names]] = {}
    for path, names in files:
        rest = names[:level] + names[level + 1 :]
        key = (*map(fold, rest[:-1]), _MARK.sub("", fold(rest[-1])))
        if key in found:
            raise UsageError(
                f"{found[key][0]} and {path} have one name, so they cannot both be paired. "
                "Rename or remove one."
            )
        found[key] = path, rest
    return found


def _paired(
    images: dict[Names, tuple[Path, Names]], masks: dict[Names, tuple[Path, Names]]
) -> list[tuple[Path, Path, Names]]:
    for own, others, lacked in ((images, masks, "mask"), (masks, images, "image")):
        if alone := [path for key, (path, _) in own.items() if key not in others]:
            more = f", and nor have {len(alone) - 1:,} more" if len(alone) > 1 else ""
            raise UsageError(
                f"{alone[0]} has no {lacked} of the same name{more}. Add it, or remove this file."
            )
    return [(path, masks[key][0], names) for key, (path, names) in images.items()]
