"""Captures what Inductor built for NVIDIA GPUs, and finds out whether it can move to another of them."""
