"""The default backend, tuned for CPUs."""
