"""Kernels at sizes and indices in and out of range, between guard pages, beside their loops in Python."""

import itertools
import random
import re

import numpy as np
import pytest

import tunery
from tests.support.fenced import fenced
from tests.support.indexed import ZERO, F, script
from tests.support.results import hints_for, loaded, result_for
from tests.support.samples import CPU
from tunery_core.gpus import catalogue_device
from tunery_rules.hints import InvalidHint

HALF, SUMS = "float16", ("with T.init():", f"    out[i, j] = {ZERO}")
IDS, TABLE, OUT = {"ids": ("n", "int64")}, {"table": ("m, 32", F)}, {"out": ("n, 32", F)}
# Each has parameters, loop nests, and perhaps an intermediate. Integer arrays are indices.
BY_DATA = {
    "rows": (IDS | TABLE | OUT, [("n, 32", "SS", "out[i, j] = table[ids[i], j]")]),
    "columns": (
        {"ids": ("32", "int32"), "table": ("n, m", F)} | OUT,
        [("n, 32", "SS", "out[i, j] = table[i, ids[j]]")],
    ),
    "middle axis": (
        IDS | {"table": ("2, m, 16", F), "out": ("2, n, 16", F)},
        [("2, n, 16", "SSS", "out[i, j, k] = table[i, ids[j], k]")],
    ),
    "window": (
        {"ids": ("1", "int32"), "table": ("m, 2", F), "out": ("4, 2", F), "unused": ("n", F)},
        [("4, 2", "SS", "out[i, j] = table[ids[0] + i, j]")],
    ),
    "masked": (
        IDS | TABLE | OUT,
        [("n, 32", "SS", f"out[i, j] = T.if_then_else(ids[i] >= 0, table[ids[i], j], {ZERO})")],
    ),
    "from one": (
        {"ids": ("n", "uint8")} | TABLE | OUT,
        [("n, 32", "SS", 'out[i, j] = table[T.Cast("int32", ids[i]) - 1, j]')],
    ),
    "scatter": (
        IDS | {"x": ("n, 32", F), "out": ("m, 32", F)},
        [("n, 32", "SS", "out[ids[i], j] += x[i, j]")],
    ),
    "bags": (
        {"ids": ("n + 1", "int64")} | TABLE | OUT,
        [
            (
                "n, 32",
                "SS",
                f"out[i, j] = {ZERO}",
                "for k in range(ids[i], ids[i + 1]):",
                "    out[i, j] += table[k, j]",
            )
        ],
    ),
    "computed": (
        IDS | TABLE | OUT,
        [
            ("n", "S", 'at[i] = T.Cast("int32", ids[n - 1 - i] % 64) + 1'),
            ("n, 32", "SS", "out[i, j] = table[at[i], j]"),
        ],
        'at = T.sblock_alloc_buffer((n,), "int32")',
    ),
    "product": (
        {"ids": ("n", "int32"), "x": ("m, 64", HALF), "w": ("32, 64", HALF)} | OUT,
        [
            (
                "n, 32, 64",
                "SSR",
                *SUMS,
                'out[i, j] += T.Cast("float32", x[ids[i], k]) * T.Cast("float32", w[j, k])',
            )
        ],
    ),
    "tiled product": (
        {"ids": ("n", "int32"), "x": ("m, 32", F), "w": ("32, 32", F)} | OUT,
        [("n, 32, 32", "SSR", *SUMS, "out[i, j] += x[ids[i], k] * w[k, j]")],
    ),
    "codebook": (
        {"ids": ("32, 32", "uint8"), "x": ("n, 32", F), "book": ("32, m", F)} | OUT,
        [("n, 32, 32", "SSR", *SUMS, "out[i, j] += x[i, k] * book[j, ids[j, k]]")],
    ),
}
GPUS = [catalogue_device(name, emulated=True) for name in ("a100", "h100")]


class Stray(Exception):
    pass


class Strict:
    def __init__(self, array):
        self.array = array

    def __getitem__(self, index):
        return self.array[self._inside(index)].item()

    def __setitem__(self, index, value):
        self.array[self._inside(index)] = value

    def _inside(self, index):
        if not all(0 <= i < n for i, n in zip(np.atleast_1d(index), self.array.shape, strict=True)):
            raise Stray
        return index


def in_python(nests, arrays, sizes):
    names = sizes | {
        name: Strict(array) for name, array in (arrays | {"at": np.zeros(sizes["n"], int)}).items()
    }
    for extents, _, *body in nests:
        text = "\n".join(body).replace(ZERO, "0").replace("with T.init():", "if k == 0:")
        text = re.sub(r'T.Cast\("\w+", ', "(", text)
        text = re.sub(r"T.if_then_else\((.*?), (.*), 0\)", r"(\2 if \1 else 0)", text)
        code = compile(text, "nest", "exec")
        for point in itertools.product(*map(range, eval(f"{extents},", dict(sizes)))):
            exec(code, names | dict(zip("ijk", point, strict=False)))


