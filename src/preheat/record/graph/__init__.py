"""Finds a traced graph in the store, or compiles it and captures the result."""
