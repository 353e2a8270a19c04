"""Recognises a gated product: two products of one `a`, and an elementwise function of both sums."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tunery_core.ir import dtype_of, same, substitute
from tunery_rules.analysis.access import Iterator
from tunery_rules.analysis.epilogue import joint_epilogue
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.operation import Operation, Write, remembered
from tunery_rules.analysis.product import Product, matrix_product_of

# Of the earlier products of one input, so many are tried as a partner.
_NEAREST = 4
_MOST_EPILOGUE = 10


@dataclass(frozen=True, eq=False)
class Gated:
    """All of it can run in the place of `second`, and only the epilogue's last result is needed elsewhere."""

    first: Operation
    second: Operation
    # `second` over the iterators of `first`, as the epilogue's writes are.
    aligned: Operation
    products: tuple[Product, Product]
    epilogue: Mapping[Operation, Write]

    @property
    def blocks(self) -> tuple[Operation, ...]:
        return self.first, self.second, *self.epilogue


@remembered
def gated_products(analysis: Analysis) -> list[Gated]:
    """No block is in two of them."""
    found, taken = list[Gated](), set[Operation]()
    unpaired: dict[str, list[Operation]] = defaultdict(list)
    for block in () if analysis.no_normal_form else analysis.blocks:
        if (product := matrix_product_of(block)) is None or not product.multiplies:
            continue
        earlier = unpaired[product.a.dominant.buffer]
        pairs = (_paired(analysis, first, block) for first in reversed(earlier[-_NEAREST:]))
        if gated := next((pair for pair in pairs if pair and taken.isdisjoint(pair.blocks)), None):
            found.append(gated)
            taken.update(gated.blocks)
            earlier.remove(gated.first)
        else:
            earlier.append(block)
    return found


def _paired(analysis: Analysis, first: Operation, second: Operation) -> Gated | None:
    product = matrix_product_of(first)
    assert product is not None
    if (aligned := _aligned(second, product)) is None or (other := matrix_product_of(aligned)) is None:
        return None
    if not _differ_only_in_b(product, other):
        return None
    epilogue, position = joint_epilogue(analysis, first, second, aligned, _MOST_EPILOGUE), analysis.position
    if not epilogue or position[list(epilogue)[-1]] < position[second]:
        return None
    gated = Gated(first, second, aligned, (product, replace(other, k=product.k)), epilogue)
    # A block that waits for `second` would miss the old values of a buffer that is updated in between.
    overtaken = any(
        position[p] > position[block] for block in gated.blocks for p in analysis.producers(block)
    )
    return None if overtaken or not (analysis.consumers(first) and analysis.consumers(second)) else gated


def _differ_only_in_b(one: Product, other: Product) -> bool:
    """Within the sum. Their starts and scales may differ too."""
    if not same(one.a.value, other.a.value) or dtype_of(one.b.value) != dtype_of(other.b.value):
        return False
    return same(one.term_of(one.a.value, other.b.value), other.reducer.terms[0])


def _aligned(operation: Operation, onto: Product) -> Operation | None:
    own = matrix_product_of(operation)
    assert own is not None
    axes: dict[Iterator, Iterator] = {}
    for ours, theirs in ((own.batch, onto.batch), (own.m, onto.m), (own.n, onto.n), (own.k, onto.k)):
        if len(ours) != len(theirs) or not all(map(Iterator.same_extent, ours, theirs)):
            return None
        axes |= zip(ours, theirs, strict=True)
    renamed = operation.changed(lambda e: substitute(e, {old.var: new.var for old, new in axes.items()}))
    spatial, reduced = (tuple(axes[axis] for axis in x) for x in (operation.spatial, operation.reduced))
    return replace(renamed, spatial=spatial, reduced=reduced)
