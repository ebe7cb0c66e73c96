"""Bytes by key, and the records and blobs kept in them. Nothing here imports torch or runs stored code."""
