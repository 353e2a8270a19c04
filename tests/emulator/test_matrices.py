"""mma.sync and ldmatrix, against the PTX ISA's tables of which lane holds what."""

import ml_dtypes
import numpy as np
import pytest

from tests.emulator.kernels import fault, run, source_of
from tests.support.truth import short_sum
from tunery_core.cuda.nvrtc import CompileError, compile_source
from tunery_emulator import Unsupported

DTYPES = {
    **{"f32": np.float32, "s32": np.int32, "f16": np.float16, "bf16": ml_dtypes.bfloat16},
    **{"s8": np.int8, "u8": np.uint8, "e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2},
}
GROUP, PLACE = np.divmod(np.arange(32)[:, None], 4)
# Shape, the types of A, B and the sum, and the first architecture.
FORMS = [
    ((16, 8, 8), "f16", "f16", "f32", 75),
    ((16, 8, 8), "f16", "f16", "f16", 75),
    ((16, 8, 8), "bf16", "bf16", "f32", 80),
    ((16, 8, 16), "f16", "f16", "f32", 80),
    ((16, 8, 16), "bf16", "bf16", "f32", 80),
    ((8, 8, 16), "s8", "s8", "s32", 75),
    ((16, 8, 16), "s8", "u8", "s32", 80),
    ((16, 8, 32), "u8", "s8", "s32", 80),
    ((16, 8, 32), "e4m3", "e5m2", "f32", 89),
]
EARLIER = {75: 70, 80: 75, 89: 86}


def places(shape, wide):
    """For A, B and C, the row and column of each lane's i-th element."""
    m, n, k = shape
    a, b, c = (np.arange(count // 32) for count in (m * k, k * n, m * n))
    sums = GROUP + 8 * (c >= 2), 2 * PLACE + c % 2
    if wide:
        left = GROUP + 8 * np.isin(a, (2, 3, 6, 7)), 2 * PLACE + a % 2 + 8 * (a >= 4)
        return left, (2 * PLACE + b % 2 + 8 * (b >= 2), GROUP), sums
    left = GROUP + 8 * (a % 8 >= 4), 4 * PLACE + a % 4 + 16 * (a >= 8)
    return left, (4 * PLACE + b % 4 + 16 * (b >= 4), GROUP), sums


def mma_kernel(shape, types, matrices, modifier=""):
    """The body, and its arrays of registers."""
    held = [
        np.ascontiguousarray(x[at]) for x, at in zip(matrices, places(shape, "16" in types[0]), strict=True)
    ]
    a, b, c = (x if x.dtype == np.float32 else x.view("uint32") for x in held)
    arrays = {"d": np.zeros_like(c), "a": a, "b": b, "c": c}
    numbers = iter(range(14))
    vectors = ", ".join("{" + ", ".join(f"%{next(numbers)}" for _ in x[0]) + "}" for x in arrays.values())

    def bound(name, sign=""):
        letter, count = "f" if arrays[name].dtype == np.float32 else "r", arrays[name].shape[1]
        return ", ".join(f'"{sign}{letter}"({name}[t * {count} + {i}])' for i in range(count))

    opcode = "mma.sync.aligned.m{}n{}k{}.row.col{}.{}".format(*shape, modifier, ".".join([types[2], *types]))
    return f'asm("{opcode} {vectors};" : {bound("d", "=")} : {", ".join(map(bound, "abc"))});', arrays


def random_matrices(shape, types):
    (m, n, k), rng = shape, np.random.default_rng(0)
    return [
        rng.integers(*((-128, 256) if name in ("s8", "u8") else (-4, 5)), size).astype(DTYPES[name])
        for name, size in zip(types, [(m, k), (k, n), (m, n)], strict=True)
    ]


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_mma_multiplies_from_its_first_architecture_on(form):
    shape, *types, arch = form
    matrices = random_matrices(shape, types)
    body, arrays = mma_kernel(shape, types, matrices)
    run(body, arch=arch, **arrays)
    a, b, c = (x.astype("float64") for x in matrices)
    np.testing.assert_array_equal(arrays["d"].view(DTYPES[types[2]]), (a @ b + c)[places(shape, True)[2]])
    with pytest.raises(Unsupported, match=f"needs sm_{arch}"):
        run(body, arch=EARLIER[arch], **arrays)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_nvrtc_agrees_on_the_first_architecture(form):
    shape, *types, arch = form
    body, arrays = mma_kernel(shape, types, random_matrices(shape, types))
    source = "typedef unsigned uint32_t;\n" + source_of(body, **arrays).rpartition(".h>")[2]
    assert compile_source(source, f"sm_{arch}").cubin
    if arch > 75:
        with pytest.raises(CompileError, match=f"sm_{arch}"):
            compile_source(source, f"sm_{EARLIER[arch]}")


@pytest.mark.parametrize(("modifier", "expected"), [("", -(2**31) + 15), (".satfinite", 2**31 - 1)])
def test_an_integer_sum_wraps_unless_it_saturates(modifier, expected):
    matrices = np.ones((8, 16), "int8"), np.ones((16, 8), "int8"), np.full((8, 8), 2**31 - 1, "int32")
    body, arrays = mma_kernel((8, 8, 16), ("s8", "s8", "s32"), matrices, modifier)
    run(body, **arrays)
    assert (arrays["d"].view("int32") == expected).all()


def test_mma_checks_its_operands_and_needs_a_whole_warp():
    shape, types = (16, 8, 16), ("f16", "f16", "f32")
    body, arrays = mma_kernel(shape, types, random_matrices(shape, types))
    assert fault(body, threads=16, **arrays).kind == "divergent_barrier"
    assert fault(f"if (t < 16) {body} else {body}", **arrays).kind == "divergent_barrier"
    for name in arrays:
        assert fault(body, **arrays | {name: arrays[name][:31]}).kind == "out_of_bounds"
    for wrong in (
        body.replace("k16", "k8"),
        body.replace(".row.col", ".row.row"),
        body.replace(".f16", ".tf32"),
    ):
        with pytest.raises(Unsupported, match=r"mma\.sync"):
            run(wrong, **arrays)


def ldmatrix_kernel(count, row, modifier="", barrier="__syncthreads();"):
    registers = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"=r"(((unsigned*)out)[t * {count} + {i}])' for i in range(count))
    return f"""__shared__ short s[4096];
    for (int i = t; i < 4096; i += 32) s[i] = i;
    {barrier}
    unsigned row = __cvta_generic_to_shared({row});
    asm("ldmatrix.sync.aligned.m8n8.x{count}{modifier}.shared.b16 {{{registers}}}, [%{count}];"
        : {outputs} : "r"(row));"""


@pytest.mark.parametrize("modifier", ["", ".trans"])
@pytest.mark.parametrize(("count", "pitch", "ways"), [(1, 64, 8), (2, 32, 4), (4, 72, 1)])
def test_ldmatrix_hands_out_rows_or_columns(count, pitch, ways, modifier):
    out = np.zeros((32, count, 2), "int16")
    report = run(ldmatrix_kernel(count, f"s + t * {pitch}", modifier), out=out)
    lane, matrix, half = np.indices(out.shape)
    row, column = (lane // 4, lane % 4 * 2 + half)[:: -1 if modifier else 1]
    np.testing.assert_array_equal(out, (matrix * 8 + row) * pitch + column)
    assert (report.worst_by_instruction["ldmatrix"], report.conflicts) == (ways, count * (ways - 1))


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("misaligned", ldmatrix_kernel(4, "s + t * 12")),
        ("out_of_bounds", ldmatrix_kernel(4, "s + t * 136")),
        ("out_of_bounds", ldmatrix_kernel(4, "out + t * 8")),
        ("race", ldmatrix_kernel(4, "s + t * 8", barrier="")),
    ],
    ids=["row", "past the array", "global memory", "no barrier"],
)
def test_a_faulty_ldmatrix_is_caught(kind, body):
    assert fault(body, out=np.zeros(256, "int16")).kind == kind


def test_only_sm_75_minds_the_addresses_of_idle_lanes():
    body, out = ldmatrix_kernel(1, "s + t * 512"), np.zeros(64, "int16")
    assert run(body, arch=80, out=out).stores[0].bytes == 128
    assert fault(body, arch=75, out=out).kind == "out_of_bounds"


@pytest.mark.parametrize("types", [("e4m3", "e4m3", "f32"), ("e5m2", "e4m3", "f32")])
@pytest.mark.every(2)
def test_products_of_8_bit_floats_are_summed_in_14_bits(types):
    rng, shape = np.random.default_rng(0), (16, 8, 32)
    a, b, c = (
        (rng.standard_normal(size) * 2.0 ** rng.integers(-6, 6, size)).astype(DTYPES[name])
        for name, size in zip(types, [(16, 32), (32, 8), (16, 8)], strict=True)
    )
    a[0], c[0], a[1, 0], c[2, 0] = 0, 0, np.nan, -np.inf
    body, arrays = mma_kernel(shape, types, (a, b, c))
    run(body, arch=89, **arrays)
    expected = short_sum(a, b, c)
    assert not np.allclose(expected[3:], (a.astype("float64") @ b.astype("float64") + c)[3:], 2**-16, 0)
    np.testing.assert_array_equal(arrays["d"], expected[places(shape, True)[2]])
