"""TensorFlow Federated's processes, models and optimizers, which run on Keras 2."""
