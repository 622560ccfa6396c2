"""Other programs' interfaces: TensorFlow Federated, and the checkpoints of the 2019 code."""
