"""An index as a sum of products. What is no sum or product, such as a load or a quotient, is one factor."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from tvm import tirx

from tunery_core.ir import dtype_of, loads, same, scalars
from tunery_core.nodes import Expr, Var

_WIDE = ("int32", "int64")


@dataclass(frozen=True, eq=False)
class Factor:
    expr: Expr

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Factor):
            return False
        return (
            distance(self.expr, other.expr) == 0
            if _is_sum(self.expr) and _is_sum(other.expr)
            else same(self.expr, other.expr)
        )

    def __hash__(self) -> int:
        return hash(_is_sum(self.expr) or type(self.expr))


@dataclass(frozen=True)
class Term:
    scale: int
    factors: Counter[Factor]

    def over(self, divisor: "Term") -> "Term | None":
        """The quotient, if it is a product too."""
        if not divisor.scale or self.scale % divisor.scale or divisor.factors - self.factors:
            return None
        return Term(self.scale // divisor.scale, self.factors - divisor.factors)

    @property
    def parts(self) -> list[Expr]:
        return [factor.expr for factor in self.factors.elements()]

    @property
    def is_size(self) -> bool:
        """A product of sizes, which is never negative."""
        return self.scale > 0 and all(isinstance(part, Var) for part in self.parts)

    @property
    def expr(self) -> Expr:
        return math.prod((part.astype("int32") for part in self.parts), start=tirx.const(self.scale, "int32"))


def _is_sum(expr: Expr) -> bool:
    return isinstance(expr, tirx.Add | tirx.Sub) and dtype_of(expr) in _WIDE


def without_casts(expr: Expr) -> Expr:
    """Those that keep its value: an index that sizes decide is known to fit 32 bits."""
    while isinstance(expr, tirx.Cast) and dtype_of(expr) in _WIDE and dtype_of(expr.value) in _WIDE:
        if dtype_of(expr) == "int32" and loads(expr):
            break
        expr = expr.value
    return expr


def terms_of(index: Expr) -> list[Term]:
    index = without_casts(index)
    if isinstance(index, tirx.IntImm):
        return collected([Term(index.value, Counter())])
    # Other integers wrap around.
    if not isinstance(index, tirx.Add | tirx.Sub | tirx.Mul) or dtype_of(index) not in _WIDE:
        return [Term(1, Counter([Factor(index)]))]
    a, b = terms_of(index.a), terms_of(index.b)
    if isinstance(index, tirx.Mul):
        return collected(Term(x.scale * y.scale, x.factors + y.factors) for x in a for y in b)
    return collected(a + b) if isinstance(index, tirx.Add) else difference(a, b)


def term_of(index: Expr) -> Term:
    """A sum among its factors stays whole."""
    if isinstance(index := without_casts(index), tirx.Mul) and dtype_of(index) in _WIDE:
        a, b = term_of(index.a), term_of(index.b)
        return Term(a.scale * b.scale, a.factors + b.factors)
    terms = terms_of(index)
    if len(terms) == 1:
        return terms[0]
    if (common := math.gcd(*(term.scale for term in terms))) > 1 and not loads(index):
        # TVM multiplies out `2 * (n - 1)`.
        first, *others = (Term(term.scale // common, term.factors) for term in terms)
        return Term(common, Counter([Factor(sum((term.expr for term in others), start=first.expr))]))
    return Term(1, Counter([Factor(index)]))


def collected(terms: Iterable[Term]) -> list[Term]:
    found: dict[frozenset[tuple[Factor, int]], Term] = {}
    for term in terms:
        key = frozenset(term.factors.items())
        found[key] = Term(term.scale + (found[key].scale if key in found else 0), term.factors)
    return [term for term in found.values() if term.scale]


def difference(a: list[Term], b: list[Term]) -> list[Term]:
    return collected(a + [Term(-term.scale, term.factors) for term in b])


def number_of(terms: list[Term]) -> int | None:
    return None if any(term.factors for term in terms) else sum(term.scale for term in terms)


def distance(a: Expr, b: Expr) -> int | None:
    """`a - b`, if that is a constant."""
    return number_of(difference(terms_of(a), terms_of(b)))


def are_equal(a: Expr, b: Expr) -> bool:
    """As sums of products, which TVM's simplifier doesn't multiply out."""
    return distance(a, b) == 0


def step_of(index: Expr, var: Var) -> int | None:
    """How far a step of the variable moves the index, if that is a constant."""
    moved = [term for term in terms_of(index) if var in set(scalars(term.parts))]
    plain = all(term.factors == Counter([Factor(var)]) for term in moved)
    return sum(term.scale for term in moved) if plain else None
