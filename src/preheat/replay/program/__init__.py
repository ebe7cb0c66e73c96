"""Loads a stored graph, so that it can be called."""
