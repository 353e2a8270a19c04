"""Under TVM's own CUDA runtime, a saved library loads the verified code and makes the verified launches."""

from types import SimpleNamespace

import numpy as np
import pytest
from tvm import tirx

from tests.support import recording_cuda
from tests.support.indexed import EMBEDDING, HEAD
from tests.support.results import result_for
from tests.support.samples import WORKLOADS, analysis_of, compile_script, sample
from tunery_core.cuda.program import Scalar
from tunery_core.evaluate import shape_of
from tunery_core.gpus import catalogue_device
from tunery_core.ir import dtype_of, numpy_dtype, symbols
from tunery_rules import planning


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return recording_cuda.build(tmp_path_factory.mktemp("cuda"))


def saved(folder, script, gpu, wanted, **shape):
    """Saves the first hint that is `wanted`. Returns the call to record, and the program that it must run."""
    device, analysis = catalogue_device(gpu, emulated=True), analysis_of(script, **shape)
    hint = next(c.hint for c in planning.plan(analysis, device, pack=True).candidates if wanted(c.hint))
    result = result_for(script, hint, device, **shape)
    module, params = compile_script(result.script, device.target), list(analysis.func.params)
    sizes = dict.fromkeys(symbols(analysis.func), 37)
    arguments = [
        (shape_of(p, sizes), dtype_of(p)) if tirx.is_buffer_var(p) else sizes.get(p, 1.5) for p in params
    ]
    program = module.program([SimpleNamespace(shape=a[0]) if isinstance(a, tuple) else a for a in arguments])
    widths = {
        launch.kernel: [
            numpy_dtype(o.dtype).itemsize if isinstance(o, Scalar) else 8 for o in launch.operands
        ]
        for launch in program.launches
    }
    call = {"arch": device.gpu.arch, "cubin": module.binary.cubin, "arguments": arguments, "widths": widths}
    return call | {"loader": str(result.save(folder))}, program


def assert_runs(seen, program):
    places, allocated = dict(enumerate(seen["pointers"])), dict(seen["allocated"])
    for launch, made in zip(program.launches, seen["launches"], strict=True):
        assert (made["kernel"], made["stream"]) == (launch.kernel, recording_cuda.STREAM)
        assert made["sizes"] == [*launch.grid, *launch.block, launch.dynamic_shared_bytes]
        for operand, value in zip(launch.operands, made["operands"], strict=True):
            if isinstance(operand, Scalar):
                assert value == int.from_bytes(np.array(operand.value, operand.dtype).tobytes(), "little")
            else:
                assert places.setdefault(getattr(operand, "buffer", operand), value) == value
    assert len(set(places.values())) == len(places) == len(seen["pointers"]) + len(program.workspaces)
    for number, size in enumerate(program.workspaces, len(seen["pointers"])):
        start = max(address for address in allocated if address <= places[number])
        assert places[number] + size <= start + allocated[start]
        assert not any(0 < other - places[number] < size for other in places.values())


@pytest.mark.thorough
def test_a_kernel_with_a_workspace_and_a_symbolic_size(libraries, tmp_path):
    script = sample("matmul_f16_dynamic")
    call, program = saved(tmp_path, script, "a100", lambda hint: hint.get("split_k", 1) > 1, m=16)
    narrow = [call["arguments"][0], ((64, 128), "float16"), call["arguments"][2]]
    right, other_card, wrong = recording_cuda.record(
        libraries, [call, call | {"arch": 90}, call | {"arguments": narrow}]
    )
    assert program.workspaces
    assert_runs(right, program)
    assert "compute capability 8.0" in other_card["error"] and "shape" in wrong["error"]
    assert (tmp_path / "load_kernel.py").read_text().startswith("# EMULATED")


@pytest.mark.thorough
def test_calls_on_two_streams_never_share_a_workspace(libraries, tmp_path):
    script = sample("matmul_f16_dynamic")
    call, _ = saved(tmp_path, script, "a100", lambda hint: hint.get("split_k", 1) > 1, m=16)
    calls = recording_cuda.record(libraries, [call | {"stream": stream} for stream in (5, 6, 5)])
    first, second, third = (
        {operand for operand in seen["launches"][0]["operands"] if operand >> 32} - set(seen["pointers"])
        for seen in calls
    )
    assert first == third != second and len(first) == 1


@pytest.mark.thorough
def test_a_size_or_an_index_out_of_bounds(libraries, tmp_path):
    call, _ = saved(tmp_path / "head", HEAD, "a100", bool, n=8)
    (refused,) = recording_cuda.record(libraries, [call | {"arguments": [*call["arguments"][:2], 17]}])
    assert "argument 2 (n) is 17: argument 1 (out) would be written out of bounds" in refused["error"]
    call, program = saved(tmp_path, EMBEDDING, "a100", bool, n=8)
    assert_runs(*recording_cuda.record(libraries, [call]), program)
    assert b"argument 0 gives an index that is out of bounds" in call["cubin"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("script", "gpu", "wanted"),
    [
        (sample("scalar_parameter"), "t4", bool),
        (sample("scalar_parameter").replace("float32", "bfloat16"), "t4", bool),
        (sample("matmul_bf16"), "h100", bool),
        (sample("matmul_f16_nt"), "h100", lambda hint: hint["rule"] == "cuda_wgmma"),
        (sample("softmax"), "l40s", lambda hint: hint["rule"] == "cuda_general"),
        (sample("argmax_rows"), "a100", bool),
        (sample("conv2d_f16"), "a100", lambda hint: planning.parse_hint(hint)[1].packs),
    ],
    ids=["scalar", "bfloat16 scalar", "bfloat16", "tensor maps", "several kernels", "two outputs", "packed"],
)
def test_other_kinds_of_kernel(libraries, tmp_path, script, gpu, wanted):
    call, program = saved(tmp_path, script, gpu, wanted)
    assert_runs(*recording_cuda.record(libraries, [call]), program)


@pytest.mark.thorough
@pytest.mark.parametrize("rule", ["cuda_wgmma", "cuda_contraction"])
def test_a_kernel_of_8_bit_floats(libraries, tmp_path, rule):
    script = (WORKLOADS / "check/llm/matmul_fp8.py").read_text()
    call, program = saved(tmp_path, script, "h100", lambda hint: hint["rule"] == rule)
    assert_runs(*recording_cuda.record(libraries, [call]), program)
