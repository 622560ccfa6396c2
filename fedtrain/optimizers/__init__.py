"""Optimizers for any array library, and their rates by round. Only `FLARS` is public."""

from fedtrain.optimizers.flars import FLARS

__all__ = ["FLARS"]
