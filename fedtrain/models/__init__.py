"""Keras models on any backend: builders, losses and metrics, checks and files."""
