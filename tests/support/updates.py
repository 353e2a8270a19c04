"""Random scatters, updates in place, stores under a condition and segment sums, with inputs for them."""

from dataclasses import dataclass, field

import numpy as np

from tests.support.samples import function
from tunery_core.ir import numpy_dtype


@dataclass
class Case:
    """Each array has a shape, whose sizes may be names, and a dtype. Indices have their contents too."""

    rng: np.random.Generator
    sizes: dict
    symbolic: list
    arrays: dict = field(default_factory=dict)
    indices: dict = field(default_factory=dict)
    body: str = ""

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def add(self, dtype, **shapes):
        self.arrays |= {name: (shape, dtype) for name, shape in shapes.items()}

    def index(self, name, shape, stop, low=0, dtype=None):
        """`stop` is a size's name. Its values crowd into few places, or spread over all."""
        self.arrays[name] = shape, dtype or self.pick("int32", "int64")
        few = self.pick(1, 3, 1 << 30)
        self.indices[name] = lambda shape, sizes: self.rng.integers(low, min(few, eval(stop, sizes)), shape)

    @property
    def shape(self):
        return {name: self.sizes[name] for name in self.symbolic if f"{name} = T.int32()" in self.script}

    @property
    def script(self):
        used = {size.strip() for shape, _ in self.arrays.values() for size in shape.split(",")}
        own = [name for name in self.symbolic if name in used]
        lines = [f"{name} = T.int32()" for name in own]
        lines += [f'{n} = T.match_buffer({n}_, ({shape},), "{d}")' for n, (shape, d) in self.arrays.items()]
        constants = "".join(f"{name} = {size}\n" for name, size in self.sizes.items() if name not in own)
        return constants + function(
            ", ".join(f"{n}_: T.handle" for n in self.arrays), "\n".join([*lines, self.body])
        )

    def arguments(self, **other_sizes):
        sizes, found = self.sizes | other_sizes, []
        for name, (shape, dtype) in self.arrays.items():
            shape = eval(f"({shape},)", dict(sizes))
            draw = self.indices.get(name, lambda shape, _: 4 * self.rng.standard_normal(shape))
            found.append(np.asarray(draw(shape, dict(sizes))).astype(numpy_dtype(dtype)))
        return found


def _nest(case, loops, *lines, how=None):
    """`loops` has each iterator's extent. They are a grid with a block or without, or one fused loop."""
    names, extents = list(loops), list(loops.values())
    head = [f"for {', '.join(names)} in T.grid({', '.join(extents)}):"]
    match how or case.pick("plain", "block", "block", "fused", "threads"):
        case "block":
            own = ", ".join(f"{name}_" for name in names)
            head = [f"for {own} in T.grid({', '.join(extents)}):", "with T.sblock():"]
            lines = (f'{", ".join(names)} = T.axis.remap("{"S" * len(names)}", [{own}])', *lines)
        case "fused" | "threads" as how if len(names) <= 2:
            count, flat = " * ".join(f"({x})" for x in extents), "f" if how == "fused" else "(f * 8 + g)"
            places = [flat] if len(names) == 1 else [f"{flat} {x} ({extents[1]})" for x in ("//", "%")]
            bound = [
                f"{n} = T.axis.spatial({x}, {at})" for n, x, at in zip(names, extents, places, strict=True)
            ]
            head = [
                f"for f in range({count}):"
                if how == "fused"
                else f"for f, g in T.grid(({count} + 7) // 8, 8):"
            ]
            head, lines = (
                [*head, "with T.sblock():"],
                (*bound, *[f"T.where({flat} < {count})"] * (how != "fused"), *lines),
            )
    indented = [f"{'    ' * depth}{line}" for depth, line in enumerate(head)]
    case.body += "\n".join([*indented, *(f"{'    ' * len(head)}{line}" for line in lines)]) + "\n"


def _combined(case, place, value):
    """The last is neither commutative nor associative."""
    return case.pick(
        f"{place} = {value}",
        f"{place} = {value}",
        f"{place} += {value}",
        f"{place} = T.max({place}, {value})",
        f"{place} = {value} - {place}",
    )


def _sentinel(case, index, lines):
    return [f"if {index} {case.pick('!= -1', '>= 0')}:", *(f"    {line}" for line in lines)]


def _dtype(case):
    return case.pick("float32", "float32", "float16", "bfloat16", "int32")


