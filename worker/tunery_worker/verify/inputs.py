"""Seeded inputs, each kind made to expose one kind of fault. They are made from a recipe, without TVM.

Every candidate meets the negative kind, and not only finalists, or a slow kernel with a wrong maximum would
be stored as `ok`.
"""

import functools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, get_args

import ml_dtypes
import numpy as np

from tunery_core.tensors import Argument, Array
from tunery_core.wire import Frozen
from tunery_worker.calls import InputKind, PlainKind

# As a float this is a NaN. As an integer it is unlike anything that a kernel would compute by chance.
_POISON = {True: 0xFF, False: 0xA5}
AMPLE_HEADROOM = 8.0
PLAIN_KINDS: tuple[InputKind, ...] = get_args(PlainKind)
# Drawing a number costs many times what copying it does, so a larger array is made of stretches of so many.
_POOL = 1 << 22
# A prime, so that the stretches begin at no regular place in a row or a tile.
_STRETCH = 65_537


class Parameter(Frozen):
    dtype: str
    # None for a scalar.
    shape: tuple[int, ...] | None = None
    # Of a scalar that is a symbolic dimension.
    size: int | None = None
    # Whether it is read before it is written.
    seeded: bool = False
    written: bool = False
    # Of indices and shifts: the start and the stop of the values that are safe.
    allowed: tuple[int, int] | None = None
    # It decides where something is stored.
    scatters: bool = False


class Recipe(Frozen):
    """All that a function's inputs depend on, at one shape."""

    parameters: tuple[Parameter, ...]
    # It divides integers by data.
    divides: bool
    # It takes integers apart, so every bit has a meaning.
    packed: bool
    # The mean square of a term at which its longest float sum is still exact.
    headroom: float
    # The further kinds of input that its arithmetic calls for.
    hazards: tuple[InputKind, ...] = ()
    # Some inputs would put an index out of bounds, or divide an integer by zero.
    may_fault: bool = False


def poisoned(shape: tuple[int, ...], dtype: str) -> Array:
    kind = np.dtype(dtype)
    return (
        np.full(math.prod(shape) * kind.itemsize, _POISON[_is_float(dtype)], np.uint8)
        .view(kind)
        .reshape(shape)
    )


def poisoned_view(shape: tuple[int, ...], dtype: str) -> Array:
    """It takes no memory, and can only be read."""
    return np.broadcast_to(poisoned((), dtype), shape)


def make_inputs(recipe: Recipe, kind: InputKind, earlier: Sequence[Argument] = ()) -> list[Argument]:
    """They share their poisoned outputs with `earlier` inputs of the same recipe."""
    if kind not in PLAIN_KINDS:
        return _hazardous(
            recipe, kind, make_inputs(recipe, "fractional" if kind == "nan" else "random", earlier)
        )
    rng = np.random.default_rng(zlib.crc32(kind.encode()))
    arguments: list[Argument] = []
    for param in recipe.parameters:
        dtype, shape = param.dtype, param.shape
        if shape is None:
            arguments.append(_scalar(rng, dtype, kind) if param.size is None else param.size)
            continue
        if not param.seeded:
            arguments.append(earlier[len(arguments)] if earlier else poisoned(shape, dtype))
            continue
        if param.allowed or dtype == "bool":
            start, stop = param.allowed or (0, 2)
            values = rng.integers(start, min(stop, _largest(dtype) + 1), shape)
            values = _with_duplicates(values) if param.scatters and kind in ("integers", "tied") else values
        elif kind == "integers":
            values = _small_integers(rng, shape, recipe.headroom, dtype if _is_float(dtype) else "int8")
        elif _is_float(dtype):
            values = _reals(rng, shape, kind, dtype)
        else:
            values = _integers(rng, shape, kind, dtype, recipe.packed)
        if dtype.startswith("uint"):
            values = np.abs(values)
        if recipe.divides and not _is_float(dtype) and not param.allowed:
            values = np.where(values == 0, 1, values)
        arguments.append(np.asarray(values, order="C").astype(dtype, copy=False))
    return arguments


