"""What every other part builds on: errors, state, settings, randomness, nests and users' code."""
