"""Generates programs, and looks for one that preheat answers differently from a fresh trace. See docs/hunt.md."""
