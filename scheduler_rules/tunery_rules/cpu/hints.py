"""What the hints of the specialised CPU rules have in common."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import StrictBool

from tunery_core.devices import Device
from tunery_core.nodes import PrimFunc
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.operation import Operation
from tunery_rules.analysis.product import Product, product_of
from tunery_rules.cpu import machine
from tunery_rules.hints import Extent, Hint, InvalidHint, NotApplicable, require_normal_form
from tunery_rules.passes.inline_exp import has_exp, inline_exp
from tunery_rules.passes.prefetch import prefetch_streams
from tunery_rules.passes.split_edges import split_edges

Lanes = Literal[1, 2, 4, 8, 16, 32, 64]


class CpuHint(Hint):
    # Spread the outer tiles over the device's threads.
    parallel: StrictBool = False
    # Compute `exp`, `sigmoid`, `erf`, `tanh`, the logarithms, `sin`, `cos` and `pow` in vectors, instead of
    # calling the C library. All but `sigmoid` are within 2 ulp. A 16-bit value of the first four stays in
    # float32 through the products that follow.
    inline_exp: StrictBool = False

    def finish(self, func: PrimFunc) -> PrimFunc:
        """Runs the passes. If one changes the function, the trace no longer leads to it."""
        return inline_exp(split_edges(func)) if self.inline_exp else split_edges(func)


class TiledHint(CpuHint):
    # Rows and columns of the output that one thread's task computes.
    block: tuple[Extent, Extent]
    # Rows and columns of the tile that is held in registers. It must divide `block`; in `cpu_planes`, only
    # its rows must.
    step: tuple[Extent, Extent]
    # Elements per vector. It must divide the columns of `step`.
    vectorize: Lanes

    def vectors(self, device: Device, dtype: str) -> int:
        """In a row of the register tile. Raises InvalidHint."""
        (rows, columns), registers = self.step, device.vector_registers
        ragged = isinstance(self, PackingHint) and self.block[1] % columns
        if ragged or self.block[0] % rows or columns % self.vectorize:
            raise InvalidHint(
                f"block {self.block} must hold whole steps {self.step}, and a step whole vectors"
            )
        vectors = math.ceil(columns / min(self.vectorize, machine.lanes(device, dtype)))
        if (needed := rows * vectors + vectors + 1) > registers:
            raise InvalidHint(f"needs {needed} vector registers; {device.name} has {registers}")
        return vectors


class PackingHint(TiledHint):
    # How much of the reduction is packed at a time.
    rstep: Extent
    # The operands that are packed. `b` is the one along the vectors.
    cached_tensors: tuple[Literal["a", "b"], ...] = ("a", "b")

    @property
    def packed(self) -> tuple[bool, bool]:
        return "a" in self.cached_tensors, "b" in self.cached_tensors

    @property
    def tiles(self) -> tuple[int, int]:
        """Of a block, down and across."""
        return self.block[0] // self.step[0], self.block[1] // self.step[1]


class WeightsHint(TiledHint):
    # 1 takes the weights packed ahead of the calls, in their own dtype.
    weight_transform: Literal[0, 1] | None = None

    @property
    def packs(self) -> bool:
        return bool(self.weight_transform)


class StreamingHint(CpuHint):
    # How many elements ahead the large parameters are prefetched.
    prefetch: Extent | None = None
    # Elements per vector.
    vectorize: Lanes

    # Where memory is the limit these two decide, and which way depends on the core.
    sameness: ClassVar[Mapping[str, float]] = {"vectorize": 5, "prefetch": 5}

    def finish_streams(self, func: PrimFunc, analysis: Analysis) -> PrimFunc:
        func = self.finish(func)
        return prefetch_streams(func, _streams(analysis), self.prefetch) if self.prefetch else func


def prefetch_choices(analysis: Analysis, device: Device, row: int) -> list[int | None]:
    """A page ahead, or a whole row where rows are read several times."""
    if analysis.bytes <= 2 * device.l2_bytes:
        return [None]
    readers = Counter(buffer for block in analysis.blocks for buffer in {r.buffer for r in block.reads})
    if row <= 1024 or all(readers[buffer] < 2 for buffer in _streams(analysis)):
        return [None, 1024]
    return [None, *dict.fromkeys([1024, min(row, device.l2_bytes // 32)])]


def _streams(analysis: Analysis) -> set[str]:
    uses = [use for block in analysis.blocks for use in (*block.reads, *block.stores)]
    return {use.buffer for use in uses if 8 * use.bytes >= analysis.bytes}


def matrix_products(analysis: Analysis) -> dict[Operation, Product]:
    """Raises NotApplicable if there is none."""
    require_normal_form(analysis)
    found = {block: p for block in analysis.blocks if (p := product_of(block)) and p.multiplies}
    if not found:
        raise NotApplicable("no block sums the product of two operands")
    if not (matrices := {block: product for block, product in found.items() if product.is_matrix}):
        raise NotApplicable(
            "an operand has no axis of its own, as in a GEMV, so a register tile reuses nothing"
        )
    return matrices


def exp_choices(analysis: Analysis) -> tuple[bool, ...]:
    return (True, False) if has_exp(analysis.func) else (False,)


def tile_choices(length: int, vector: int, smallest: int = 1, largest: int = 1 << 14) -> list[int]:
    """Tiles of whole vectors near each power of two; those that divide the length where there are some."""
    found = set()
    for bound in (1 << power for power in range(15)):
        if max(vector, smallest) <= bound <= largest:
            dividing = [tile for tile in range(bound, bound // 2, -vector) if length % tile == 0]
            found.add(length if length <= bound else next(iter(dividing), bound))
    return sorted(found)


def even_tile(length: int, unit: int, bound: int) -> int:
    """A multiple of `unit`, near `bound`, that cuts `length` into equal tiles with little to pad."""
    units = math.ceil(length / unit)
    return unit * math.ceil(units / math.ceil(length / max(bound, unit)))
