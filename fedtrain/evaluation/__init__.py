"""Scores of a model on clients, each and together."""
