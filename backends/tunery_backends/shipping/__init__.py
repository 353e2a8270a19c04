"""Writes results as files that run with TVM's runtime alone."""
