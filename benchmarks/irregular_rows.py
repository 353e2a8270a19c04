"""The rows of `benchmarks.irregular`: a workload, its sizes, its inputs and its peer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from tunery_core.tensors import Array

# It changes, in place, the random arguments that must follow a pattern.
Prepare = Callable[..., None]


@dataclass(frozen=True)
class Row:
    # A file in workloads/irregular, and other values for the constants at its top.
    workload: str
    # It takes the arguments as tensors, and writes the last one or returns its values; a tuple stands for the
    # last ones. A name is another workload, which has the same parameters and is tuned too.
    peer: Callable[..., Any] | str
    constants: Mapping[str, int] = field(default_factory=dict)
    prepare: Prepare = lambda *_: None


def _distinct(indices: Array, stop: int) -> None:
    """Along the last axis. PyTorch doesn't say which of two stores to one place wins."""
    rng = np.random.default_rng(1)
    for row in indices.reshape(-1, indices.shape[-1]):
        row[:] = rng.permutation(stop)[: len(row)]


def _any(indices: Array, stop: int) -> None:
    indices[...] = np.random.default_rng(1).integers(stop, size=indices.shape)


def _bags(weights: Array, words: Array, starts: Array, _: Array) -> None:
    _any(words, len(weights))
    starts[:] = np.linspace(0, len(words), len(starts))


def _angles(cosines: Array, sines: Array, _: Array) -> None:
    sines[...], cosines[...] = np.sin(cosines), np.cos(cosines)


def _rising(rising: Array, limits: Array, _: Array) -> None:
    rising.sort(1)
    limits[:] = rising[:, rising.shape[1] // 10]


def _append(keys: Any, values: Any, positions: Any, cache: Any) -> None:
    pages, places = positions // 16, positions % 16
    cache[pages, 0, :, places], cache[pages, 1, :, places] = keys, values


def _rotate(cosines: Any, sines: Any, x: Any) -> None:
    (real, imaginary), cosines, sines = x.chunk(2, -1), cosines[:, None], sines[:, None]
    turned = real * sines
    real.mul_(cosines).addcmul_(imaginary, sines, value=-1)
    torch.addcmul(turned, imaginary, cosines, out=imaginary)


def _sized(row: Row, **sizes: Mapping[str, int]) -> dict[str, Row]:
    """At the file's own sizes, and at each of the others."""
    others = {f"{row.workload}_{name}": own for name, own in sizes.items()}
    return {
        name: Row(row.workload, row.peer, own, row.prepare)
        for name, own in ({row.workload: {}} | others).items()
    }


ROWS: dict[str, Row] = {
    **_sized(
        Row("expert_nested", "expert_flat", prepare=lambda *own: _distinct(own[2], len(own[1]))),
        small={"ROWS": 128, "DEPTH": 256},
    ),
    **_sized(
        Row(
            "index_copy",
            lambda rows, slots, out: out.index_copy_(0, slots, rows),
            prepare=lambda _, slots, out: _distinct(slots, len(out)),
        ),
        small={"ROWS": 64, "SLOTS": 64, "WIDTH": 256},
    ),
    **_sized(
        Row(
            "index_add",
            lambda rows, slots, out: out.index_add_(0, slots, rows),
            prepare=lambda _, slots, out: _any(slots, len(out)),
        ),
        small={"ROWS": 64, "SLOTS": 64, "WIDTH": 256},
        narrow={"ROWS": 200_000, "SLOTS": 20_000, "WIDTH": 64},
    ),
    **_sized(
        Row(
            "scatter",
            lambda values, columns, out: out.scatter_(1, columns, values),
            prepare=lambda _, columns, out: _distinct(columns, out.shape[1]),
        ),
        small={"ROWS": 16, "COUNT": 256, "WIDTH": 1000},
    ),
    **_sized(
        Row(
            "scatter_add",
            lambda values, columns, out: out.scatter_add_(1, columns, values),
            prepare=lambda _, columns, out: _any(columns, out.shape[1]),
        ),
        small={"ROWS": 16, "COUNT": 256, "WIDTH": 1000},
        flat={"ROWS": 1, "COUNT": 1 << 20, "WIDTH": 1 << 16},
    ),
    **_sized(
        Row("paged_append", _append, prepare=lambda *own: _distinct(own[2], 16 * len(own[3]))),
        small={"TOKENS": 5, "PAGES": 4, "HEADS": 1, "WIDTH": 32},
    ),
    **_sized(
        Row(
            "embedding_bag",
            lambda weights, words, starts, _: functional.embedding_bag(
                words, weights, starts, mode="sum", include_last_offset=True
            ),
            prepare=_bags,
        ),
        small={"ROWS": 4096, "BAGS": 64, "WORDS": 1024},
    ),
    **_sized(
        Row("running_sum", lambda x, out: torch.cumsum(x, 1, out=out)),
        short={"ROWS": 4096, "LENGTH": 64},
        flat={"ROWS": 1, "LENGTH": 1 << 22},
    ),
    "running_sum_columns": Row("running_sum_columns", lambda x, out: torch.cumsum(x, 0, out=out)),
    **_sized(
        Row("top_k", lambda x, values, _: tuple(torch.topk(x, values.shape[1]))),
        few={"K": 5},
        many={"K": 256},
        experts={"ROWS": 4096, "LENGTH": 64, "K": 8},
        two_experts={"ROWS": 4096, "LENGTH": 8, "K": 2},
    ),
    "rotate_halves": Row("rotate_halves", _rotate, prepare=_angles),
    "last_below": Row(
        "last_below", lambda rising, limits, _: (rising < limits[:, None]).sum(1) - 1, prepare=_rising
    ),
}
