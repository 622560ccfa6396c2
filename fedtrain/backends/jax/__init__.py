"""Keras on JAX, where a block of clients is one traced program."""