def rows(case):
    padded, flat = case.pick(0, 1), case.pick(0, 0, 1) and not {"K", "D"} & set(case.symbolic)
    case.index("at", "N", "K", -padded)
    case.add(dtype := _dtype(case), x="N, D", y="K * D" if flat else "K, D")
    if not flat and (start := case.pick(None, None, f"T.{dtype}(0)", "old[k, d]")):
        case.arrays = {"old": case.arrays["y"]} | case.arrays
        _nest(case, {"k": "K", "d": "D"}, f"y[k, d] = {start}")
    lines = [_combined(case, "y[at[t] * D + d]" if flat else "y[at[t], d]", "x[t, d]")]
    loops = case.pick({"t": "N", "d": "D"}, {"t": "N", "d": "D"}, {"d": "D", "t": "N"})
    _nest(case, loops, *(_sentinel(case, "at[t]", lines) if padded else lines))


def experts(case):
    case.index("at", "N, 2", "K")
    case.add(_dtype(case), x="N, D", y="K, D")
    _nest(case, {"t": "N", "e": "2", "d": "D"}, _combined(case, "y[at[t, e], d]", "x[t, d]"))


def pages(case):
    case.index("at", "N", "4 * K", -1)
    case.add(_dtype(case), k="N, H, D", v="N, H, D")
    if case.pick(0, 1):
        case.add(case.arrays["k"][1], cache="K, 2, H, 4, D")
        places = [f"cache[p // 4, {half}, h, p % 4, d]" for half in (0, 1)]
    else:
        case.add(case.arrays["k"][1], keys="K, H, 4, D", values=case.pick("K, H, 4, D", "4 * K, H, D"))
        places = ["keys[p // 4, h, p % 4, d]", "values[p // 4, h, p % 4, d]"]
        places[1] = "values[p, h, d]" if "*" in case.arrays["values"][0] else places[1]
    lines = ["p = at[t]", *(_combined(case, y, f"{x}[t, h, d]") for y, x in zip(places, "kv", strict=True))]
    _nest(case, {"t": "N", "h": "H", "d": "D"}, *_sentinel(case, "at[t]", lines))


def elements(case):
    across = case.pick(0, 1)
    case.index("at", "N, H" if across else "H, N", "K")
    case.add(_dtype(case), x=case.arrays["at"][0], y="K, H" if across else "H, K")
    loops, own = ({"t": "N", "h": "H"}, "t, h") if across else ({"h": "H", "t": "N"}, "h, t")
    _nest(case, loops, _combined(case, f"y[{own.replace('t', f'at[{own}]')}]", f"x[{own}]"))


def penalties(case):
    case.index("row", "N", "H")
    case.index("word", "N", "K")
    case.add("float32", x="N", y="H, K")
    y = "y[row[t], word[t]]"
    _nest(case, {"t": "N"}, f"{y} -= x[t]", f"{y} = T.if_then_else({y} < 0.0, {y} * 2.0, {y} / 2.0)")


def mask(case):
    case.index("at", "N", "K")
    case.add("int32", bits="K, (D + 31) // 32")
    case.indices["bits"] = lambda shape, _: case.rng.integers(-(2**31), 2**31, shape)
    case.add("float32", y="K, D")
    kept = "(bits[at[t], d // 32] >> (d % 32)) & 1 == 1"
    _nest(case, {"t": "N", "d": "D"}, f"y[at[t], d] = T.if_then_else({kept}, y[at[t], d], T.float32(-9))")


def moves(case):
    """A row may be read after another move has written it."""
    case.index("source", "N", "K")
    case.index("target", "N", "K")
    case.add(_dtype(case), y="K, D")
    _nest(case, {"t": "N", "d": "D"}, "y[target[t], d] = y[source[t], d]")


def pairs(case):
    case.add(_dtype(case), c="N, D", x="N, H, 2 * D")
    a, b = (f"x[t, h, {at}]" for at in case.pick(("d", "d + D"), ("2 * d", "2 * d + 1")))
    lines = f"a = {a}", f"b = {b}", f"{a} = c[t, d] - b", f"{b} = T.max(a, c[t, d])"
    _nest(case, {"t": "N", "h": "H", "d": "D"}, *lines)


def merge(case):
    case.add("float32", s="N, H", other="N, H", w="N, H, D", v="N, H, D")
    lines = ["most = T.max(s[t, h], other[t, h])", "for d in range(D):"]
    lines += ["    v[t, h, d] = T.max(v[t, h, d] - most, w[t, h, d] - s[t, h])", "s[t, h] = most + 1.0"]
    _nest(case, {"t": "N", "h": "H"}, *lines)


