"""The norm of an update, from the pass over it that checks it for NaN and infinity."""

import math
from typing import Any

from fedtrain.core.arrays import all_finite, is_numpy, l2_norm, library_of
from fedtrain.core.state import Arrays


def checked_norm(arrays: Arrays, weight: Any = 1.0) -> tuple[Any, Any]:
    """Returns the L2 norm over `weight`, and whether every entry is finite.

    Use it in place of `all_finite`, so that rounds pay for no further pass.
    """
    traced = [array for array in arrays if not is_numpy(array)]
    if not traced:
        norm = l2_norm(arrays)
        return norm / weight, math.isfinite(norm) or all_finite(arrays)
    library, share = library_of(traced[0]), 1 / weight

    def squares(array: Any) -> Any:
        # An entry that is not finite gives NaN, and a square that merely overflows infinity.
        scaled = array.astype("float32") * share
        return library.where(library.isfinite(array), scaled * scaled, math.nan).sum()

    total = sum(map(squares, arrays))
    return library.sqrt(total), ~library.isnan(total)
