"""`apply_best(lower=False)` for a GPU: the verified kernels, beside those that dlight schedules."""

import re
from collections import Counter

import numpy as np
import pytest
import tvm
from numpy.testing import assert_allclose
from tvm import relax, tirx
from tvm.relax import op

from tests.client.models.test_replacing import AXPY, SHIFT
from tests.support import recording_cuda
from tests.support.emulated import run_lowered, top_hint
from tests.support.models import relax_module
from tests.support.pipelines import LLAMA, Shelf, replaced
from tests.support.samples import CPU, compile_script
from tests.support.sass import sass
from tunery_backends.cuda.shipping import gpu_sources
from tunery_backends.cuda.stock_build import cubin_of
from tunery_backends.shipping.loader import loading
from tunery_core.cuda.lowering import lower
from tunery_core.cuda.program import Binary
from tunery_core.gpus import catalogue_device
from tunery_core.ir import same
from tunery_core.script.parse import parse

A100, H100 = (catalogue_device(name, emulated=True) for name in ("a100", "h100"))
TARGET = tvm.target.Target("nvidia/nvidia-a100", host="llvm")
PRODUCT = """
m = TypeVar("m")
@T.prim_func(s_tir=True)
def product(a: T.Buffer((m, 64), "float16"), b: T.Buffer((64, 64), "float16"), c: T.Buffer((m, 64))):
    for i, j, k in T.grid(m, 64, 64):
        with T.sblock("c"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                c[vi, vj] = T.float32(0)
            c[vi, vj] = c[vi, vj] + T.Cast("float32", a[vi, vk]) * T.Cast("float32", b[vj, vk])
"""
_WATCHED = r"\b(?:MUFU|[FHD](?:ADD|MUL|FMA|SETP|CHK|G?MMA)|BAR|LDG|LDSM|STG|STS|UTMA)[.\w]*"


def instructions(cubin):
    """By kernel: its arithmetic, loads, stores and barriers, with their modifiers."""
    _, *parts = re.split(r"\.text\.(\w+):", sass(Binary(bytes(cubin), {}, ())))
    return {
        name: Counter(re.findall(_WATCHED, code)) for name, code in zip(parts[::2], parts[1::2], strict=True)
    }


def assert_as_verified(built, report):
    (cubin,) = filter(None, map(cubin_of, gpu_sources(built.mod)))
    compiled = instructions(cubin)
    for kernel in report.kernels:
        own = [code for name, code in compiled.items() if re.fullmatch(rf"{kernel.name}_kernel(_\d+)?", name)]
        for result in kernel.results:
            verified = instructions(compile_script(result.script, result.target).binary.cubin)
            assert verified and all(code and code in own for code in verified.values()), kernel.name
    return cubin


def test_it_has_the_verified_instructions_and_the_other_kernels_are_built_as_before(tmp_path):
    def lowered(body):
        return relax.get_pipeline("zero")(relax_module(body, x=[96], y=[96]))

    shelf, mod = Shelf(A100), lowered(lambda x, y: relax.Tuple([op.sin(x) / y + x * y, op.cos(y)]))
    shelf.add(mod["fused_tir_sin_divide_multiply_add"].script())
    tuned, report = replaced(mod, shelf)
    # A later pass may make a module anew, without its attributes.
    built = tvm.compile(tvm.ir.load_json(tvm.ir.save_json(tvm.IRModule(dict(tuned.functions)))), TARGET)
    cubin = assert_as_verified(built, report)
    (theirs,) = gpu_sources(tvm.compile(lowered(lambda x, y: op.cos(y)), TARGET).mod)
    assert theirs in gpu_sources(built.mod) and not cubin_of(theirs)
    built.export_library(str(tmp_path / "both.so"))
    stored = (tmp_path / "both.so").read_bytes()
    assert cubin in stored and theirs.encode() in stored and b"not compiled as it was verified" not in stored
    with pytest.raises(Exception, match="was tuned for sm_80, and this is sm_90"):
        tvm.compile(tuned, tvm.target.Target({"kind": "cuda", "arch": "sm_90"}))
    # So a process that knows nothing of Tunery makes a function that raises.
    unmarked = tuned[report.kernels[0].name].without_attr("tunery.cuda_target")
    host = tirx.build(unmarked.with_attr("global_symbol", "main"), TARGET).inspect_source("ll")
    assert "not compiled as it was verified" in host