def split(case):
    case.symbolic = [name for name in case.symbolic if name != "H"]
    if case.pick(0, 1):
        case.add(_dtype(case), q="N, H, D", k="N, 2, D", x="N, H + 2, D")
        lines = "if h < H:", "    q[t, h, d] = x[t, h, d]", "else:", "    k[t, h - H, d] = x[t, h, d]"
        return _nest(case, {"t": "N", "h": "H + 2", "d": "D"}, *lines)
    case.add(_dtype(case), q="N, D", k="N, 8", x="N, D + 8")
    lines = "if d < D:", "    q[t, d] = x[t, d]", "else:", "    k[t, d - D] = x[t, d]"
    return _nest(case, {"t": "N", "d": "D + 8"}, *lines)


def crossing(case):
    case.add("float32", c="H, N", p="H", y="H")
    case.add("int32", where="H")
    test = case.pick("c[h, t] < p[h] and p[h] <= c[h, t + 1]", "c[h, t] > p[h] + 9.0", "c[h, t] < p[h]")
    lines = [f"if {test}:", "    y[h] = c[h, t + 1]", "    where[h] = t"]
    lines += case.pick([], ["elif t == 1:", "    where[h] = -1", "    y[h] = p[h]"])
    if case.pick(0, 1):
        _nest(case, {"h": "H", "t": "N - 1"}, *lines)
    else:
        _nest(case, {"h": "H"}, "y[h] = 0.0", "for t in range(N - 1):", *(f"    {line}" for line in lines))


def bags(case):
    case.index("at", "N", "K", -1 if (padded := case.pick(0, 1)) else 0)
    case.index("ends", "H + 1", "N", dtype="int32")
    case.indices["ends"] = lambda shape, sizes: np.sort(case.rng.integers(0, sizes["N"] + 1, shape))
    case.add(dtype := _dtype(case), x="K, D", y="H, D")
    over, zero = "for t in range(ends[h], ends[h + 1]):", f"T.{dtype}(0)"

    def step(total, depth):
        lines = [case.pick(f"{total} = {total} + x[at[t], d]", f"{total} = x[at[t], d] - {total}")]
        return [f"{'    ' * depth}{x}" for x in (_sentinel(case, "at[t]", lines) if padded else lines)]

    start = [f"y[h, d] = {zero}"] * case.pick(0, 1)
    # On a CPU, TVM doesn't round a script's own variables of bfloat16.
    match case.pick(
        "in place", "by rows", *["in a variable", "in a cell", "in a row"] * (dtype != "bfloat16")
    ):
        case "in place":
            _nest(case, {"h": "H", "d": "D"}, *start, over, *step("y[h, d]", 1))
        case "in a variable":
            _nest(case, {"h": "H", "d": "D"}, f"s = {zero}", over, *step("s", 1), "y[h, d] = s", how="plain")
        case "in a cell":
            lines = f's = T.sblock_alloc_buffer((1,), "{dtype}")', f"s[0] = {zero}", over, *step("s[0]", 1)
            _nest(case, {"h": "H", "d": "D"}, *lines, "y[h, d] = s[0]", how="block")
        case "in a row":
            each, row = "for d in range(D):", f's = T.sblock_alloc_buffer((D,), "{dtype}")'
            lines = row, each, f"    s[d] = {zero}", over, f"    {each}", *step("s[d]", 2)
            _nest(case, {"h": "H"}, *lines, each, "    y[h, d] = s[d]", how="block")
        case _:
            start = [line for own in start for line in ("for d in range(D):", f"    {own}")]
            _nest(case, {"h": "H"}, *start, over, "    for d in range(D):", *step("y[h, d]", 2))


def sparse_rows(case):
    case.index("at", "N", "K", -1 if (padded := case.pick(0, 1)) else 0)
    case.index("ends", "H + 1", "N")
    case.indices["ends"] = lambda shape, sizes: np.sort(case.rng.integers(0, sizes["N"] + 1, shape))
    case.add(dtype := _dtype(case), w="N", x="K", y="H")
    lines = [case.pick("y[h] += T.max(w[t], x[at[t]])", "y[h] = T.min(w[t], x[at[t]]) - y[h]")]
    lines = _sentinel(case, "at[t]", lines) if padded else lines
    start = [f"y[h] = T.{dtype}(0)"] * case.pick(0, 1)
    _nest(case, {"h": "H"}, *start, "for t in range(ends[h], ends[h + 1]):", *(f"    {x}" for x in lines))


KINDS = [
    rows,
    experts,
    pages,
    elements,
    penalties,
    mask,
    moves,
    pairs,
    merge,
    split,
    crossing,
    bags,
    sparse_rows,
]


def random_case(kind, seed):
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    choices = {"N": (2, 7, 70, 300), "K": (3, 16, 200), "H": (2, 3, 9), "D": (4, 7, 32, 72, 136)}
    sizes = {name: int(rng.choice(own)) for name, own in choices.items()}
    kind(case := Case(rng, sizes, [name for name in sizes if rng.random() < 0.3]))
    return case
