"""Leases: of the processes that need one compile, one makes it and the others wait."""
