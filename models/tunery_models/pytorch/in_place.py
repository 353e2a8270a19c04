"""Decides in whose memory each update writes. At first each has a copy of its operand."""

from collections import Counter
from collections.abc import Mapping, Sequence

from tunery_models.pytorch.loops.fusion import needed
from tunery_models.pytorch.loops.values import Kind, Value


def drop_copies(results: Sequence[Value], replacements: Mapping[Value, Value]) -> None:
    """An update needs no copy of what nothing else reads: an earlier update, or an input that it replaces.

    `replacements` has the new value of each input that may be written where it lies.
    """
    values = needed(results)
    uses = Counter(x for value in values for x in set(value.operands)) + Counter(results)

    def source(update: Value) -> Value | None:
        value = update.operands[0]
        while value.kind is Kind.COPY and uses[value] == 1:
            value = value.operands[0]
        is_free = uses[value] == 1 and value.kind in (Kind.UPDATE, Kind.GIVEN)
        return value if is_free and value.layout == update.layout else None

    replaced = set()
    for given, new in replacements.items():
        value: Value | None = new
        while value and value.kind is Kind.UPDATE:
            value = source(value)
        if value is given and results.count(new) == 1:
            replaced.add(given)
    for update in (value for value in values if value.kind is Kind.UPDATE):
        earlier = source(update)
        if earlier and (earlier.kind is Kind.UPDATE or earlier in replaced):
            update.operands = (earlier, *update.operands[1:])
        else:
            update.operands[0].order = update.order
