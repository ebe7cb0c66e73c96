"""Checks an entry's stored guards against a live frame."""
