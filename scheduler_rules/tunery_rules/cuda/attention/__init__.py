"""Fused attention: a block takes some queries through their keys tile by tile, and stores no score."""
