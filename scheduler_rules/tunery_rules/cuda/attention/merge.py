"""The second kernel of a split: a thread for each element of the output merges the blocks' results."""

from tunery_core.devices import Device
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.attention import Attention
from tunery_rules.cuda import cost
from tunery_rules.cuda.attention.hints import AttentionHint
from tunery_rules.cuda.attention.place import Place, place_at
from tunery_rules.cuda.attention.softmax import Layout, OnlineSoftmax, Partials
from tunery_rules.hints import InvalidHint
from tunery_rules.writing.code import WARP, Code, ceil_div, extent_of, integer, unravel

# Of the parts, how many have their loads in flight together.
_AT_ONCE = 32


def conclude(softmax: OnlineSoftmax, place: Place, partials: Partials | None, part: Expr) -> None:
    softmax.gather_totals()
    if partials:
        softmax.leave(place, partials, part)
    else:
        softmax.finish(place)


def partials_of(attention: Attention, hint: AttentionHint) -> Partials | None:
    return Partials.of(attention, hint.split_k) if hint.split_k > 1 else None


def merging_kernels(
    attention: Attention, hint: AttentionHint, partials: Partials | None, views: dict[Var, Var]
) -> list[Stmt]:
    if partials is None:
        return []
    code, rows, width = Code(views), extent_of(attention.rows), attention.column.extent
    counts = [extent_of(attention.batch), rows, ceil_div(width, WARP)]
    batch, row, chunk = unravel(code.bind("blockIdx.x", counts[0] * counts[1] * counts[2]), counts)
    column = chunk * WARP + code.bind("threadIdx.x", WARP)
    place = place_at(code, attention, hint.block, batch, row // hint.block[0])
    softmax = OnlineSoftmax(code, attention, Layout(1, 1, 1, 1, integer(0), row % hint.block[0], False))
    at_once = next(count for count in range(_AT_ONCE, 0, -1) if hint.split_k % count == 0)
    loaded = code.array("parts", 3 * at_once, "float32")
    with code.when(column < width):
        softmax.clear()
        with code.loop("parts", hint.split_k // at_once) as parts:
            with code.unrolled("part", at_once) as part:
                at = ((parts * at_once + part) * counts[0] + batch) * rows + row
                code.store(loaded, 3 * part, code.view(partials.maxima)[at])
                code.store(loaded, 3 * part + 1, code.view(partials.totals)[at])
                code.store(loaded, 3 * part + 2, code.view(partials.sums)[at * width + column])
            softmax.merge(integer(0), at_once, lambda part, at: loaded[3 * part + at])
        softmax.finish(place, column)
    return [code.kernel(unrolled_by_nvrtc=True)]


def merge_seconds(attention: Attention, device: Device, parts: int) -> float:
    """Raises InvalidHint."""
    if parts == 1:
        return 0
    batches, rows, _, _, width = attention.extents
    if (size := 4 * parts * batches * rows * width) >= 2**30:
        raise InvalidHint(f"the output is too large for {parts} partial results of each element")
    counts = {"dram_bytes": 0, "l2_bytes": 2 * size, "instructions": 30 + 15 * parts}
    blocks, trips = batches * rows * -(-width // WARP), -(-parts // _AT_ONCE)
    return cost.seconds(device, blocks, WARP, 24 + 3 * min(parts, _AT_ONCE), round_trips=trips, **counts)
