"""Products of small integers, and of floats by them, whose weights are unpacked in registers.

Vectors run along the columns, even for one row. No sum then crosses lanes, a group's scales are one vector,
and one packed layout suits any number of rows.
"""
