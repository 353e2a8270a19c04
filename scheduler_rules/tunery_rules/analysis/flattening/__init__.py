"""Brings nested blocks and hand-written loops to the normal form, where their data flow allows it."""
