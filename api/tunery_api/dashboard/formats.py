"""Numbers and values as a page shows them."""

import json
import time
import zlib
from collections.abc import Sequence
from typing import Any

TIMES = "\N{MULTIPLICATION SIGN}"
NOTHING = "\N{EN DASH}"
UNSET = "not set"
_LONGEST = 80


def figure(value: float | None) -> str:
    """Three digits, and no exponent for large ones."""
    if not value:
        return NOTHING
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def duration(milliseconds: float | None) -> str:
    return _scaled(milliseconds, {"s": 1e3, "ms": 1.0, "µs": 1e-3, "ns": 1e-6})


def amount(count: float, unit: str) -> str:
    if count < 1000:
        return f"{count:g} {unit}"
    return _scaled(count, {prefix + unit: 1000.0 ** (4 - step) for step, prefix in enumerate("TGMk")})


def ratio(value: float | None) -> str:
    if not value:
        return NOTHING
    return (f"{value:.2f}" if value < 10 else figure(value)) + TIMES


def span(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def ago(moment: float) -> str:
    seconds = time.time() - moment
    return "just now" if seconds < 120 else f"{span(seconds)} ago"


def dimensions(shape: Sequence[int] | None) -> str:
    return TIMES.join(map(str, shape or ())) or "scalar"


def plain(value: Any) -> str:
    """A value of a hint's field, briefly. A long one ends in a checksum, so that two still differ."""
    if len(text := _spelled(value)) <= _LONGEST:
        return text
    return f"{text[: _LONGEST // 2]}… #{zlib.crc32(text.encode(errors='replace')):08x}"


def _spelled(value: Any) -> str:
    if value is None:
        return UNSET
    if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        separator = TIMES if all(type(item) is int for item in value) else ", "
        return separator.join(map(_spelled, value)) or "none"
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _scaled(value: float | None, units: dict[str, float]) -> str:
    if not value:
        return NOTHING
    unit = next((unit for unit, scale in units.items() if value >= scale * 0.9995), list(units)[-1])
    return f"{figure(value / units[unit])}\N{NO-BREAK SPACE}{unit}"
