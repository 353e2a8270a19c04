"""Spellings of a scan. Each takes a `Case`, and gives a script whose first parameter is the input."""

from dataclasses import dataclass

from tvm import topi

from tests.support.samples import buffer, function, script_of

OPERATORS = {
    "sum": "{a} + {b}",
    "difference": "{a} - {b}",
    "product": "{b} * {a}",
    "max": "T.max({a}, {b})",
    "min": "T.min({b}, {a})",
    "greater": "T.Select({b} > {a}, {b}, {a})",
    "or": "{a} or {b}",
    "xor": "{a} ^ {b}",
}


@dataclass(frozen=True)
class Case:
    """Along the middle axis. A `length` of "n" is symbolic."""

    outer: int = 3
    length: int | str = 100
    inner: int = 1
    dtype: str = "float32"
    source: str = "float32"
    operator: str = "sum"
    backwards: bool = False
    rectified: bool = False

    def place(self, step):
        return f"i, {self.length} - 1 - ({step}), c" if self.backwards else f"i, {step}, c"

    def term(self, step, name="x"):
        value = f'T.Cast("{self.dtype}", {name}[{self.place(step)}])'
        return f"T.max({value}, T.{self.dtype}(-1))" if self.rectified else value

    def step(self, a, b):
        return OPERATORS[self.operator].format(a=a, b=b)

    def script(self, body, outputs="y", longer=0):
        shape = f"({self.outer}, {self.length}, {self.inner})"
        own = f"({self.outer}, {self.length} + {longer}, {self.inner})" if longer else shape
        params = [buffer("x", shape, self.source), *(buffer(x, own, self.dtype) for x in outputs)]
        return 'n = TypeVar("n")\n' * (self.length == "n") + function(", ".join(params), body)


def previous_element(c):
    return c.script(f"""
for i_, c_ in T.grid({c.outer}, {c.inner}):
    with T.sblock("row"):
        i, c = T.axis.remap("SS", [i_, c_])
        y[{c.place(0)}] = {c.term(0)}
        for j in range(1, {c.length}):
            y[{c.place("j")}] = {c.step(f"y[{c.place('j - 1')}]", c.term("j"))}""")


def accumulator(c):
    return c.script(f"""
total = T.sblock_alloc_buffer((1,), "{c.dtype}")
for i, c in T.grid({c.outer}, {c.inner}):
    total[0] = T.{c.dtype}(1)
    for j in range({c.length}):
        total[0] = {c.step("total[0]", c.term("j"))}
        y[{c.place("j")}] = total[0]""")


def exclusive_and_inclusive(c):
    body = f"""
total = T.sblock_alloc_buffer(({c.outer}, {c.inner}), "{c.dtype}")
for i, c in T.grid({c.outer}, {c.inner}):
    total[i, c] = T.{c.dtype}(1)
for j, i, c in T.grid({c.length}, {c.outer}, {c.inner}):
    y[{c.place("j")}] = total[i, c]
    total[i, c] = {c.step("total[i, c]", c.term("j"))}
    z[{c.place("j")}] = total[i, c]"""
    return c.script(body, "yz")


def offsets(c):
    body = f"""
total = T.sblock_alloc_buffer((1,), "{c.dtype}")
for i, c in T.grid({c.outer}, {c.inner}):
    total[0] = T.{c.dtype}(1)
    for j in range({c.length}):
        y[i, j, c] = total[0]
        total[0] = {c.step("total[0]", c.term("j"))}
    y[i, {c.length}, c] = total[0]"""
    return c.script(body, longer=1)


def flat_choice(c):
    later = c.step(f"y[{c.place('j - 1')}]", c.term("j"))
    return c.script(f"""
for i_, j_, c_ in T.grid({c.outer}, {c.length}, {c.inner}):
    with T.sblock("y"):
        i, j, c = T.axis.remap("SSS", [i_, j_, c_])
        y[{c.place("j")}] = T.if_then_else(j > 0, {later}, {c.term("j")})""")


def flat_branch(c):
    return c.script(f"""
for i_, c_, j_ in T.grid({c.outer}, {c.inner}, {c.length}):
    with T.sblock("y"):
        i, c, j = T.axis.remap("SSS", [i_, c_, j_])
        if j == 0:
            y[{c.place("j")}] = {c.term("j")}
        else:
            y[{c.place("j")}] = {c.step(f"y[{c.place('j - 1')}]", c.term("j"))}""")


def in_place(c):
    return c.script(f"""
for i, c, j in T.grid({c.outer}, {c.inner}, {c.length} - 1):
    y[{c.place("j + 1")}] = {c.step(f"y[{c.place('j')}]", c.term("j + 1", "y"))}""")


def by_topi(c):
    scan = topi.cumprod if c.operator == "product" else topi.cumsum
    shape = (c.outer, c.length, c.inner)
    return script_of(lambda x: scan(x, None if c.rectified else 1, c.dtype, c.backwards), (shape, c.source))


SPELLINGS = (
    previous_element,
    accumulator,
    exclusive_and_inclusive,
    offsets,
    flat_choice,
    flat_branch,
    in_place,
    by_topi,
)
