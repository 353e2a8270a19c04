"""Keeps every access inside its buffer: by proof where sizes decide the index, and else by a check."""
