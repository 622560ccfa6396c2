"""The one place that knows every part, and puts a run together from its settings."""
