"""Fingerprints: what stands for a function, a class or the state of the process in another process."""
