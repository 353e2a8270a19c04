"""Products of small integers, and of floats by them, whose weights are unpacked in registers."""
