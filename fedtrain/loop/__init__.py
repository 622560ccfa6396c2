"""The round loop, with its hooks, signals and views. It drives any process."""
