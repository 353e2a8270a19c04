"""Versions that are part of a lookup, or of a result."""

import functools
import importlib.metadata
import re

# Raise it, and `RULES_VERSION` with it, when the checks learn of a fault that stored results may have.
CHECKS_VERSION = 2


@functools.cache
def tvm_version() -> str:
    """Without importing TVM."""
    return importlib.metadata.version("apache-tvm")


def release(version: str) -> tuple[int, ...]:
    """For the order of two versions."""
    return tuple(map(int, re.findall(r"\d+", re.split(r"[^\d.]", version)[0])))
