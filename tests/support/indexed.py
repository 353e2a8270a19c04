"""Functions whose sizes or data decide whether they stay in bounds."""

from tests.support.samples import function


def script(parameters, *nests, sizes="", inside=""):
    """`parameters` has a shape and a dtype for each array, and a dtype for each number.

    A nest is its loops' extents, their kinds, and the lines of its block, whose iterators are i, j and k.
    """
    arrays = {name: given for name, given in parameters.items() if isinstance(given, tuple)}
    signature = ", ".join(f"{n}_: T.handle" if n in arrays else f"{n}: T.{d}" for n, d in parameters.items())
    lines = [f"{name} = T.int32()" for name in sizes]
    lines += [f'{n} = T.match_buffer({n}_, ({shape},), "{dtype}")' for n, (shape, dtype) in arrays.items()]
    lines += [inside]
    for number, (extents, kinds, *body) in enumerate(nests):
        own, loops = ", ".join("ijk"[: len(kinds)]), ", ".join(["i0", "i1", "i2"][: len(kinds)])
        lines += [f"for {loops} in T.grid({extents}):", f'    with T.sblock("b{number}"):']
        lines += [f"        {line}" for line in (f'{own} = T.axis.remap("{kinds}", [{loops}])', *body)]
    return function(signature, "\n".join(lines))


F, ZERO = "float32", "T.float32(0)"
HEAD = script({"x": ("64", F), "out": ("16", F), "n": "int32"}, ("n", "S", "out[i] = x[i] * T.float32(2)"))
SCALE = script({"x": ("n", F), "out": ("n", F)}, ("n", "S", "out[i] = x[i] * T.float32(2)"), sizes="n")
EMBEDDING = script(
    {"ids": ("n", "int64"), "table": ("16, 32", F), "out": ("n, 32", F)},
    ("n, 32", "SS", "out[i, j] = table[ids[i], j]"),
    sizes="n",
)
RANKS = script(
    {"x": ("n", "int8"), "out": ("n", "int32")},
    ("n, n", "SS", "if x[i] < x[j]:", "    less[i, j] = T.int8(1)", "else:", "    less[i, j] = T.int8(0)"),
    (
        *("n, n", "SR", "with T.init():", "    out[i] = 0"),
        'out[i] += T.Cast("int32", less[i, j]) + T.Cast("int32", less[n - 1 - i, j])',
    ),
    sizes="n",
    inside='less = T.sblock_alloc_buffer((n, n), "int8")',
)
