"""A kernel's loop nests.

Loops are split until no index needs a division, and then merged wherever all their uses allow it. So a
reshape costs nothing, and kernels that differ only in how their tensors are cut up are one workload.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass

from tunery_models.pytorch.loops.indices import Axis, Index, Split, raveled, unraveled
from tunery_models.pytorch.loops.scalars import Access, Scalar, number, walk
from tunery_models.pytorch.loops.sizes import Size, quotient, tidy
from tunery_models.pytorch.loops.values import Kind, Place, Value

_WINDOWS = (Kind.POOLING, Kind.CONVOLUTION)


@dataclass(eq=False)
class Nest:
    value: Value
    axes: list[Axis]
    store: Access
    # The element, or in a reduction one term.
    formula: Scalar

    def parts(self) -> Iterator[object]:
        return itertools.chain(walk(self.store), walk(self.formula))

    def accesses(self) -> list[Access]:
        return [part for part in self.parts() if isinstance(part, Access)]


def nests_of(values: Sequence[Value], in_memory: Collection[Value]) -> tuple[list[Nest], list[Value]]:
    """With all the values that they work out. `in_memory` are read, and any other is written out in place."""
    writer = _Writer(values, in_memory)
    while True:
        try:
            nests = [writer.nest(value) for value in values]
            break
        except Split as split:
            writer.split(split)
    _merge(nests)
    return _without_last_copy(nests), sorted(writer.computed, key=lambda value: value.number)


class _Writer:
    def __init__(self, values: Sequence[Value], in_memory: Collection[Value]) -> None:
        self._in_memory, self.computed = in_memory, set(values)
        # For each of a value's axes, and then each of its terms', the loops that make it up.
        self._loops = {
            value: [
                *([Axis(n)] * (n != 1) for n in value.shape if value.kind is not Kind.UPDATE),
                *([Axis(n, value.kind is not Kind.UPDATE)] * (n != 1) for n in value.extents),
            ]
            for value in values
        }
        self._is_window = False
        for value in (own for own in values if not own.extents):
            for axis in [axis for at in value.layout for axis in self._loops[value][at]][-1:]:
                axis.innermost = True

    def split(self, split: Split) -> None:
        loops = next(own for all_ in self._loops.values() for own in all_ if split.axis in own)
        at, (extent, reduced) = loops.index(split.axis), (split.axis.extent, split.axis.reduced)
        loops[at : at + 1] = [Axis(quotient(extent, split.inner), reduced), Axis(split.inner, reduced)]

    def nest(self, value: Value) -> Nest:
        assert value.element
        loops, self._is_window = self._loops[value], value.kind in _WINDOWS
        place = [raveled(list(map(Index.of, own)), [axis.extent for axis in own]) for own in loops]
        if value.target:
            store = self._outside(value, value.target(self._read, place))
        else:
            store = self._inside(value, place)
            loops = [*(loops[axis] for axis in value.layout), *loops[value.rank :]]
        return Nest(value, [axis for own in loops for axis in own], store, value.element(self._read, place))

    def _read(self, value: Value, place: Place) -> Scalar:
        if value.size == 0:
            return number(0, value.dtype)
        if value.kind is not Kind.GIVEN and value not in self._in_memory:
            assert value.element
            self.computed.add(value)
            return value.element(self._read, place)
        access = self._inside(value, place) if value in self._loops else self._outside(value, place)
        return Scalar("{}", value.dtype, (access,))

    def _inside(self, value: Value, place: Place) -> Access:
        """Its shape is that of the loops that write it, and those are split as its readers' are."""
        access = Access(value, [], [])
        for position in value.layout:
            loops = self._loops[value][position]
            extents = [axis.extent for axis in loops]
            indices = [place[position]] if len(loops) == 1 else unraveled(place[position], extents)
            for axis, index in zip(loops, indices, strict=True):
                inner = self._innermost(index, axis.extent)
                if inner and value.kind not in (*_WINDOWS, Kind.PADDING):
                    raise Split(axis, inner.extent)
            access.shape += extents
            access.indices += indices
        return access

    def _outside(self, value: Value, place: Place) -> Access:
        access = Access(value, [], [])
        for position in reversed(value.layout):
            index, extent = place[position], value.shape[position]
            while inner := self._innermost(index, extent):
                access.shape.insert(0, inner.extent)
                access.indices.insert(0, Index.of(inner))
                index, extent = (index - Index.of(inner)) // inner.extent, quotient(extent, inner.extent)
            # An index from data is checked even where it can only be 0.
            if extent != 1 or index.bounds is None:
                access.shape.insert(0, extent)
                access.indices.insert(0, index)
        return access

    def _innermost(self, index: Index, extent: Size) -> Axis | None:
        """The loop that runs through each of the equal parts of an axis, where other loops pick the part."""
        inner = next((x for x, factor in index.terms if factor == 1 and isinstance(x, Axis)), None)
        if inner is None or len(index.terms) < 2 or quotient(extent, inner.extent) in (None, 1):
            return None
        rest = index - Index.of(inner)
        steps = (rest.offset, *(factor for _, factor in rest.terms))
        if not all(isinstance(x, Axis) for x, _ in rest.terms) or (self._is_window and inner.reduced):
            return None
        return inner if all(quotient(step, inner.extent) is not None for step in steps) else None


