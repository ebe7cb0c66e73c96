"""Reads the sizes of each call for the profile."""
