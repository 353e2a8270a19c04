"""Fused attention: a task takes some queries through their keys tile by tile, with an online softmax."""
