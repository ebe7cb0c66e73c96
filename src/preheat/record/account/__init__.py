"""Accounts for everything that a trace looked at, or refuses the entry. docs/checks.md states the rule.

``sightings`` watches the trace, and ``ledger`` turns what it saw into facts. The other modules serve those two.
"""
