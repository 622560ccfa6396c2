"""Clients that work against the others, by their data or by their updates."""
