"""wgmma and TMA, against a second source: the layouts and descriptors of CUTLASS's CuTe, which its Hopper
kernels run with. Nothing here works out a place in a tile, or a descriptor, by itself."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.emulator import cute
from tests.emulator.kernels import COPY, fault, launch, run
from tests.emulator.test_matrices import DTYPES
from tests.support.truth import short_sum
from tunery_core.cuda.program import Program, TensorMap
from tunery_emulator import KernelFault, Unsupported, emulate

CUTE = dict(np.load(cute.STORED))
SWIZZLES = (128, 64, 32, 0)
SUMS = ", ".join(f"%{i}" for i in range(64))
HELD = ", ".join(f'"+f"(sums[{i}])' for i in range(64))
# b's tile follows a's, of which only the first 64 rows are used.
MULTIPLY = f"""
extern __shared__ uint4 tiles[];
float sums[64];
for (int i = t; i < 2048; i += 128) tiles[i] = ((uint4*)image)[i];
asm volatile("fence.proxy.async;");
__syncthreads();
asm volatile("wgmma.fence.sync.aligned;");
for (int step = 0; step < 4; ++step)
  asm volatile("{{ .reg .pred p; setp.ne.b32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
               "{{{SUMS}}}, %64, %65, p, 1, -1, TURN_A, TURN_B; }}"
               : {HELD} : "l"(a[step]), "l"(b[step] + 1024), "r"(step));
asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
for (int i = 0; i < 64; ++i) out[t * 64 + i] = sums[i];
"""


@pytest.mark.thorough
def test_the_stored_layouts_are_cutes():
    np.testing.assert_equal(cute.asked(), CUTE)


@pytest.mark.parametrize("majors", [("k", "mn"), ("mn", "k")])
@pytest.mark.parametrize("swizzle", SWIZZLES)
@pytest.mark.every(7)
def test_wgmma_reads_cutes_descriptors_and_leaves_sums_where_cute_expects(majors, swizzle):
    operands = np.random.default_rng(swizzle).integers(-9, 10, (2, 128, 64))
    image, out = np.zeros((2, 128 * 64), "float16"), np.zeros(64 * 128, "float32")
    for tile, major, operand in zip(image, majors, operands, strict=True):
        tile[CUTE[f"{major}{swizzle}_places"]] = operand.ravel()
    a, b = (CUTE[f"{major}{swizzle}_descriptors"] for major in majors)
    body = MULTIPLY.replace("TURN_A, TURN_B", "0, 1" if majors[0] == "k" else "1, 0")
    run(body, threads=128, shared=image.nbytes, image=image, a=a, b=b, out=out)
    # CuTe numbers the sums column by column.
    assert_array_equal(out, -(operands[0, :64] @ operands[1].T).T.ravel()[CUTE["sum_places"]])


@pytest.mark.parametrize("types", ["f32.e4m3.e5m2", "s32.u8.s8", "f32.e4m3.e4m3", "s32.s8.u8"])
@pytest.mark.every(3)
def test_8_bit_wgmma_reads_two_elements_where_cute_puts_one_of_16_bits(types):
    (total, *names), rng = types.split("."), np.random.default_rng(0)
    drawn = rng.integers(0, 256, (2, 128, 128)) if total == "s32" else rng.standard_normal((2, 128, 128))
    left, right = (values.astype(DTYPES[name]) for values, name in zip(drawn, names, strict=True))
    image, expected = np.zeros((2, 128 * 64), "uint16"), np.zeros((64, 128))
    for tile, operand in zip(image, (left, right), strict=True):
        tile[CUTE["k128_places"]] = operand.view("uint16").ravel()
    body = MULTIPLY.replace("k16.f32.f16.f16", f"k32.{types}").replace(", TURN_A, TURN_B", "")
    if total == "s32":
        body = body.replace(", 1, -1", "").replace("+f", "+r").replace("float sums", "int sums")
        expected = left[:64].astype(int) @ right.astype(int).T
    for k in range(0, 128, 32) if total == "f32" else ():
        expected = short_sum(-left[:64, k : k + 32], right[:, k : k + 32].T, expected)
    arrays = {"image": image, "a": CUTE["k128_descriptors"], "b": CUTE["k128_descriptors"]}
    arrays["out"] = np.zeros(64 * 128, DTYPES[total])
    run(body, threads=128, shared=image.nbytes, **arrays)
    assert_array_equal(arrays["out"], expected.T.ravel()[CUTE["sum_places"]])


def copied(matrix, corner, swizzle, **changes):
    box = {"box": (max(swizzle, 16) // 2, 128), "extents": matrix.shape[::-1], "strides": matrix.strides[:1]}
    tensor_map = TensorMap(**{"buffer": 0, "dtype": "float16", "swizzle_bytes": swizzle} | box | changes)
    out = np.ones(128 * box["box"][0], "float16")
    program = Program(launches=(launch([tensor_map, 1, 2], threads=64, shared=out.nbytes),))
    emulate(COPY, program, [matrix, np.array([*corner, out.nbytes], "int32"), out])
    return out


@pytest.mark.parametrize("swizzle", SWIZZLES)
@pytest.mark.every(3)
def test_tma_writes_the_layout_that_cute_pairs_with_its_swizzle_and_zeros_past_the_edges(swizzle):
    matrix, width = np.random.default_rng(0).random((100, 40)).astype("float16"), max(swizzle, 16) // 2
    expected = np.pad(matrix, [(3, 128), (0, 64)])[:128, 16 : 16 + width]
    places = CUTE[f"k{swizzle}_places"].reshape(128, 64)[:, :width]
    assert_array_equal(copied(matrix, (16, -3), swizzle)[places], expected)


@pytest.mark.parametrize(
    ("corner", "changes", "reason"),
    [
        ((4, 0), {}, "misaligned: .* from column 4"),
        ((0, 0), {"extents": (40, 101)}, "out of bounds: .* reads 16 B at byte 8000 of argument 0"),
        ((0, 0), {"strides": (72,)}, "bad launch: .* multiple of 16"),
        ((0, 0), {"box": (128, 64)}, "bad launch: .* can't swizzle rows of 256 B"),
        ((0, 0), {"box": (64, 64)}, "deadlock: .* lacks 0 arrivals and 8192 B"),
    ],
)
@pytest.mark.every(4)
def test_a_copy_that_a_gpu_would_refuse_or_hang_on_is_a_fault(corner, changes, reason):
    with pytest.raises(KernelFault, match=reason):
        copied(np.zeros((100, 40), "float16"), corner, 128, **changes)


def test_only_hopper_has_wgmma():
    with pytest.raises(Unsupported, match="needs sm_90a, and the target is sm_100"):
        run('asm volatile("wgmma.fence.sync.aligned;");', arch=100)


@pytest.mark.thorough
def test_a_warpgroup_multiplies_together():
    body = MULTIPLY.replace("TURN_A, TURN_B", "0, 0").replace("step < 4", "step < 3 + (t < 96)")
    arrays = {
        "image": np.zeros(16384, "float16"),
        "a": CUTE["k128_descriptors"],
        "b": CUTE["k128_descriptors"],
    }
    found = fault(body, threads=128, shared=32768, **arrays, out=np.zeros(8192, "float32"))
    assert found.kind == "divergent_barrier" and "not started the same wgmma" in found.message
