"""Watches and steers Dynamo while it traces one frame."""
