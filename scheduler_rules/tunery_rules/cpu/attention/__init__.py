"""Fused attention: a task takes some queries through their keys tile by tile, and stores no whole row of scores."""
