"""`tvm.compile(tuned, tuned.attrs["target"])` for a GPU gives the arithmetic that was verified."""

import os
import re
import struct
import subprocess
import sys

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op
from tvm.support import nvcc

import tunery
from tests.support import recording_cuda
from tests.support.models import relax_module
from tests.support.samples import ROOT, compile_script
from tests.support.sass import opcodes, sass
from tunery_backends.cuda.shipping import gpu_sources
from tunery_core.cuda.program import Binary
from tunery_core.ir import same
from tunery_core.script.parse import parse
from tunery_models import products


def waves(x, y):
    return op.sin(x) / y + x * y


def binary(cubin):
    return Binary(bytes(cubin), {}, ())


def stored(executable, path):
    """The machine code in the library that TVM exports."""
    executable.export_library(str(path))
    data = path.read_bytes()
    start = data.index(b"\x7fELF", 4)
    (size,) = struct.unpack_from("<Q", data, start - 8)
    return binary(data[start : start + size])


def arithmetic(code):
    """The floating-point instructions, with their modifiers."""
    return sorted(re.findall(r"\b(?:MUFU|F(?:ADD|MUL|FMA|SETP|CHK))[.\w]*", sass(code)))


@pytest.mark.thorough
def test_the_documented_build_has_the_verified_instructions_and_another_modules_is_as_before(
    tmp_path, monkeypatch
):
    mod, reports = relax_module(waves, x=[96], y=[96]), []
    tuned = tunery.tune_module(mod, "h100", emulate=True, trials=1, report=reports.append)
    (kernel,), target = reports[0].kernels, tuned.attrs["target"]
    verified = compile_script(kernel.result.script, kernel.result.target).binary
    assert "MUFU.SIN" not in arithmetic(verified) and "FCHK" in arithmetic(verified)

    built = tvm.compile(tuned, target)
    # Where there is a driver, TVM calls this at once.
    compile_now = tvm.get_global_func("tvm_callback_cuda_compile")
    (source,) = gpu_sources(built.mod)
    assert arithmetic(binary(compile_now(source))) == arithmetic(verified)
    assert arithmetic(stored(built, tmp_path / "tuned.so")) == arithmetic(verified)

    other = tvm.compile(tuned.without_attr("tunery.exact_arithmetic"), target)
    (source,) = gpu_sources(other.mod)
    monkeypatch.setattr(nvcc, "compile_cuda", lambda code, **_: bytearray(f"TVM's own: {len(code)}".encode()))
    assert compile_now(source) == f"TVM's own: {len(source)}".encode()
    other.export_library(str(tmp_path / "other.so"))
    assert source.encode() in (tmp_path / "other.so").read_bytes()


WITH_A_DRIVER = """
import ctypes, sys
from pathlib import Path
from tests.support import recording_cuda

card, loaded = recording_cuda._Card(), Path(sys.argv[1])
card.call = {"arch": 90}
# The count of bytes that it writes is an error code, which ends the call there.
card.cuModuleLoadData = lambda module, image, *_: loaded.write_bytes(ctypes.string_at(image, len(cubin)))
hook = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p, ctypes.POINTER(ctypes.c_long))(card.hook)
stubs = ctypes.CDLL("libcudart.so.13", ctypes.RTLD_GLOBAL)
ctypes.c_void_p.in_dll(stubs, "hook").value = ctypes.cast(hook, ctypes.c_void_p).value

import pytest, tvm, tunery
from tests.support.models import relax_module
from tunery_backends.cuda.shipping import gpu_sources
from tunery_backends.cuda.stock_build import cubin_of

mod = relax_module(tvm.relax.op.sin, x=[96])
tuned = tunery.apply_best("h100", emulate=True)(mod)
built = tvm.compile(tuned, tuned.attrs["target"])
cubin = cubin_of(gpu_sources(built.mod)[0])
built.export_library(str(loaded.with_suffix(".so")))
assert tvm.cuda().exist and cubin in loaded.with_suffix(".so").read_bytes()
with pytest.raises(Exception, match="cuModuleLoadData"):
    tvm.relax.VirtualMachine(built, tvm.cuda())["main"](tvm.runtime.empty([96], "float32", tvm.cuda()))
assert loaded.read_bytes() == cubin
"""


@pytest.mark.thorough
def test_with_a_driver_the_code_that_it_is_handed_has_no_fast_math(tmp_path):
    tunery.tune_module(relax_module(op.sin, x=[96]), "h100", emulate=True, trials=1, report=lambda _: None)
    variables = os.environ | {"LD_LIBRARY_PATH": str(recording_cuda.build(tmp_path))}
    command = [sys.executable, "-c", WITH_A_DRIVER, tmp_path / "loaded.cubin"]
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    instructions = arithmetic(binary((tmp_path / "loaded.cubin").read_bytes()))
    assert "FFMA" in instructions and "MUFU.SIN" not in instructions


@pytest.mark.thorough
def test_the_graph_around_a_callers_own_gpu_kernel_is_checked(monkeypatch):
    script = """
@T.prim_func(s_tir=True, private=True)
def swap(x: T.Buffer((4, 8), "float32"), y: T.Buffer((8, 8), "float32")):
    with T.sblock("root"):
        for t in T.thread_binding(64, "threadIdx.x"):
            y[t // 8, t % 8] = T.tvm_warp_shuffle_xor(T.uint32(4294967295), x[t % 4, t // 8], 1, 32, 32)
"""

    def body(x):
        builder = relax.BlockBuilder.current()
        kernel = builder.add_func(parse(script), "swap")
        y = builder.emit(relax.call_tir(kernel, [op.exp(x)], relax.TensorType([8, 8], "float32")))
        return op.matmul(op.permute_dims(y), y)

    mod, lookup = relax_module(body, x=[4, 8]), tunery.apply_best("a100", report=lambda _: None)
    assert same(lookup(mod)["swap"].body, mod["swap"].body)
    monkeypatch.setattr(products, "_back", lambda place, axes: tuple(place))
    with pytest.raises(tunery.BadInput, match="first at the operator matmul"):
        lookup(mod)


@pytest.mark.thorough
def test_kernels_with_no_result_are_exact_and_check_their_indices_too(tmp_path):
    def body(x, y, picks, tiny):
        scattered = op.scatter_elements(op.cumsum(waves(x, y), 0), picks, op.take(x, picks, 0))
        return relax.Tuple([scattered, tiny * relax.const(1e-30, "float64")])

    kinds = {"picks": relax.TensorType([5], "int64"), "tiny": relax.TensorType([7], "float64")}
    mod = tunery.apply_best("a100", report=lambda _: None)(relax_module(body, x=[97], y=[97], **kinds))
    built = tvm.compile(mod, tvm.target.Target({"kind": "cuda", "arch": "sm_80"}))
    code = stored(built, tmp_path / "model.so")
    assert "MUFU.SIN" not in arithmetic(code) and opcodes(code)["FCHK"]
    assert b"gives an index that is out of bounds" in code.cubin
    assert str(np.float64(1e-30).view("int64")) in gpu_sources(built.mod)[0]
