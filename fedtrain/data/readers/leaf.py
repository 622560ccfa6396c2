"""LEAF's JSON: `users`, `num_samples`, and `user_data` with lists `x` and `y` for each user."""

import dataclasses
import logging
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data.names import listing, tidy
from fedtrain.data.records import Records, array_records, as_text, concatenate, owned_by

_log = logging.getLogger(__name__)

_FEMNIST_SHAPE = (28, 28, 1)


def read(document: dict[str, Any], name: str) -> Records:
    data = document["user_data"]
    if not isinstance(data, dict) or not data:
        raise UsageError(f"{name}: 'user_data' must map each user to an object with 'x' and 'y'.")
    listed = document.get("users", list(data))
    users = [as_text(user) for user in listed] if isinstance(listed, list) else []
    keys = {tidy(key): key for key in data}
    users = [user if user in data else keys.get(tidy(user), user) for user in users]
    if sorted(users) != sorted(data):
        odd = sorted(set(users) ^ set(data)) or ["a repeated user"]
        raise UsageError(
            f"{name}: 'users' and 'user_data' disagree about {listing(odd)}. List each user once."
        )
    clients = [_read_user(data[user], f"{name}, user {user!r}") for user in users]
    counts = document.get("num_samples")
    stated = zip(clients, counts if isinstance(counts, list) else (), strict=False)
    # LEAF's own script overstates the counts in Shakespeare's test files.
    if wrong := [
        (records, count) for records, count in stated if as_text(count) != str(len(records))
    ]:
        _log.warning(
            "%s: 'num_samples' says %s, and there are %d examples. It is wrong for %d user(s), "
            "and is ignored.",
            *(wrong[0][0].name, wrong[0][1], len(wrong[0][0]), len(wrong)),
        )
    records = concatenate([owned_by(*pair) for pair in zip(clients, users, strict=True)], name)
    return dataclasses.replace(records, columns=_in_usual_form(records))


def _read_user(user: Any, name: str) -> Records:
    if not isinstance(user, dict) or "x" not in user:
        raise UsageError(f"{name}: expected an object with lists 'x' and 'y'.")
    records = array_records(name, {key: user[key] for key in ("x", "y") if key in user})
    x = records.columns["x"]
    if x.dtype.kind in "iuf":  # JSON does not tell 1 from 1.0.
        with np.errstate(over="ignore"):
            records.columns["x"] = x.astype(np.float32)
    return records


def _in_usual_form(records: Records) -> dict[str, np.ndarray]:
    """Gives FEMNIST's flat images their shape, and joins a text to its next character."""
    x, y = records.columns["x"], records.columns.get("y")
    if x.dtype != object:
        is_femnist = x.shape[1:] == (784,)
        return {**records.columns, "x": x.reshape(-1, *_FEMNIST_SHAPE) if is_femnist else x}
    if x.ndim > 1 or x[0].lower().endswith((".jpg", ".png")):
        raise UsageError(
            f"{records.name}: each 'x' must be numbers of one shape, or one text; found "
            f"{listing([x[0]])}. Convert it to that, or to a table or an image folder."
        )
    is_next_character = y is not None and y.dtype == object and set(map(len, y)) == {1}
    if y is not None and is_next_character and len(set(map(len, x))) == 1:
        return {"windows": x + y}
    return records.columns
