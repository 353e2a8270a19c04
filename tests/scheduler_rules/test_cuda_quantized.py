"""Quantised and 8-bit float products on a GPU: random ones give NumPy's result exactly, in the emulator.

A longer run: pytest tests/scheduler_rules/test_cuda_quantized.py --cases 2000 --thorough
"""

import contextlib
import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
from tvm import te, tirx

from tests.scheduler_rules.tensor_products import changed, product, script_of
from tests.support.emulated import analysis_of, compiled, lowered, run_lowered, top_hint
from tests.support.samples import arguments_for, widened
from tests.support.sass import opcodes
from tunery_backends.cuda.compiler import compile_lowered
from tunery_core.gpus import catalogue_device
from tunery_core.ir import numpy_dtype
from tunery_core.packing import packs_of
from tunery_rules import planning
from tunery_rules.hints import InvalidHint

A100, RTX4090 = map(catalogue_device, ("a100", "rtx4090"))
UNPACKING = {"rule": "cuda_mma", "unpack_in_registers": True}


@dataclass(frozen=True)
class Case:
    m: int = 40
    n: int = 24
    k: int = 256
    width: int = 32
    bits: int = 4
    word: str = "uint32"
    # "k": neighbours along k fill a word, and words run along k. "n": the same words, transposed.
    # "reversed": the fields of a word are from its high end.
    layout: str = "k"
    # "fixed", "signed", "bytes" or "packed".
    zero: str = "fixed"
    activations: str = "float16"
    # With a sum within each group, and then one over the groups.
    two_sums: bool = False
    # The weight is the operand with the output's rows.
    flipped: bool = False
    # The zero point is taken off as an integer.
    whole: bool = False

    @property
    def per_word(self):
        return 8 * np.dtype(self.word).itemsize // self.bits

    @property
    def groups(self):
        return -(-self.k // self.width)

    @property
    def is_integer(self):
        return "int" in self.activations

    @property
    def scale_dtype(self):
        return "float32" if self.is_integer else self.activations

    def shapes(self):
        def laid(*shape):
            return shape[::-1] if self.layout == "n" else shape

        return [
            ((self.m, self.k), self.activations),
            (laid(self.n, self.k // self.per_word), self.word),
            (laid(self.n, self.groups), self.scale_dtype),
            (laid(self.n, self.groups), "uint8"),
            ((self.m, self.groups), "float32"),
        ]

    def script(self):
        tensors = [te.placeholder(*given, f"x{at}") for at, given in enumerate(self.shapes())]
        a, words, scales, zeros, steps = tensors
        middle, mask = 1 << self.bits - 1, (1 << self.bits) - 1

        def at(tensor, j, r):
            return tensor[r, j] if self.layout == "n" else tensor[j, r]

        def weight(j, r, group, dtype):
            place = r % self.per_word
            place = self.per_word - 1 - place if self.layout == "reversed" else place
            code = at(words, j, r // self.per_word) >> (place * self.bits).astype(self.word)
            code, zero = code & tirx.const(mask, self.word), tirx.const(middle, "int32")
            if self.zero == "signed":
                code = code ^ tirx.const(middle, self.word)
            elif self.zero != "fixed":
                zero = at(zeros, j, group).astype("int32")
                zero = zero if self.zero == "bytes" else zero >> j % (8 // self.bits) * self.bits & mask
            if self.whole or dtype == "int32":
                return (code.astype("int32") - zero).astype(dtype)
            return code.astype(dtype) - zero.astype(dtype)

        def output(element):
            if self.flipped:
                return te.compute((self.n, self.m), lambda j, i: element(i, j))
            return te.compute((self.m, self.n), lambda i, j: element(i, j))

        r, s, g = (te.reduce_axis((0, extent)) for extent in (self.k, self.width, self.groups))
        if not self.two_sums:

            def term(i, j):
                own = weight(j, r, r // self.width, self.scale_dtype) * at(scales, j, r // self.width)
                return a[i, r].astype("float32") * own.astype("float32")

            return script_of(tensors, output(lambda i, j: te.sum(term(i, j), r)), [1])
        narrow, wide = ("int32", "int32") if self.is_integer else (self.activations, "float32")

        def dot(i, j, b):
            k = b * self.width + s
            return te.sum(a[i, k].astype(wide) * weight(j, k, b, narrow).astype(wide), s)

        def scaled(i, j):
            return te.sum(
                dots[i, j, g].astype("float32") * steps[i, g] * at(scales, j, g).astype("float32"), g
            )

        dots = te.compute((self.m, self.n, self.groups), dot)
        return script_of(tensors, output(scaled), [1])

    def arguments(self, rng):
        """Any bits for the integers. Floats are so plain that every sum is exact."""
        found = []
        for shape, dtype in self.shapes():
            if "int" in dtype:
                found.append(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True))
            else:
                found.append(
                    rng.choice([-1, 1, 2] if found else [-2, 0, 1], shape).astype(numpy_dtype(dtype))
                )
        if self.is_integer and self.bits + (self.zero == "bytes") * 4 >= 8:
            found[0] >>= 4
        return [*found, np.full((self.n, self.m) if self.flipped else (self.m, self.n), np.nan, np.float32)]

    def expected(self, a, words, scales, zeros, steps, _):
        words, scales, zeros = (x.T if self.layout == "n" else x for x in (words, scales, zeros))
        shifts, size = np.arange(self.per_word) * self.bits, 1 << self.bits
        shifts = shifts[::-1] if self.layout == "reversed" else shifts
        codes = ((words.astype(np.int64)[:, :, None] >> shifts) % size).reshape(self.n, self.k)
        zeros, group = zeros.astype(np.int64), np.arange(self.k) // self.width
        if self.zero == "packed":
            zeros = (zeros >> (np.arange(self.n) % (8 // self.bits) * self.bits)[:, None]) % size
        if self.zero == "signed":
            weights = np.where(codes >= size // 2, codes - size, codes)
        else:
            weights = codes - (size // 2 if self.zero == "fixed" else zeros[:, group])
        a = a.astype(np.float64) * (steps[:, group] if self.two_sums else 1)
        out = a @ (weights * scales.astype(np.float64)[:, group]).T
        return out.T if self.flipped else out


def random_case(rng):
    activations = rng.choice(["float16", "float16", "int8", "int8", "uint8", "bfloat16"])
    two_sums = rng.random() < (0.8 if "int" in activations else 0.25)
    width, bits = rng.choice([32, 32, 64, 96, 128]), rng.choice([2, 4, 4, 4, 8])
    k = width * rng.choice([2, 3, 4, 5, 8]) - (0 if two_sums else rng.choice([0, 0, 16]))
    # An integer weight must fit a byte for tensor cores.
    zeros = ["fixed", "signed"] + ["packed"] * (bits < 8) + ["bytes"] * ("int" not in activations)
    return Case(
        *(rng.choice([2, 7, 16, 33, 64, 72]) for _ in range(2)),
        k,
        width,
        bits,
        rng.choice(["uint8", "uint32", "uint32", "int32"]),
        rng.choice(["k", "k", "k", "n", "reversed"]),
        rng.choice(zeros),
        activations,
        two_sums,
        flipped=rng.random() < 0.2,
        whole=rng.random() < 0.5,
    )


def hints_of(script, device, rule):
    analysis, (own, _) = analysis_of(script), planning.parse_hint({"rule": rule})
    return [planning.hint_data(own, hint) for hint in own.propose(analysis, device)]


def varied(rng, script, device, hints):
    """One that fits, with some fields drawn anew."""
    analysis, found = analysis_of(script), None
    for hint in rng.sample(hints, len(hints)):
        with contextlib.suppress(InvalidHint):
            planning.estimate(analysis, device, found := hint)
            break
    for _ in range(rng.choice([0, 6, 12]) * ("warp" in found)):
        with contextlib.suppress(InvalidHint):
            planning.estimate(analysis, device, other := changed(rng, found))
            found = other
    return found


def assert_exact(case, device, hint, arguments):
    print(case, device.name, hint)
    kernel, expected = lowered(case.script(), device, hint), case.expected(*arguments)
    run_lowered(kernel, device, arguments)
    np.testing.assert_array_equal(arguments[-1], expected)
    return kernel


@pytest.mark.seeds(one_in=8)
def test_no_quantised_kernel_on_tensor_cores_is_wrong(seed):
    rng = random.Random(seed)
    case = random_case(rng)
    case = case if case.is_integer or rng.random() < 0.8 else replace(case, m=1)
    device = catalogue_device(rng.choice(["a100", "rtx4090"] + ["t4"] * (case.activations != "bfloat16")))
    hints = hints_of(case.script(), device, "cuda_mma")
    unpacking = [hint for hint in hints if hint["unpack_in_registers"]]
    hint = varied(rng, case.script(), device, unpacking if rng.random() < 0.8 else hints)
    kernel = assert_exact(case, device, hint, case.arguments(np.random.default_rng(seed)))
    assert not compile_lowered(kernel, device.target).binary.slowdowns


@pytest.mark.thorough
@pytest.mark.seeds(one_in=8)
def test_no_kernel_for_one_row_is_wrong(seed):
    rng = random.Random(seed)
    case = random_case(rng)
    changes = {"m": rng.choice([1, 1, 3]), "two_sums": True, "k": case.groups * case.width}
    if changes["m"] == 1:
        changes["zero"] = rng.choice([case.zero, "bytes"])
    case = replace(case, **changes)
    hint = varied(rng, case.script(), A100, hints_of(case.script(), A100, "cuda_reduction"))
    hint |= {"split_k": rng.choice([1, 1, 2])}
    compile_lowered(assert_exact(case, A100, hint, case.arguments(np.random.default_rng(seed))), A100.target)


@pytest.mark.parametrize(("word", "layout"), [("uint8", "k"), ("uint8", "n"), ("int16", "reversed")])
@pytest.mark.every(3)
def test_one_row_is_right_however_the_words_lie(word, layout):
    case = Case(1, 7, 128, 64, word=word, layout=layout, zero="bytes", activations="int8", two_sums=True)
    assert_exact(case, A100, {"rule": "cuda_reduction"}, case.arguments(np.random.default_rng(0)))


@pytest.mark.thorough
def test_a_row_with_wide_groups_of_float32_is_no_plain_kernel():
    script = Case(1, 4096, 4096, 256, activations="float32", two_sums=True).script()
    hint = top_hint(script, A100)
    assert hint["rule"] == "cuda_reduction"
    assert not any(used.spill_bytes for used in compiled(script, A100, hint).binary.resources.values())


def test_a_hint_for_the_first_of_two_sums_alone_serves_both():
    """Earlier releases stored such hints."""
    case = Case(2, 7, 256, 128, activations="int8", two_sums=True)
    fields = {"thread": 8, "reduce_thread": 4, "step": 2, "vectorize": 16, "unroll": 8, "split_k": 4}
    assert_exact(case, A100, {"rule": "cuda_reduction"} | fields, case.arguments(np.random.default_rng(0)))


@pytest.mark.thorough
@pytest.mark.seeds(one_in=8)
def test_no_product_of_8_bit_floats_is_wrong(seed):
    rng, values = random.Random(seed), np.random.default_rng(seed)
    dtypes = *(rng.choice(["float8_e4m3fn", "float8_e5m2"]) for _ in range(2)), "float32", "float32"
    sizes = (rng.choice([3, 16, 40, 72, 130, 256]) for _ in range(3))
    script, oracle = product(
        *sizes, dtypes, rng.choice([1, 2]), rng.random() < 0.3, rng.random() < 0.7, "bias"
    )
    hint = varied(rng, script, RTX4090, hints_of(script, RTX4090, "cuda_mma"))
    arguments = arguments_for(analysis_of(script).func)
    for argument in arguments:
        argument[...] = values.integers(-4, 5, argument.shape)
    kernel, expected = lowered(script, RTX4090, hint), oracle(*widened(arguments))
    assert opcodes(compile_lowered(kernel, RTX4090.target).binary)["QMMA"]
    run_lowered(kernel, RTX4090, arguments)
    np.testing.assert_array_equal(arguments[-1], expected)


def test_a_long_sum_of_8_bit_floats_keeps_its_small_terms():
    """Beside the first product, an instruction's own sum would lose every later one."""
    script, _ = product(16, 16, 1024, ("float8_e4m3fn", "float8_e4m3fn", "float32", "float32"))
    a, b, *_ = arguments = arguments_for(analysis_of(script).func)
    a[...] = b[...] = 1
    a[..., :32], b[..., :32] = 0, 0
    a[..., 0], b[..., 0] = 448, 448
    run_lowered(lowered(script, RTX4090, {"rule": "cuda_mma", "rstep": 256}), RTX4090, arguments)
    np.testing.assert_array_equal(arguments[-1], 448 * 448 + 992)


@pytest.mark.parametrize(
    ("activations", "bits", "width", "hint"),
    [
        # The first sum is too large to be converted by an addition, and the second just small enough.
        ("uint8", 8, 256, UNPACKING),
        ("uint8", 8, 128, UNPACKING | {"weight_transform": 2}),
        ("int8", 4, 32, UNPACKING),
        ("uint8", 8, 256, {"rule": "cuda_reduction"}),
    ],
)
@pytest.mark.every(4)
def test_integer_sums_are_exact_at_the_extremes(activations, bits, width, hint):
    case = Case(4, 16, 2 * width, width, bits, activations=activations, two_sums=True)
    a, words, scales, _, steps, _ = arguments = case.arguments(np.random.default_rng(0))
    a[:2], a[2:], words[:8], words[8:] = np.iinfo(activations).min, np.iinfo(activations).max, 0, 2**32 - 1
    scales[...] = steps[...] = 1
    assert_exact(case, A100, hint | ({"rstep": width} if "unpack_in_registers" in hint else {}), arguments)


@pytest.mark.parametrize(
    ("case", "instructions"),
    [
        (Case(256, 14336, 4096), {"HMMA", "HMUL2", "LDGSTS"}),
        (Case(16, 4096, 4096, 128, zero="packed", layout="n", whole=True), {"HMMA", "HMUL2", "LDGSTS"}),
        *(
            (
                Case(128, 2048, 2048, width, word="uint8", activations="int8", two_sums=True),
                {"IMMA", "LDGSTS"},
            )
            for width in (32, 128)
        ),
        (Case(1, 8192, 2048, word="uint8", activations="int8", two_sums=True), {"IDP"}),
    ],
)
@pytest.mark.thorough
def test_the_first_pick_unpacks_in_registers_and_stores_no_sum_of_a_group(case, instructions):
    hint = top_hint(case.script(), A100)
    assert hint.get("unpack_in_registers") or case.m == 1
    kernel = lowered(case.script(), A100, hint)
    binary = compile_lowered(kernel, A100.target).binary
    assert instructions <= set(opcodes(binary))
    assert {(used.spill_bytes, used.local_bytes) for used in binary.resources.values()} == {(0, 0)}
    # Only a split leaves anything in memory.
    assert len(kernel.workspaces) == (hint["split_k"] > 1)


@pytest.mark.thorough
def test_the_first_pick_for_8_bit_floats_multiplies_them_as_they_are():
    script, _ = product(4096, 4096, 4096, ("float8_e4m3fn", "float8_e4m3fn", "float32", "bfloat16"))
    binary = compiled(script, RTX4090, top_hint(script, RTX4090)).binary
    assert opcodes(binary)["QMMA"] and not any(used.spill_bytes for used in binary.resources.values())


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.thorough
def test_packed_weights_are_no_larger_and_need_no_conversion_unit(bits):
    case, hint = Case(64, 128, 256, bits=bits), UNPACKING | {"weight_transform": 2, "use_async": True}
    (pack,) = packs_of(planning.schedule(analysis_of(case.script()), A100, hint).mod["main"])
    assert pack.bytes == case.n * case.k * bits // 8
    assert not {"I2F", "I2FP"} & set(opcodes(compiled(case.script(), A100, hint).binary))


@pytest.mark.parametrize(
    ("case", "fields", "reason"),
    [
        (Case(layout="reversed"), {}, "must be packed unless neighbours along k fill them in order"),
        (Case(), {"weight_transform": 1}, "packed in fragment order or not"),
        (Case(), {"rstep": 48}, "rstep must divide a group's 32, or be a multiple of it"),
        (Case(width=8), {}, "has groups of 8, and one instruction sums 16"),
        (Case(width=64, activations="int8", two_sums=True), {}, "rstep must be a multiple of a group's 64"),
    ],
)
def test_a_hint_that_cannot_unpack_says_why(case, fields, reason):
    with pytest.raises(InvalidHint, match=reason):
        planning.schedule(analysis_of(case.script()), A100, UNPACKING | fields)


def nibble(words, h, j, r):
    byte = words[h, j, r // 2]
    return tirx.Select(r % 2 == 0, byte & tirx.const(15, "uint8"), byte >> tirx.const(4, "uint8"))


def nibbles(words):
    return np.stack([words % 16, words // 16], -1).reshape(*words.shape[:2], -1)


# From the words, a scale and a further value of the group, and a table: in TE, and in NumPy.
WEIGHTS = {
    "table": (
        lambda w, at, scale, _, table: table[nibble(w, *at).astype("int32")] * scale,
        lambda w, scale, _, table: table[nibbles(w)] * scale,
    ),
    "least": (
        lambda w, at, scale, least, _: nibble(w, *at).astype("float16") * scale + least,
        lambda w, scale, least, _: nibbles(w) * scale + least,
    ),
    "scaled_in_float32": (
        lambda w, at, scale, *_: nibble(w, *at).astype("float32") * scale.astype("float32"),
        lambda w, scale, *_: nibbles(w) * scale,
    ),
    "unscaled": (lambda w, at, *_: nibble(w, *at).astype("float16"), lambda w, *_: nibbles(w)),
    "signed_bytes": (
        lambda w, at, scale, *_: w[at].astype("int8").astype("float16") * scale,
        lambda w, scale, *_: w[..., :192].astype(np.int8) * scale,
    ),
}


@pytest.mark.parametrize(("name", "transform"), list(zip(WEIGHTS, (2, 0, 0, 2, 0), strict=True)))
@pytest.mark.thorough
def test_other_weights_are_unpacked_too_in_a_batch_with_any_rows_and_a_bias(name, transform):
    (weight, oracle), m, r = WEIGHTS[name], tirx.Var("m", "int32"), te.reduce_axis((0, 192))
    words = te.placeholder((2, 24, 192 if name == "signed_bytes" else 96), "uint8", "words")
    shapes = {"a": (2, m, 192), "scale": (2, 24, 3), "least": (2, 24, 3), "table": (16,)}
    a, scale, least, table = (te.placeholder(shape, "float16", own) for own, shape in shapes.items())

    def element(h, i, j):
        own = weight(words, (h, j, r), scale[h, j, r // 64], least[h, j, r // 64], table)
        return te.sum(a[h, i, r].astype("float32") * own.astype("float32"), r)

    sums, bias = te.compute((2, m, 24), element), te.placeholder((24,), "float32", "bias")
    out = te.compute(sums.shape, lambda h, i, j: sums[h, i, j] + bias[j])
    script = script_of([a, words, scale, least, table, bias], out, [1])
    hint = UNPACKING | {"weight_transform": transform, "use_async": True, "pipeline_stage": 3, "rstep": 128}
    kernel, analysis, rng = (
        lowered(script, A100, hint, m=20),
        analysis_of(script, m=20),
        np.random.default_rng(0),
    )
    compile_lowered(kernel, A100.target)
    for rows in (1, 70):
        arguments = arguments_for(analysis.func, dict.fromkeys(analysis.sizes, rows))
        for x in arguments:
            x[...] = rng.integers(0, 256, x.shape) if x.dtype == np.uint8 else rng.integers(-3, 4, x.shape)
        a, words, scale, least, table, bias, _ = widened(arguments)
        run_lowered(kernel, A100, arguments)
        weights = oracle(words, scale.repeat(64, -1), least.repeat(64, -1), table)
        np.testing.assert_array_equal(arguments[-1], a @ weights.swapaxes(1, 2) + bias)


@pytest.mark.parametrize("layout", ["k", "n"])
@pytest.mark.thorough
def test_words_and_scales_are_read_without_bank_conflicts(layout):
    case = Case(64, 64, 256, layout=layout)
    hint = UNPACKING | {"rstep": 64, "use_async": True, "pipeline_stage": 3, "permuted_layout": True}
    report = run_lowered(lowered(case.script(), A100, hint), A100, case.arguments(np.random.default_rng(0)))
    assert report.worst_by_instruction["load"] == 1


@pytest.mark.thorough
def test_each_weight_of_a_gated_product_is_unpacked():
    a, r = te.placeholder((1, 20, 64), "float16", "a"), te.reduce_axis((0, 64))
    gate, up = (te.placeholder((1, 24, 32), "uint8", name) for name in ("gate", "up"))

    def times(words):
        def element(i, j):
            return te.sum(a[0, i, r].astype("float32") * nibble(words, 0, j, r).astype("float32"), r)

        return te.compute((20, 24), element)

    script = script_of([a, gate, up], times(gate) * times(up), [1, 2])
    arguments = arguments_for(analysis_of(script).func)
    arguments[0][...] = arguments[0].round()
    x, *weights, _ = widened(arguments)
    kernel = lowered(script, A100, UNPACKING | {"weight_transform": 2})
    run_lowered(kernel, A100, arguments)
    np.testing.assert_array_equal(arguments[-1], np.prod([x[0] @ nibbles(w)[0].T for w in weights], 0))
    assert len(kernel.program(arguments).launches) == 4
