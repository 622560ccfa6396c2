"""The engine for several machines. All but `engine` and `cluster` import Ray."""
