"""The round, what it asks of algorithms and engines, and a file for each paper."""
