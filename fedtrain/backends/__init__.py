"""What computes: a block of clients trained, and batches scored, from given weights."""
