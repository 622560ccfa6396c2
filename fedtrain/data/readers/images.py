"""Image folders: client/class/image, class/image, or bare images. Files are decoded later."""

import collections

from fedtrain.core.errors import UsageError
from fedtrain.data.layout import DataFile
from fedtrain.data.records import Records, objects


def read(files: list[DataFile], name: str) -> Records:
    depth = collections.Counter(len(file.names) for file in files).most_common(1)[0][0]
    for file in files:
        if len(file.names) != depth or depth > 3:
            raise UsageError(
                f"{file.path} is {len(file.names) - 1} folder(s) deep. Arrange all images of "
                f"{name} as class/image, or all as client/class/image."
            )
    columns = {"file": objects(str(file.path) for file in files)}
    if depth > 1:
        columns["label"] = objects(file.names[-2] for file in files)
    clients = objects(file.client for file in files) if depth == 3 else None
    return Records("images", name, columns, clients)
