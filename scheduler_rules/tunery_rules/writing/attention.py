"""What the attention rules of every back end write alike."""

import math

from tvm import tirx

from tunery_core.evaluate import Undecidable, evaluate
from tunery_core.ir import replaced, substitute
from tunery_core.nodes import Expr
from tunery_rules.analysis.attention import MIXED, TOTAL, Attention, whole_attention
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.masks import VANISHING
from tunery_rules.hints import NotApplicable, require_normal_form
from tunery_rules.writing.code import extent_of, integer, point_of

_SAMPLES = 16


def only_attention(analysis: Analysis) -> Attention:
    """Raises NotApplicable."""
    require_normal_form(analysis)
    if (attention := whole_attention(analysis)) is None:
        raise NotApplicable("it takes a product, a softmax along its rows and a second product, and no more")
    return attention


def mean_tiles(attention: Attention, block: tuple[int, int]) -> float:
    """Of keys, for a tile of queries. A limit from data is taken to hide none."""
    (_, rows, keys, _, _), sizes = attention.extents, attention.mixing.sizes
    count, known = math.ceil(rows / block[0]), {**sizes, **{axis.var: 0 for axis in attention.batch}}
    number, found = tirx.Var("number", "int32"), []
    ends = seen_keys(attention, number, block[0], by_all=False)
    for sample in range(samples := min(count, _SAMPLES)):
        try:
            start, stop = (
                evaluate(end, known | {number: int((sample + 0.5) * count / samples)}) for end in ends
            )
        except Undecidable:
            start, stop = 0, keys
        found.append(max(1, math.ceil(stop / block[1]) - start // block[1]))
    return float(sum(found) / len(found))


def needs_hidden_keys(attention: Attention, maximum: Expr) -> Expr:
    """Whether the keys outside the mask's limits have a weight, as in a row that is masked throughout."""
    return maximum <= tirx.const(attention.mask.ceiling - VANISHING, "float32")


def output_of(attention: Attention, mixed: Expr, total: Expr, inverse: Expr) -> Expr:
    """`inverse` is that of the total."""
    value = replaced(attention.output.value, MIXED / TOTAL, MIXED * inverse)
    return substitute(value, {MIXED: mixed, TOTAL: total})


def seen_keys(attention: Attention, number: Expr, rows: int, by_all: bool) -> list[Expr]:
    """The range that some queries of tile `number` see, or all of them. It depends on the batch's axes."""
    last = tirx.min(number * rows + (rows - 1), extent_of(attention.rows) - 1)
    ends = [next(iter(point_of(attention.rows, row).values()), integer(0)) for row in (number * rows, last)]
    return list(attention.mask.seen(attention.key.declared, ends[0], ends[1], by_all))
