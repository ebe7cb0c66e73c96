"""Loads or builds a function's variants before a request needs them, by calling it with made-up sizes."""