def kernels_for(text, rng, tmp_path, **shape):
    """A hint of some rule for a CPU, built and saved, and one for a GPU."""
    for device in (CPU, rng.choice(GPUS)):
        hints = hints_for(text, device, **shape)
        rule = rng.choice(sorted({hint["rule"] for hint in hints}))
        own = [hint for hint in hints if hint["rule"] == rule][:40]
        for hint in rng.sample(own, len(own)):
            try:
                result = result_for(text, hint, device, **shape)
            except InvalidHint:
                continue
            print(hint)
            yield result.build(), tunery.BadInput
            if device is CPU:
                yield loaded(result.save(tmp_path)), (ValueError, IndexError)
            break


def check_calls(parameters, nests, kernels, draws, rng):
    """Returns how many of the calls were out of range."""
    refused = 0
    for sizes, indices in draws:
        numbers = np.random.default_rng(rng.getrandbits(32))
        given = {
            name: numbers.integers(*(indices if "int" in dtype else (-3, 4)), eval(f"{shape},", dict(sizes)))
            for name, (shape, dtype) in parameters.items()
        }
        given = {name: values.astype(parameters[name][1]) for name, values in given.items()}
        expected = {name: array.copy() for name, array in given.items()}
        try:
            in_python(nests, expected, sizes)
        except Stray:
            expected, refused = None, refused + 1
        for kernel, error in kernels:
            at_end = rng.random() < 0.5
            arrays = {name: fenced(array, at_end) for name, array in given.items()}
            if expected is None:
                with pytest.raises(error, match=rf"argument \d \(({'|'.join(parameters)})\)"):
                    kernel(*arrays.values())
            else:
                kernel(*arrays.values())
                np.testing.assert_equal(arrays, expected, f"at {sizes}")
    return refused


@pytest.mark.seeds
def test_indices_in_and_out_of_range(seed, tmp_path):
    rng, name = random.Random(seed), list(BY_DATA)[seed % len(BY_DATA)]
    parameters, nests, *inside = BY_DATA[name]
    text = script(parameters, *nests, sizes="nm", inside="".join(inside))
    print(name)
    kernels, draws = list(kernels_for(text, rng, tmp_path, n=rng.choice([8, 40]), m=48)), []
    for low, past in [(1, -4), (1, -4), (1, -1), (-1, 0), (1, 1), (0, 30)]:
        sizes = {"n": rng.choice([1, 3, 16, 21]), "m": rng.randint(6, 20)}
        draws.append((sizes, (low, sizes["m"] + past)))
    draws.append(({"n": 21, "m": 9}, (90, 108)))
    assert 0 < check_calls(parameters, nests, kernels, draws, rng) < len(draws)


def random_index(rng, depth):
    if depth == 0:
        return rng.choice(["i", "j", "i", "j", "n", "(n - 1 - i)"])
    forms = ["{0} // {1}", "{0} % {1}", "{0} + {1}", "{0} - {1}", "{0} * {1}", "{0} + {2}", "{0} * {2}"]
    forms += ["{0} % m", "{0} // n", "{0} >> 1", "{0} & 7", "{0} ^ {2}", "{0} + i * j"]
    return f"({rng.choice(forms).format(random_index(rng, depth - 1), rng.randint(2, 5), rng.choice('ij'))})"


@pytest.mark.seeds
def test_sizes_in_and_out_of_range(seed, tmp_path):
    rng, parameters = random.Random(seed), {"x": ("m", F), "out": ("n, 4", F)}
    while True:
        index, guard = random_index(rng, rng.randint(1, 3)), f"{random_index(rng, 1)} {rng.choice('<>')} 2"
        value = rng.choice([f"x[{index}]", f"T.if_then_else({guard}, x[{index}], {ZERO})"])
        nests = [("n, 4", "SS", f"out[i, j] = {value}")]
        try:
            in_python(nests, {"x": np.zeros(500), "out": np.zeros((9, 4))}, {"n": 9, "m": 500})
            break
        except Stray:
            continue
    print(value)
    kernels = list(kernels_for(script(parameters, *nests, sizes="nm"), rng, tmp_path, n=9, m=500))
    draws = [
        ({"n": rng.randint(1, 12), "m": rng.randint(1, 2 ** rng.randint(1, 7))}, None) for _ in range(24)
    ]
    # Each twice, since a search of the points is remembered.
    check_calls(parameters, nests, kernels, [draw for draw in draws for _ in range(2)], rng)
