import numpy as np
import pytest

from fedtrain.core.errors import UsageError

X = np.zeros((2, 3), np.float32)


@pytest.mark.parametrize(
    ("examples", "what"), [((X, X, X[:, 0]), "sample weights"), ((X, {"a": X}), "several targets")]
)
def test_weights_and_several_targets_are_refused(examples, what):
    from fedtrain.compat.tff.model import tff_model_fn

    with pytest.raises(UsageError, match=f"--engine=tff cannot train with {what}"):
        tff_model_fn(None, *examples)
