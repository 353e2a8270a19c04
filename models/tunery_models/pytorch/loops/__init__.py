"""Tensors as formulas for their elements, and how those are cut into kernels and written as scripts."""
