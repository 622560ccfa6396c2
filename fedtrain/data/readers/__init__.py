"""A reader for each file format. Each gives raw records, and knows nothing of models."""
