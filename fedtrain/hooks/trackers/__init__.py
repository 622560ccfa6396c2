"""Experiment trackers, as one hook. Each library runs in a process of its own."""
