"""What this process belongs to and writes to: its job, its ranks, its stores and its events. It imports no torch."""