def _merge(nests: Sequence[Nest]) -> None:
    """A joint between two loops, or two axes of a buffer, goes only together with all that it meets."""
    meets: dict[Hashable, set[Hashable]] = defaultdict(set)
    fixed: set[Hashable] = set()
    accesses = {nest: nest.accesses() for nest in nests}
    for nest in nests:
        # A joint of loops goes by the outer one.
        follower = {a: b for a, b in itertools.pairwise(nest.axes) if a.reduced == b.reduced}
        leader = {b: a for a, b in follower.items()}
        fixed.update(axis for axis in nest.axes if axis not in follower)
        for axis in (part for part in nest.parts() if isinstance(part, Axis)):
            fixed.update((axis, leader.get(axis)))
        for access in accesses[nest]:
            pairs = zip(access.indices, access.shape, strict=True)
            whole = [index.axis if index.axis and index.axis.extent == n else None for index, n in pairs]
            for at, index in enumerate(access.indices):
                joint = (access.value, tuple(access.shape), at)
                loop = whole[at]
                if loop and loop in follower and whole[at + 1 : at + 2] == [follower[loop]]:
                    meets[joint].add(loop)
                    meets[loop].add(joint)
                else:
                    fixed.update((joint, index.axis))
                if index.axis in leader and not (at and loop and whole[at - 1] is leader[index.axis]):
                    fixed.add(leader[index.axis])
    waiting = list(fixed)
    while waiting:
        new = meets.pop(waiting.pop(), set()) - fixed
        fixed |= new
        waiting += new
    for nest in nests:
        for access in accesses[nest]:
            for at in range(len(access.shape) - 2, -1, -1):
                if access.indices[at].axis and access.indices[at].axis not in fixed:
                    access.shape[at : at + 2] = [tidy(access.shape[at] * access.shape[at + 1])]
                    del access.indices[at]
        for outer, inner in itertools.pairwise(nest.axes):
            if outer not in fixed:
                inner.extent = tidy(outer.extent * inner.extent)
        nest.axes = [axis for axis in nest.axes if axis in fixed]


def _without_last_copy(nests: list[Nest]) -> list[Nest]:
    """Where the last nest only moves what the one before it has written, that one writes there itself."""
    if len(nests) < 2:
        return nests
    before, last = nests[-2:]
    source = last.formula.parts[0] if last.formula.form == "{}" else None
    if not isinstance(source, Access) or source.value is not before.value:
        return nests
    if last.value.extents or last.value.target:
        return nests
    axes = [index.axis for index in source.indices]
    if len(axes) != len(last.axes) or set(axes) != set(last.axes):
        return nests
    if [axis.extent for axis in axes if axis] != source.shape:
        return nests
    indices = [before.store.indices[axes.index(index.axis)] for index in last.store.indices]
    before.store = Access(last.store.value, last.store.shape, indices)
    return nests[:-1]