@pytest.mark.parametrize(
    ("device", "rule"), [(A100, "cuda_mma"), pytest.param(H100, "cuda_wgmma", marks=pytest.mark.thorough)]
)
def test_the_host_picks_among_launches(device, rule):
    shelf, rng = Shelf(device), np.random.default_rng(0)
    shelf.add(PRODUCT, top_hint(PRODUCT, device, "cuda_reduction", m=1), m=1)
    shelf.add(PRODUCT, top_hint(PRODUCT, device, rule, m=64), m=64)
    # The emulator's host has no addresses to compare.
    mod, report = replaced(tvm.IRModule({"product": parse(PRODUCT).with_attr("tirx.noalias", True)}), shelf)
    stock = tvm.target.Target({"kind": "cuda", "arch": f"sm_{device.gpu.arch}"})
    assert_as_verified(tvm.compile(mod, stock), report)
    kernel, launched = lower(mod["product"], device.target, {}), {}
    for m in 0, 1, 8, 9, 70:
        a, b = (rng.standard_normal(shape).astype("float16") for shape in [(m, 64), (64, 64)])
        arguments = [a, b, c := np.zeros((m, 64), "float32")]
        launched[m] = {launch.kernel for launch in kernel.program(arguments).launches}
        if m:
            run_lowered(kernel, device, arguments)
            assert_allclose(c, a.astype(float) @ b.T.astype(float), atol=1e-4)
    assert not launched[0] and launched[1] == launched[8] and launched[9] == launched[70]
    assert launched[1].isdisjoint(launched[70])


@pytest.mark.thorough
def test_an_exported_library_hands_the_driver_the_verified_code_of_the_nearest_size(tmp_path):
    shelf = Shelf(A100)
    shelf.add(PRODUCT, top_hint(PRODUCT, A100, "cuda_reduction", m=1), m=1)
    shelf.add(PRODUCT, top_hint(PRODUCT, A100, "cuda_mma", m=64), m=64)
    other = parse(SHIFT.replace("serial(n)", 'thread_binding(n, thread="threadIdx.x")'))
    built = tirx.build(replaced(tvm.IRModule({"product": parse(PRODUCT), "shift": other}), shelf)[0], TARGET)
    built.export_library(str(tmp_path / "both.so"))
    (cubin,) = filter(None, map(cubin_of, gpu_sources(built)))
    # TVM's runtime alone can't compile the other kernel's source.
    stand_in = "tvm_ffi.register_global_func('tvm_callback_cuda_compile', lambda *_: b'', override=True)"
    loader = tmp_path / "load.py"
    loader.write_text(f"{loading(A100.name, A100.target)}{stand_in}\nkernel = load('both.so')['product']\n")
    call = {
        "loader": str(loader),
        "arch": 80,
        "cubin": cubin,
        "widths": dict.fromkeys(instructions(cubin), ()),
    }
    calls = [
        call | {"arguments": [((m, 64), "float16"), ((64, 64), "float16"), ((m, 64), "float32")]}
        for m in (0, 8, 9)
    ]
    seen = recording_cuda.record(recording_cuda.build(tmp_path), calls)
    launched = [[instructions(cubin)[launch["kernel"]] for launch in one["launches"]] for one in seen]
    assert [["HMMA.16816.F32" in code for code in codes] for codes in launched] == [[], [False], [True]]


def test_a_cpus_result_is_never_handed_a_gpus_memory(capsys):
    shelf, mod = Shelf(CPU), tvm.IRModule({"axpy": parse(AXPY)})
    shelf.add(AXPY)
    with TARGET:
        assert same(replaced(mod, shelf)[0], mod)
    assert "another kind of target" in " ".join(capsys.readouterr().err.split())
    # Outside a target's context the pass can't know. The function still takes only the host's arrays.
    x, y = (tvm.runtime.tensor(np.full(64, 3, "float32")) for _ in range(2))
    tirx.build(replaced(mod, shelf)[0], TARGET)["axpy"](x, y)
    assert_allclose(y.numpy(), 8)


def test_a_view_is_passed_at_its_offset_if_that_is_aligned():
    shelf = Shelf(A100)
    shelf.add(SHIFT, n=64)
    built = tirx.build(replaced(tvm.IRModule({"shift": parse(SHIFT)}), shelf)[0], TARGET)
    (source,) = gpu_sources(built)
    assert cubin_of(source) and "offset" not in source
    assert "argument 1 is at an offset that is no multiple of 16" in built.inspect_source("ll")


@pytest.mark.thorough
def test_every_kernel_of_the_example_compiles_as_it_was_verified(tmp_path):
    mod, _ = LLAMA.exported(LLAMA.Config(64, 64, 32, 1, 2, 1, "float16"))
    shelf, misses, reports = Shelf(A100), tmp_path / "misses.py", []
    # dlight's rule for products takes long to import, so it is not let at any.
    nothing = tvm.transform.module_pass(lambda *_: tvm.IRModule(), opt_level=0)
    LLAMA.scheduled(mod, TARGET, shelf.apply_best(shape={"tokens": 64, "total": 64}, misses=misses), nothing)
    shelf.add_file(misses)
    built = tvm.compile(LLAMA.scheduled(mod, TARGET, shelf.apply_best(report=reports.append)), TARGET)
    assert not reports[0].misses and "cuda_mma" in {result.rule for result in shelf.results}
    assert_as_verified(built, reports[0])
