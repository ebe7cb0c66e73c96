"""Starts the user's program with preheat in it, for `preheat run`, `build` and `report`."""
