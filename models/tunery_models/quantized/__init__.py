"""Kernels for quantised tensors, in the forms that the quantised rules recognise."""
