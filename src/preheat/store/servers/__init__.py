"""Stores that are reached over the network."""
