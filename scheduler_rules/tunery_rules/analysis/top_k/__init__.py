"""Recognises a top-k by running its code on elements of which only the order is known."""
