"""Random programs of loops, conditions and scratch arrays. In integers, any order of a sum is exact."""

import re

from tests.support.samples import buffer, function

SIDE = 4
_RANKS = {"x": 2, "z": 1, "y": 2, "w": 1, "row": 1}


def program(rng):
    """Most of its statements keep to habits that can be flattened. The others try to mislead that."""
    writer = _Writer(rng)
    lines = [
        f'row = T.sblock_alloc_buffer(({SIDE},), "int32")',
        'cell = T.sblock_alloc_buffer((2,), "int32")',
    ]
    lines += [f"for first in range({SIDE}):", "    row[first] = 0", "cell[0] = 0", "cell[1] = 0"]
    for _ in range(rng.choice([1, 1, 2])):
        lines += writer.loop([], [])
    if not any(re.match(r" *[yw]\[", line) for line in lines):
        lines += [f"for last in range({SIDE}):", "    w[last] = row[last] + cell[0]"]
    parameters = (buffer(name, (SIDE,) * _RANKS[name], "int32") for name in "xzyw")
    return function(", ".join(parameters), "\n".join(lines))


class _Writer:
    def __init__(self, rng):
        self._rng, self._count = rng, 0

    def _name(self, prefix):
        self._count += 1
        return f"{prefix}{self._count}"

    def _odd(self, share=0.04):
        return self._rng.random() < share

    def loop(self, loops, names):
        var = self._name("i")
        span = self._rng.choice([f"1, {SIDE}", str(SIDE - 1), "1"]) if self._odd() else SIDE
        return [f"for {var} in range({span}):", *_indented(self._body([*loops, var], list(names)))]

    def _body(self, loops, names):
        rng, lines = self._rng, []
        for _ in range(rng.randint(1, 3)):
            kind = rng.choice(["store", "store", "sum", "name", "if", "loop"])
            if kind == "name":
                lines.append(f"{(name := self._name('v'))}: T.let[T.int32] = {self._value(loops, names)}")
                names.append(name)
            elif kind == "if" and len(names) < 3:
                test = f"{self._value(loops, names)} > {rng.randint(10, 40)}"
                lines += [f"if {test}:", *_indented(self._body(loops, [*names, "1"]))]
                lines += ["else:", *_indented(self._body(loops, [*names, "2"]))] * self._odd(0.4)
            elif kind == "loop" and len(loops) < 2:
                lines += self.loop(loops, names)
            elif kind == "sum" and len(loops) < 3:
                lines += self._reduction(loops, names)
            else:
                lines.append(f"{self._target(loops)} = {self._value(loops, names)}")
        if self._odd(0.6) and len(loops) < 3:
            lines.append(f"{'wy'[len(loops) - 1]}[{', '.join(loops)}] = {self._value(loops, names)}")
        return lines

    def _reduction(self, loops, names):
        rng, total, k = self._rng, self._target(loops), self._name("k")
        term = self._value([*loops, k], names)
        update = rng.choice(
            [
                [f"{total} = {total} + {term}"],
                [f"{total} = {total} - {term}"],
                [f"{total} = T.max({total}, {term})"],
                [f"if {term} > {total}:", f"    {total} = {term}"],
                [f"if z[{k}] > 20:", f"    {total} = {total} + {term}"],
            ]
        )
        start = [] if self._odd(0.15) else [self._value(loops, names)]
        if self._odd(0.5) and len(update) == 1 and not names:
            spatial = [f"{var}_ = T.axis.spatial({SIDE}, {var})" for var in loops]
            init = ["with T.init():", f"    {total} = {start[0]}"] if start else []
            own = [re.sub(r"\b([ik]\d+)\b", r"\1_", line) for line in (*init, *update)]
            inside = [*spatial, f"{k}_ = T.axis.reduce({SIDE}, {k})", *own]
            block = [f'with T.sblock("{self._name("b")}"):', *_indented(inside)]
            return [f"for {k} in range({SIDE}):", *_indented(block + self._extra([*loops, k], names))]
        body = update + self._extra([*loops, k], names)
        return [*(f"{total} = {value}" for value in start), f"for {k} in range({SIDE}):", *_indented(body)]

    def _extra(self, loops, names):
        return [f"{self._target(loops)} = {self._value(loops, names)}"] * self._odd(0.15)

    def _target(self, loops):
        usual = ["w", "row", "cell", "cell"] if len(loops) == 1 else ["y", "row", "cell", "cell"]
        return self._element(self._rng.choice(["y", "w"] if self._odd() else usual), loops)

    def _element(self, name, loops):
        rng = self._rng
        if name == "cell":
            return f"cell[{rng.randrange(2)}]"
        usual = {"row": loops[-1:], "w": loops[:1], "y": (loops * 2)[:2]}.get(name)
        odd = [rng.choice([*loops, *loops, "0", f"{SIDE - 1} - {loops[0]}"]) for _ in range(_RANKS[name])]
        return f"{name}[{', '.join(usual if usual and not self._odd(0.08) else odd)}]"

    def _value(self, loops, names):
        def operand():
            if names and self._odd(0.3):
                return self._rng.choice(names)
            name = self._rng.choice(["x", "x", "x", "z", "z", "cell", "row", "w" if self._odd(0.5) else "y"])
            return self._element(name, loops)

        return f"({operand()} {self._rng.choice('+-^')} {operand()})" if self._odd(0.5) else operand()


def _indented(lines):
    return ["    " + line for line in lines]
