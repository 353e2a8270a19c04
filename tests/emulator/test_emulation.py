"""The call itself: its arguments, its cache, and what it refuses."""

import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.emulator.kernels import launch, run, source_of
from tunery_core.cuda.program import Program, Scalar
from tunery_core.errors import Error
from tunery_emulator import KernelFault, Unsupported, emulate, install_runtime, native, prepare


@pytest.mark.parametrize(
    ("preamble", "body", "named"),
    [
        ("", "out[t] = tex1Dfetch(a, t);", "tex1Dfetch"),
        ("", "__threadfence();", "__threadfence"),
        ("", 'asm volatile("barrier.cluster.wait;");', "barrier.cluster"),
        ("", 'asm volatile("mov.u32 %0, %laneid;" : "=r"(t));', "mov.u32"),
        ("", 'asm volatile("again: bra again;");', "again"),
        ("", "__builtin_memset(out, 0, 1 << 20);", "__builtin_memset"),
        ("", "static float kept[4]; kept[0] = 1;", "static"),
        ("", "out[t] = (a[t];", "unmatched"),
        ("#include <cooperative_groups.h>", "", "cooperative_groups"),
        ("__device__ float total;", "total = 1;", "__device__ variables"),
        ("__constant__ float table[4];", "out[t] = table[0];", "__constant__"),
        ("__device__ float elsewhere(float x);", "out[t] = elsewhere(1);", "elsewhere"),
        ("__device__ int down(int n) { return n ? down(n - 1) : 0; }", "out[t] = down(t);", "down"),
        ("int on_host(int n) { return n; }", "out[t] = on_host(t);", "on_host"),
    ],
)
def test_an_unknown_construct_is_refused_by_name(preamble, body, named):
    with pytest.raises(Unsupported, match=named):
        run(body, preamble=preamble)


def test_unknown_ptx_is_harmless_in_a_function_that_nothing_calls():
    report = run("out[t] = 1;", preamble='__device__ void unused() { asm("trap;"); }')
    assert report.stores[1].bytes == 128


def test_scalars_arrive_in_their_own_dtypes():
    source = """#include <cuda_fp16.h>
    extern "C" __global__ void kernel(double* out, float a, int64_t b, half c, bool d, signed char e) {
      out[0] = a; out[1] = b; out[2] = (float)c; out[3] = d; out[4] = e; }"""
    given = {"float32": 1.5, "int64": -(2**40), "float16": 0.25, "bool": True, "int8": -3}
    scalars = [Scalar(dtype=dtype, value=value) for dtype, value in given.items()]
    out = np.zeros(5)
    emulate(source, Program(launches=(launch([0, *scalars], threads=1),)), [out])
    assert out.tolist() == list(given.values())


def test_an_array_that_is_passed_twice_is_one_buffer():
    both = np.ones(32, "float32")
    run("out[t] = 2; out[t] += a[t];", a=both, out=both)
    assert (both == 4).all()


def test_arrays_that_overlap_or_have_gaps_are_refused():
    whole = np.zeros(64, "float32")
    with pytest.raises(Unsupported, match="overlaps"):
        run("out[t] = a[t];", a=whole[:32], out=whole[16:48])
    with pytest.raises(Error, match="not contiguous"):
        run("out[t] = a[t];", a=whole[::2], out=np.zeros(32, "float32"))


def test_threads_emulate_at_once():
    def total(factor):
        out = np.zeros(1, "int32")
        run(f"__syncthreads(); atomicAdd(out, {factor % 2 + 1});", threads=256, blocks=100 + factor, out=out)
        return out[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, range(8))) == [256 * (100 + f) * (f % 2 + 1) for f in range(8)]


def test_a_prepared_source_needs_no_compiler_and_another_says_so(monkeypatch):
    out = np.zeros(32, "float32")
    prepare(source_of("out[t] = 41;", out=out))
    monkeypatch.setenv("PATH", "")
    run("out[t] = 41;", out=out)
    assert (out == 41).all()
    with pytest.raises(Error, match=r"needs g\+\+ on the PATH"):
        run("out[t] = 42;", out=out)


def test_an_installed_runtime_is_not_built_again_under_a_new_temporary_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(native, "_INSTALLED", tmp_path / "installed")
    install_runtime()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    assert native._load.__wrapped__(native._FLAGS).image == native.runtime().image


def test_the_fibers_of_other_processors_work_too(monkeypatch):
    monkeypatch.setattr(native, "_FLAGS", (*native._FLAGS, "-DPORTABLE_FIBERS", "-O0"))
    out = np.zeros(64, "int32")
    run(
        "__shared__ int s[64]; s[t] = __shfl_xor_sync(~0u, t, 1); __syncthreads(); out[t] = s[t ^ 32];",
        64,
        out=out,
    )
    np.testing.assert_array_equal(out, np.arange(64) ^ 33)


def test_the_emulator_imports_no_tvm():
    code = "import sys, tunery_emulator; print('tvm' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_the_manuals_example_and_its_fault():
    manual = (Path(__file__).parents[2] / "docs/reference/emulator.md").read_text()
    example, message = (
        re.search(f"```{kind}\n(.*?)\n```", manual, re.DOTALL)[1] for kind in ("python", "text")
    )
    exec(example, {})
    with pytest.raises(KernelFault) as caught:
        exec(example.replace("__syncthreads();", ""), {})
    assert str(caught.value).split() == message.split()
