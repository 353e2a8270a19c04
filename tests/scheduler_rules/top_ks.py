"""Spellings of a top-k. Each takes a `Case`, and gives a script of `x`, `values` and `indices`."""

from dataclasses import dataclass
from textwrap import indent

from tests.support.samples import buffer, function


@dataclass(frozen=True)
class Case:
    """A `length` of "n" is symbolic. `test` says that its left side goes ahead."""

    rows: int = 3
    length: int | str = 100
    k: int = 4
    dtype: str = "float32"
    test: str = ">"
    index: str = "int32"
    by_columns: bool = False

    @property
    def start(self):
        return f'T.{"min" if ">" in self.test else "max"}_value("{self.dtype}")'

    def x(self, position):
        return f"x[{position}, i]" if self.by_columns else f"x[i, {position}]"

    def script(self, body, **scratch):
        shape = f"({self.length}, {self.rows})" if self.by_columns else f"({self.rows}, {self.length})"
        results = (("values", self.dtype), ("indices", self.index))
        params = [buffer("x", shape, self.dtype), *(buffer(x, (self.rows, self.k), t) for x, t in results)]
        heads = "".join(f'{x} = T.sblock_alloc_buffer(({n},), "{t}")\n' for x, (n, t) in scratch.items())
        rows = f"{heads}for i in range({self.rows}):{indent(body, '    ')}"
        return 'n = TypeVar("n")\n' * (self.length == "n") + function(", ".join(params), rows)

    def in_list(self, step, spare=0, result="top[t]", **scratch):
        body = f"""
for t in range({self.k + spare}):
    top[t] = {self.start}
    at[t] = -1
for j in range({self.length}):{indent(step, "    ")}
for t in range({self.k}):
    values[i, t] = {result}
    indices[i, t] = T.Cast("{self.index}", at[t])"""
        return self.script(body, top=(self.k + spare, self.dtype), at=(self.k + spare, "int32"), **scratch)

    def in_passes(self, before, step, after="", **scratch):
        body = f"""{before}
for r in range({self.k}):
    best[0] = {self.start}
    at[0] = 0
    for j in range({self.length}):{indent(step, "        ")}
    values[i, r] = best[0]
    indices[i, r] = T.Cast("{self.index}", at[0]){indent(after, "    ")}"""
        return self.script(body, best=(1, self.dtype), at=(1, "int32"), **scratch)


def chain_of_tests(c, result="top[t]"):
    step = ""
    for t in range(c.k):
        step += f"\n{'elif' if t else 'if'} {c.x('j')} {c.test} top[{t}]:"
        step += "".join(
            f"\n    {x}[{s}] = {x}[{s - 1}]" for s in range(c.k - 1, t, -1) for x in ("top", "at")
        )
        step += f'\n    top[{t}] = {c.x("j")}\n    at[{t}] = T.Cast("int32", j)'
    return c.in_list(step, result=result)


def with_an_epilogue(c):
    return chain_of_tests(c, f"T.min(top[t], top[{c.k // 2}])")


def shifting(c):
    return c.in_list(f"""
for s in range({c.k}):
    t: T.let = {c.k - 1} - s
    if {c.x("j")} {c.test} top[t]:
        if t + 1 < {c.k}:
            top[t + 1] = top[t]
            at[t + 1] = at[t]
        top[t] = {c.x("j")}
        at[t] = T.Cast("int32", j)""")


def bubbling(c):
    step = f"""
top[{c.k}] = {c.x("j")}
at[{c.k}] = T.Cast("int32", j)
for s in range({c.k}):
    t: T.let = {c.k} - s
    if top[t] {c.test} top[t - 1]:
        held[0] = top[t]
        top[t] = top[t - 1]
        top[t - 1] = held[0]
        place[0] = at[t]
        at[t] = at[t - 1]
        at[t - 1] = place[0]"""
    return c.in_list(step, spare=1, held=(1, c.dtype), place=(1, "int32"))


def carrying(c):
    """Equal keys change places as they are pushed down."""
    step = f"""
held[0] = {c.x("j")}
place[0] = T.Cast("int32", j)
for t in range({c.k}):
    if held[0] {c.test} top[t]:
        old: T.let = top[t]
        was: T.let = at[t]
        top[t] = held[0]
        at[t] = place[0]
        held[0] = old
        place[0] = was"""
    return c.in_list(step, held=(1, c.dtype), place=(1, "int32"))


def _challenge(c, key, test=""):
    return f'\nif {test}{key} {c.test} best[0]:\n    best[0] = {key}\n    at[0] = T.Cast("int32", j)'


def masking(c):
    copy = f"\nfor j in range({c.length}):\n    left[j] = {c.x('j')}"
    return c.in_passes(copy, _challenge(c, "left[j]"), f"\nleft[at[0]] = {c.start}", left=(c.length, c.dtype))


def from_the_first(c):
    body = f"""
for j in range({c.length}):
    left[j] = {c.x("j")}
for r in range({c.k}):
    best[0] = left[0]
    at[0] = 0
    for j in range(1, {c.length}):{indent(_challenge(c, "left[j]"), "        ")}
    values[i, r] = best[0]
    indices[i, r] = T.Cast("{c.index}", at[0])
    left[at[0]] = {c.start}"""
    return c.script(body, best=(1, c.dtype), at=(1, "int32"), left=(c.length, c.dtype))


def masking_the_input(c):
    return c.in_passes("", _challenge(c, c.x("j")), f"\n{c.x('at[0]')} = {c.start}")


def flagging(c):
    clear, step = (
        f"\nfor j in range({c.length}):\n    taken[j] = 0",
        _challenge(c, c.x("j"), "taken[j] == 0 and "),
    )
    return c.in_passes(clear, step, "\ntaken[at[0]] = 1", taken=(c.length, "int32"))


def excluding(c):
    search = """
seen[0] = 0
for e in range(r):
    if T.Cast("int64", indices[i, e]) == T.Cast("int64", j):
        seen[0] = 1"""
    return c.in_passes("", search + _challenge(c, c.x("j"), "seen[0] == 0 and "), seen=(1, "int32"))


def below_the_last(c):
    """It passes over equals."""
    test = f"(r == 0 or values[i, T.max(r - 1, 0)] {c.test[0]} {c.x('j')}) and "
    return c.in_passes("", _challenge(c, c.x("j"), test))


def counting(c):
    other, own = c.x("m"), c.x("j")
    body = f"""
for j in range({c.length}):
    rank[0] = 0
    for m in range({c.length}):
        if {other} {c.test[0]} {own} or ({other} == {own} and {"m > j" if "=" in c.test else "m < j"}):
            rank[0] = rank[0] + 1
    if rank[0] < {c.k}:
        values[i, rank[0]] = {own}
        indices[i, rank[0]] = T.Cast("{c.index}", j)"""
    return c.script(body, rank=(1, "int32"))


SPELLINGS = (
    *(chain_of_tests, with_an_epilogue, shifting, bubbling, carrying),
    *(masking, from_the_first, masking_the_input, flagging, excluding, below_the_last, counting),
)