def _hazardous(recipe: Recipe, kind: InputKind, arguments: list[Argument]) -> list[Argument]:
    """Changes the largest float inputs. A NaN in a small one, such as a gain, would hide all else."""
    reals = [
        array
        for array, param in zip(arguments, recipe.parameters, strict=True)
        if isinstance(array, np.ndarray) and param.seeded and _is_float(param.dtype)
    ]
    reals.sort(key=lambda array: -array.size)
    if kind == "nan":
        rng = np.random.default_rng(0)
        results = min(math.prod(param.shape or ()) for param in recipe.parameters if param.written)
        for array in (array for array in reals if 4 * array.size >= reals[0].size):
            # In a single result, any one NaN that is kept would hide another that is dropped.
            places = [*rng.integers(array.size, size=3 if results > 16 else 1), *[0, -1] * (results > 4)]
            array.reshape(-1)[places] = np.nan
        return arguments
    # Each term undoes the one before it, along every axis. Terms that are two apart soon overflow.
    for array in reals[1:]:
        array[...] = 1
    overflow = ml_dtypes.finfo(reals[0].dtype).maxexp
    large = 2.0 ** (min(15, overflow - 1) if kind == "cancelling" else overflow * 5 // 8)
    axes: tuple[Array, ...] = np.indices(reals[0].shape, sparse=True)
    odd = functools.reduce(np.bitwise_xor, (axis % 2 == 1 for axis in axes), np.array(False))
    reals[0][...] = large
    np.copyto(reals[0], -large if kind == "cancelling" else 1 / large, "unsafe", odd)
    return arguments


def _with_duplicates(indices: Array) -> Array:
    """Along each axis, some neighbours are equal, and some places that are far apart.

    Arrays of one shape get them at the same places, so that pairs of indices repeat too.
    """
    for axis in range(np.ndim(indices)):
        lines, rng = np.moveaxis(indices, axis, 0), np.random.default_rng(axis)
        lines[1::8], length = lines[:-1:8], len(lines)
        copies = rng.integers(max(length, 1), size=(2, length // 4))
        lines[copies[0]], lines[-1:] = lines[copies[1]], lines[:1]
    return indices


def _is_float(dtype: str) -> bool:
    return "float" in dtype


def _largest(dtype: str) -> int:
    if _is_float(dtype):
        return 1 << 8
    return 1 if dtype == "bool" else int(np.iinfo(dtype).max)


def _scalar(rng: np.random.Generator, dtype: str, kind: InputKind) -> Any:
    if dtype == "bool":
        return kind in ("random", "negative", "large")
    return (
        float(rng.uniform(0.5, 2) if kind != "integers" else 2)
        if _is_float(dtype)
        else int(rng.integers(2, 5))
    )


def _drawn(rng: np.random.Generator, shape: tuple[int, ...], dtype: str, draw: Callable[[Any], Any]) -> Array:
    """Two elements are the same draw about as rarely as two float32 draws are the same number."""
    if (size := math.prod(shape)) <= 2 * _POOL:
        return np.asarray(draw(shape)).astype(dtype, copy=False)
    pool = draw(_POOL + _STRETCH).astype(dtype, copy=False)
    starts = rng.choice(_POOL, -(-size // _STRETCH), replace=False)
    return np.concatenate([pool[start : start + _STRETCH] for start in starts])[:size].reshape(shape)


def _reals(rng: np.random.Generator, shape: tuple[int, ...], kind: InputKind, dtype: str) -> Array:
    wide: Any = np.float64 if dtype == "float64" else np.float32
    if kind == "tied":
        ties = np.array([-1.5, 0.5, 2.5], wide)
        return _drawn(rng, shape, dtype, lambda n: ties[rng.integers(0, 3, n, np.uint8)])
    if kind == "fractional":
        return _drawn(rng, shape, dtype, lambda n: 0.05 + 0.9 * rng.random(n, wide))
    if kind in ("random", "large"):
        spread = wide(min(100, float(ml_dtypes.finfo(dtype).max) / 7) if kind == "large" else 1)
        return _drawn(rng, shape, dtype, lambda n: rng.standard_normal(n, wide) * spread)
    # One sign, and along every axis the least and the greatest lie at the ends, where edges go wrong.
    unit = (-1 if kind == "negative" else 1) / (1.5 + 1.5 * len(shape))
    values = _drawn(rng, shape, dtype, lambda n: (rng.random(n, wide) + (1 + 1.5 * len(shape))) * unit)
    for axis in (axis for axis, extent in enumerate(shape) if extent > 1):
        ends = np.moveaxis(values, axis, 0)
        ends[:1] = ends[:1].astype(wide) + 1.5 * unit
        ends[-1:] = ends[-1:].astype(wide) - 1.5 * unit
    return values


def _integers(
    rng: np.random.Generator, shape: tuple[int, ...], kind: InputKind, dtype: str, packed: bool
) -> Array:
    limits = np.iinfo(dtype)
    if kind == "tied":
        return rng.integers(-1, 2, shape)
    if kind in ("negative", "positive") and not packed:
        return np.rint(_reals(rng, shape, kind, "float32") * 40)
    # Far from overflow, unless every bit has a meaning of its own.
    bound = limits.max if packed else min(limits.max, 30_000 if kind == "large" else 200)
    return rng.integers(max(limits.min, -bound - 1), bound, shape, dtype, endpoint=True)


def _small_integers(rng: np.random.Generator, shape: tuple[int, ...], headroom: float, dtype: str) -> Array:
    """No zeros, so that any dropped element shows; unless sums stay exact only if most are zero."""
    choices = np.array([-1, 1, -2, 2] if headroom >= AMPLE_HEADROOM else [-1, 1], np.int8)
    values = _drawn(rng, shape, dtype, lambda n: choices[rng.integers(0, len(choices), n, np.uint8)])
    if headroom < 1 and shape:
        kept = rng.random(shape, np.float32) < headroom
        rows = np.atleast_1d(kept.squeeze())
        rows[..., :1] = rows[..., -1:] = True
        values[~kept] = 0
    return values
