import pytest
from tvm import te, topi

from tests.support.samples import CPU, analysis_of, buffer, function, sample, script_of
from tunery_rules.analysis.patterns import kind_of
from tunery_rules.analysis.product import product_of
from tunery_rules.explain import describe


def described(analysis):
    return describe("key", analysis, CPU).blocks


@pytest.mark.parametrize(
    ("name", "pattern", "signatures"),
    [
        ("add_relu", "elementwise", ["SS"]),
        ("transpose", "layout_transform", ["SS"]),
        ("sum_all", "reduction", ["RR"]),
        ("argmax_rows", "reduction", ["SR", "S"]),
        ("softmax", "chained_reduction", ["SR", "SS", "SR", "SS"]),
        ("gemv_nn", "gemv", ["SR", "S"]),
        ("gemv_int4", "gemv", ["SR", "S"]),
        ("matmul_f16_bias_silu", "gemm", ["SSR", "SS"]),
        ("matmul_int4", "gemm", ["SS", "SSR", "SS"]),
        ("batch_matmul_f16", "gemm", ["SSSR", "SSS"]),
        ("conv2d_f16", "convolution", ["SSS", "SSSRRR", "SSS"]),
        ("conv2d_one_channel", "convolution", ["SSSR"]),
        ("max_pool", "pooling", ["SSSRR"]),
    ],
)
def test_patterns_and_normal_forms(name, pattern, signatures):
    analysis = analysis_of(sample(name))
    assert (analysis.pattern, [block["signature"] for block in described(analysis)]) == (pattern, signatures)


def test_a_pool_whose_windows_do_not_overlap_is_a_pool():
    pool = script_of(lambda x: topi.nn.pool2d(x, (2, 2), (2, 2), (1, 1), (0,) * 4, "max"), (1, 4, 8, 8))
    assert analysis_of(pool).pattern == "pooling"


@pytest.mark.parametrize(
    ("compute", "kind"),
    [
        (topi.exp, "elementwise"),
        (topi.transpose, "layout_transform"),
        (lambda x: topi.reshape(x, (48,)), "layout_transform"),
        (lambda x: topi.nn.pad(x, (1, 1)), "padding"),
        (lambda x: x + topi.flip(x, 1), "injective"),
        (lambda x: topi.sum(x, 1), "reduction"),
    ],
)
def test_block_kinds(compute, kind):
    assert [kind_of(block) for block in analysis_of(script_of(compute, (6, 8))).blocks] == [kind]


def test_each_index_has_a_kind_a_factor_and_a_driver():
    def compute(x):
        return te.compute((6, 16), lambda i, j: x[i, j // 4, j % 8, i * 16 + j, 2 * i + 1, 1])

    (block,) = analysis_of(script_of(compute, (6, 4, 8, 96, 12, 2))).blocks
    assert [
        (index.kind, index.factor, index.driver and index.driver.position) for index in block.reads[0].indices
    ] == [
        ("plain", 1, 0),
        ("quotient", 4, 1),
        ("remainder", 8, 1),
        ("merged", 16, 1),
        ("shifted", 2, 0),
        ("constant", 1, None),
    ]


def test_a_matmul_on_flat_buffers_is_found_through_its_merged_indices():
    def compute(a, b):
        k = te.reduce_axis((0, 8))
        return te.compute((4, 6), lambda i, j: te.sum(a[i * 8 + k] * b[k * 6 + j], k))

    analysis = analysis_of(script_of(compute, (32,), (48,)))
    assert (analysis.pattern, product_of(analysis.blocks[0]).extents) == ("gemm", (1, 4, 6, 8))


@pytest.mark.parametrize(
    ("name", "axis"), [("sum_rows", "R"), ("sum_columns", "S"), ("gemv_nt", "R"), ("gemv_nn", "S")]
)
def test_the_dominant_read_decides_the_contiguous_axis(name, axis):
    assert analysis_of(sample(name)).blocks[0].contiguous.kind == axis


@pytest.mark.parametrize(
    ("name", "widest"), [("sum_rows", 4), ("gemv_nt", 8), ("max_rows_prime", 1), ("in_place", 2)]
)
def test_the_widest_safe_vector_within_128_bits(name, widest):
    assert analysis_of(sample(name)).blocks[0].dominant.widest_vector(16) == widest


@pytest.mark.parametrize(("name", "broadcast"), [("rms_norm", True), ("dense_bias_1000", False)])
def test_broadcast_epilogues(name, broadcast):
    analysis = analysis_of(sample(name))
    assert described(analysis)[0]["broadcast_epilogue"] == broadcast


def test_operations_and_bytes_are_counted_at_the_jobs_shape():
    analysis = analysis_of(sample("matmul_f16_dynamic"), m=10)
    assert (analysis.flops, analysis.bytes) == (2 * 10 * 128 * 128, 2 * (10 + 128 + 10) * 128)
    assert [(i.extent, i.symbolic) for i in analysis.blocks[0].iterators] == [
        (10, True),
        (128, False),
        (128, False),
    ]
    assert analysis_of(sample("in_place")).bytes == 3 * 40 * 130 * 4


@pytest.mark.parametrize(
    ("inside", "reason"),
    [
        ("B[i] = A[i, k]", "outside any block"),
        (
            'with T.sblock():\n        v, r = T.axis.remap("SR", [i, k])\n        B[v] += A[v, r]',
            "without T.init",
        ),
        (
            'with T.sblock():\n        v, r = T.axis.remap("SS", [i, k])\n        B[v] += A[v, r]',
            "one element for each",
        ),
        (
            "with T.sblock():\n        v = T.axis.spatial(4, i)\n        B[v] += 1.0",
            "each point of its domain once",
        ),
        (
            'with T.sblock():\n        v, r = T.axis.remap("SS", [i, k])\n        A[v, r] = A[r, v]',
            "several places",
        ),
        (
            "with T.sblock():\n        v = T.axis.spatial(4, i)\n"
            "        r = T.axis.opaque(4, k)\n        B[v] = A[v, r]",
            "neither spatial nor a reduction",
        ),
    ],
)
def test_a_function_without_a_normal_form_gets_a_reason(inside, reason):
    script = function(
        f"{buffer('A', (4, 4))}, {buffer('B', (4,))}", f"for i, k in T.grid(4, 4):\n    {inside}"
    )
    assert reason in analysis_of(script).as_written.no_normal_form
