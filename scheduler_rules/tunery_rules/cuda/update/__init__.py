"""Scatters, updates in place, stores under a condition and segment sums."""
