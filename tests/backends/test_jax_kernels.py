"""Our code for stock layers on JAX gives the values and gradients of Keras's own, under vmap."""

import numpy as np
import pytest

RECURRENT = {"return_sequences": True, "return_state": True, "use_cudnn": False}
CASES = {
    "convolution by example": (lambda L: L.Conv2D(2, 3, padding="same"), (6, 5, 3)),
    "pooling with ties": (lambda L: L.MaxPooling2D(2), (5, 7, 2)),
    "overlapping pooling": (lambda L: L.MaxPooling2D(3, 2, "same"), (6, 5, 2)),
    "pooling in one dimension": (lambda L: L.MaxPooling1D(3, 1), (6, 2)),
    "small embedding": (lambda L: L.Embedding(7, 3), (11,)),
    "large embedding": (lambda L: L.Embedding(600, 3), (11,)),
    "lstm": (lambda L: L.LSTM(3, **RECURRENT), (11, 2)),
    "masked gru": (lambda L: L.GRU(3, go_backwards=True, **RECURRENT), (11, 2)),
    "masked lstm both ways": (
        lambda L: L.Bidirectional(L.LSTM(3, use_bias=False, **RECURRENT)),
        (5, 2),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_those_of_keras(jax, keras, name):
    from fedtrain.backends.jax import kernels

    make, shape = CASES[name]
    rng, layer = np.random.default_rng(0), make(keras.layers)
    layer.build((None, *shape))
    weights = [rng.normal(size=(2, *w.shape)).astype(np.float32) for w in layer.trainable_variables]
    # Few distinct values, so that maxima tie and ids repeat.
    x = rng.integers(-3, 4, (2, 4, *shape)).astype(np.float32)
    options = {"mask": rng.random((4, shape[0])) < 0.6} if "masked" in name else {}
    others = [variable.value for variable in layer.non_trainable_variables]

    def compute():
        def loss(weights, x):
            outputs = jax.tree.leaves(layer.stateless_call(weights, others, x, **options)[0])
            factors = (np.cos(np.arange(a.size)).reshape(a.shape) for a in outputs)
            return sum((a * f).sum() for a, f in zip(outputs, factors, strict=True)), outputs

        return jax.jit(jax.vmap(jax.grad(loss, (0, 1), has_aux=True)))(weights, x)

    expected = compute()
    before = dict(vars(getattr(layer, "forward_layer", layer)))
    kernels.accelerate(layer, on_gpu=True)
    assert vars(getattr(layer, "forward_layer", layer)).keys() > before.keys()
    for found, wanted in zip(*map(jax.tree.leaves, (compute(), expected)), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=2e-5)


def test_pooling_hides_no_nan(jax, keras):
    from fedtrain.backends.jax import kernels

    layer = keras.layers.MaxPooling1D(3)
    kernels.accelerate(layer, on_gpu=True)
    x = np.where(np.eye(3), np.nan, 1.0).astype(np.float32)[..., None]
    assert np.isnan(layer(x)).all()
