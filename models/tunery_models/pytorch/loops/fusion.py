"""Decides which values get a loop nest of their own, and which of those share a kernel."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tunery_models.pytorch.loops.sizes import count
from tunery_models.pytorch.loops.values import Kind, Value

_MOVES = (Kind.VIEW, Kind.COPY)
_INLINED = (*_MOVES, Kind.POINTWISE)
_PRODUCTS = (Kind.MATMUL, Kind.CONVOLUTION)
# A script may nest only so deep, and its analysis takes time for each block.
_MOST_INLINED, _MOST_NESTS, _MOST_MEMBERS = 16, 24, 64


@dataclass(eq=False)
class Group:
    """The values that one kernel has loops for. Only the last is read by others."""

    kind: Literal["rows", "product", "attention", "closed"]
    values: list[Value] = field(default_factory=list)


class Plan:
    """`results` must be stored. A product in `no_attention` is known to begin none."""

    def __init__(self, results: Sequence[Value], no_attention: Collection[Value] = ()) -> None:
        self._values = needed(results)
        self._kept = {*results, *(value for value in self._values if value.stored)}
        self._users: dict[Value, list[Value]] = defaultdict(list)
        for value in self._values:
            for operand in dict.fromkeys(value.operands):
                self._users[operand].append(value)
        self._group: dict[Value, Group] = {}
        products = [value for value in self._values if value.kind in _PRODUCTS]
        for product in products:
            if product not in self._group and product not in no_attention:
                self._claim("attention", self._attention(product))
        for product in products:
            if product not in self._group:
                self._claim("product", self._gated(product) or self._with_epilogue([product]) or [product])
        # The values that have loops of their own, with those whose loops read each.
        self.nests = self._nests()
        self.groups = self._groups()

    def _claim(self, kind: Literal["product", "attention"], members: Sequence[Value]) -> None:
        self._group |= dict.fromkeys(members, Group(kind))
        self._kept.update(members[-1:])

    def _regions(self, seeds: list[Value], admits: Callable[[Value], bool]) -> Iterator[list[Value]]:
        """Ever more of what follows the seeds, whenever nothing outside needs any of it but the last."""
        members, waiting, new = list(seeds), list[tuple[int, Value]](), seeds
        while self._kept.isdisjoint(new) and len(members) < _MOST_MEMBERS:
            for user in {user for value in new for user in self._users[value]} - {v for _, v in waiting}:
                heapq.heappush(waiting, (user.number, user))
            if not waiting or (value := heapq.heappop(waiting)[1]) in self._group or not admits(value):
                return
            members.append(value)
            new = [value]
            if not waiting:
                yield list(members)

    def _with_epilogue(self, products: list[Value]) -> list[Value]:
        regions = self._regions(products, lambda x: x.aligned and x.size == products[0].size)
        ends = (region for region in regions if not region[-1].transparent or region[-1] in self._kept)
        return max(ends, key=len, default=[])

    def _gated(self, product: Value) -> list[Value]:
        """Two products of one operand, and a function of both."""
        others = self._users[product.operands[0]] if product.kind is Kind.MATMUL else []
        for other in others[:_MOST_NESTS]:
            is_twin = other.kind is Kind.MATMUL and other.shape == product.shape and other is not product
            if is_twin and other not in self._group and (region := self._with_epilogue([product, other])):
                return region
        return []

    def _attention(self, product: Value) -> list[Value]:
        """What may be one, by its outline. The recogniser has the last word."""
        kinds = (*_INLINED, Kind.REDUCTION, Kind.MATMUL)
        for region in self._regions([product], lambda x: x.kind in kinds) if product.kind in kinds else ():
            found = Counter(value.kind for value in region)
            if found[Kind.MATMUL] > 1:
                if found[Kind.MATMUL] > 2 or found[Kind.REDUCTION] < 2 or region[-1].kind is not Kind.MATMUL:
                    return []
                return region[:-1] + self._as_it_is_needed(region[-1])
        return []

    def _as_it_is_needed(self, mixed: Value) -> list[Value]:
        """With the casts and the copy that bring an attention's result into its next reader's layout."""

        def moves(x: Value) -> bool:
            return (
                x.kind in _INLINED
                and len(x.operands) == 1
                and x.size == mixed.size
                and (x.kind in _MOVES or x.dtype != x.operands[0].dtype)
            )

        regions = self._regions([mixed], moves)
        ends = (own for own in regions if own[-1].kind is not Kind.VIEW or own[-1] in self._kept)
        return max(ends, key=len, default=[mixed])

    def _nests(self) -> dict[Value, set[Value]]:
        # How often each element would be worked out, how deep in a formula, and for which nests.
        times, depth = Counter[Value](), Counter[Value]()
        readers: dict[Value, set[Value]] = defaultdict(set)
        nests = {}
        for value in reversed(self._values):
            is_costly = not value.transparent and (times[value] > 1 or depth[value] > _MOST_INLINED)
            is_nest = value.kind not in _INLINED or value in self._kept or is_costly
            if is_nest and value.kind is not Kind.GIVEN:
                nests[value] = readers[value]
            for operand in value.operands:
                times[operand] = min(2, times[operand] + (1 if is_nest else times[value]))
                depth[operand] = max(
                    depth[operand], 0 if is_nest else depth[value] + (value.kind not in _MOVES)
                )
                readers[operand] |= {value} if is_nest else readers[value]
        return nests

    def _groups(self) -> list[Group]:
        routines: dict[object, Group] = defaultdict(lambda: Group("closed"))
        for value, readers in self.nests.items():
            if value.routine:
                self._group[value] = routines[value.routine[0]]
            elif value not in self._group:
                theirs = {self._group[reader] for reader in readers}
                joins = len(theirs) == 1 and value not in self._kept and _fits(value, *theirs)
                self._group[value] = theirs.pop() if joins else Group("rows")
                if value.kind in (Kind.POOLING, Kind.UPDATE):
                    self._group[value].kind = "closed"
            self._group[value].values.insert(0, value)
        return sorted({self._group[value] for value in self.nests}, key=_turn)


def _turn(group: Group) -> int:
    return group.values[0 if group.values[0].routine else -1].number


def _fits(value: Value, group: Group) -> bool:
    if value.kind is Kind.PADDING:
        return True
    if group.kind != "rows" or len(group.values) >= _MOST_NESTS or value.kind is Kind.UPDATE:
        return False
    reductions = [other for other in group.values if other.kind is Kind.REDUCTION]
    if value.kind is Kind.POOLING:
        return not reductions and all(other.size == value.size for other in group.values)
    # One hint governs a kernel, so its reductions must have as many terms.
    return value.kind is not Kind.REDUCTION or all(
        count((other.size, *other.extents)) == count((value.size, *value.extents)) for other in reductions
    )


def needed(results: Sequence[Value]) -> list[Value]:
    """They and all that they are made of, each after its operands."""
    found, waiting = set[Value](), list(results)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += value.operands
    return sorted(found, key=lambda value: value.number)
