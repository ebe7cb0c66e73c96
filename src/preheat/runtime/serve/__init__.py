"""Answers torch's frame evaluator. The main path is ``Region.serve`` in region.py."""
