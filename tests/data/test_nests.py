"""The names of columns that stand for a place in nested inputs."""

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fedtrain.data import nests


@settings(derandomize=True, deadline=None)
@given(st.text())
@example('it\'s "both" \\u1234 \\é \n größe 年 🙂')
def test_any_key_is_read_back_from_its_column(key):
    (column,) = nests.columns_of("x", {key: (np.zeros(2),)})
    assert nests.path_in("x", column) == [key, 0]
